import errno
import os

import pytest

from nbinfer_engine.devices import ensure_triton_cache
from nbinfer_engine.diagnostics.failures import BrokenKernel, fatal_kind


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA error: an illegal memory access was encountered\nset CUDA_LAUNCH_BLOCKING=1", "cuda_illegal_address"),
        ("Triton Error [CUDA]: misaligned address", "cuda_illegal_address"),
        ("CUDA error: device-side assert triggered", "cuda_assert"),
        ("CUDA error: unspecified launch failure", "cuda_launch_failure"),
        ("CUDA error: no kernel image is available for execution on the device", "cuda_launch_failure"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "cuda_device_lost"),
        ("CUDA error: uncorrectable ECC error encountered", "cuda_device_lost"),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`", "cuda_error"),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "device_out_of_memory"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "device_out_of_memory"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", "host_out_of_memory"),
        ("Expected all tensors to be on the same device, but found cuda:0 and cpu!", None),
    ],
)
def test_only_errors_that_poison_the_engine_are_fatal(message, kind):
    assert fatal_kind(RuntimeError(message)) == kind


def test_a_full_disk_is_not_the_kernels_fault():
    error = BrokenKernel("no cubin")
    assert fatal_kind(error) == "kernel_check"
    error.__cause__ = OSError(errno.ENOSPC, "No space left on device")
    assert fatal_kind(error) == "disk_error"


def test_triton_gets_a_writable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for wanted, used in [("usual", "usual"), ("file/cache", "scratch/triton")]:
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / wanted))
        ensure_triton_cache(tmp_path / "scratch")
        assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path / used)
