"""Builds the C kernels. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("kernels/nbinfer_kernels/cpu/csrc")
FLAGS = [
    "-std=gnu11",
    "-O2",
    "-g0",
    "-pthread",
    "-fvisibility=hidden",
    # These two undo any CFLAGS that would let the compiler round a row differently in tiles of different heights.
    "-fno-fast-math",
    "-ffp-contract=off",
]


def files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in SOURCES.rglob(pattern))


setup(
    ext_modules=[
        Extension(
            "nbinfer_kernels.cpu._native",
            sources=files("*.c"),
            depends=[*files("*.h"), "setup.py"],
            libraries=["m"],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            # Without a compiler the install goes on, and the engine says that it runs on the reference kernels.
            optional=True,
        ),
        Extension("nbinfer.crash._native_trace", sources=["nbinfer/crash/native_trace.c"], optional=True),
    ],
    include_package_data=False,
)
