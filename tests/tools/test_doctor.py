"""nbinfer doctor."""

import pytest

from nbinfer.faults import Fault, armed
from nbinfer.protocol.quarantine import KERNELS
from nbinfer.tools import doctor
from tests.cli.test_cli import nbinfer, nbinfer_json


@pytest.mark.slow
def test_a_sound_machine_passes_even_if_its_home_cannot_be_written(home):
    home.write_text("a file, where the folder should be")
    result = nbinfer_json("check_env")
    assert result["ok"]
    assert [each["kernel"] for each in result["kernels"]] == list(KERNELS)
    assert result["home"]["problem"]
    assert "torch" in result["environment"]


@pytest.mark.slow
def test_each_kernel_fails_on_its_own(home):
    with armed(Fault("segfault", at="float_linear"), Fault("native_hang", at="rope"), Fault("nan", at="attention")):
        result = doctor.examine(device="cpu", timeout=5)
    failed = {each.kernel: each.status for each in result.kernels if each.status != "ok"}
    assert failed == {"float_linear": "crashed", "rope": "hung", "attention": "wrong"}
    assert len(result.kernels) == len(KERNELS)
    assert "SIGSEGV" in doctor.describe(result)


@pytest.mark.slow
def test_a_crash_while_loading_fails_every_kernel(home):
    with armed(Fault("illegal_instruction", at="load")):
        assert nbinfer("doctor", "--device", "cpu", status=1).stdout.count("SIGILL") == len(KERNELS)
