from __future__ import annotations

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from nbinfer_kernels import cuda
from nbinfer_kernels.cuda.device import INTERPRETER, DeviceProperties
from nbinfer_kernels.interface import KernelsUnavailable

triton = pytest.importorskip("triton")


def load(device: str) -> object:
    return cuda.kernel_set(dtype=torch.float16, device=torch.device(device), deterministic=False)


@pytest.fixture
def without_interpreter(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.mark.slow
def test_importing_the_package_does_not_import_triton() -> None:
    script = "import sys; sys.modules['triton'] = None; import nbinfer_kernels.cuda"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_missing_triton(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(KernelsUnavailable, match="Triton cannot be imported"):
        load("cuda")


def test_old_triton(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(triton, "__version__", "3.4.0")
    with pytest.raises(KernelsUnavailable, match=r"3\.6 or newer, not 3\.4\.0"):
        load("cuda")


@pytest.mark.usefixtures("without_interpreter")
def test_cpu_without_the_interpreter() -> None:
    with pytest.raises(KernelsUnavailable, match="TRITON_INTERPRET=1"):
        load("cpu")


@pytest.mark.usefixtures("without_interpreter")
def test_old_gpu(monkeypatch: pytest.MonkeyPatch) -> None:
    properties = SimpleNamespace(name="Tesla P100", major=6, minor=0, multi_processor_count=56)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    with pytest.raises(KernelsUnavailable, match="Tesla P100 is sm_60"):
        load("cuda")


@pytest.mark.parametrize("gpu", [INTERPRETER, DeviceProperties(75, 40)])
def test_missing_bfloat16(gpu: DeviceProperties) -> None:
    with pytest.raises(KernelsUnavailable, match="cannot compute in bfloat16"):
        cuda.kernel_set_for(gpu, torch.bfloat16, deterministic=False)


@pytest.mark.parametrize(
    ("gpu", "deterministic", "details"),
    [
        (INTERPRETER, True, "interpreter"),
        (DeviceProperties(89, 128), True, "sm_89"),
        (DeviceProperties(75, 40), False, "sm_75, not deterministic"),
    ],
)
def test_name(gpu: DeviceProperties, deterministic: bool, details: str) -> None:
    assert cuda.kernel_set_for(gpu, torch.float16, deterministic).name == f"Triton kernels ({details})"
