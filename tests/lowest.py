"""python tests/lowest.py [FOLDER]: runs tests on the lowest versions that pyproject.toml admits, in a venv of its own.

It downloads several gigabytes, since old releases of torch come with CUDA. The extras need newer versions of some
required packages, so those are first tested alone. The Triton kernels state their own, higher bound.
"""

import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = ("dashboard", "parquet", "server", "transformers")
TOOLS = ["hypothesis", "ipykernel", "openai", "pandas<3", "polars", "pydantic", "pytest"]
WITHOUT_EXTRAS = ["hub", "pipeline"]
WITH_EXTRAS = ["hub", "text", "structured", "images", "server", "batch_files", "notebook_display", "engine/formats"]
WITH_EXTRAS += ["engine/models", "engine/configs", "engine/vision", "engine/transformers_backend"]


def main(folder=ROOT / "build" / "lowest"):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [requirement for name in EXTRAS for requirement in project["optional-dependencies"][name]]
    venv.create(folder, symlinks=True, with_pip=True)
    python = [Path(folder).absolute() / "bin" / "python", "-m"]
    subprocess.run([*python, "pip", "uninstall", "--quiet", "--yes", "transformers"], check=True)  # of an earlier run
    failed = False
    for lowest, others, tests in (
        (project["dependencies"], ["--editable", ROOT], WITHOUT_EXTRAS),
        (extras, [], WITH_EXTRAS),
    ):
        pins = [requirement.replace(">=", "==") for requirement in lowest]
        subprocess.run([*python, "pip", "install", "--quiet", "--no-compile", *pins, *TOOLS, *others], check=True)
        files = [path.with_name(f"test_{path.name}.py") for path in (ROOT / "tests" / name for name in tests)]
        failed |= bool(subprocess.run([*python, "pytest", "--quiet", "-k", "not triton", *files], cwd=ROOT).returncode)
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
