"""The Triton kernels through the whole engine: in the interpreter, and on a GPU where there is one."""

import pytest

from nbinfer import NbinferWarning, Pipeline
from tests.support import AWQ, GPTQ, MAIN_SCRIPT, expected_cases


@pytest.mark.slow
def test_in_the_interpreter(home):
    pytest.importorskip("triton")
    case = expected_cases(GPTQ)[1]
    with pytest.warns(NbinferWarning, match="interpreter"):
        pipe = Pipeline(GPTQ, kernels="triton", device="cpu", dtype="float32")
    with pipe:
        assert pipe.score(case["input_ids"]) == pytest.approx(case["logprobs"], abs=0.002)
        assert pipe(case["input_ids"], max_new_tokens=3).token_ids == case["greedy"][:3]
        assert (pipe.status().kernels, pipe.crashes) == ("Triton kernels (interpreter)", [])


@pytest.mark.gpu
@pytest.mark.parametrize("model", [GPTQ, AWQ], ids=lambda path: path.name)
def test_the_main_script_on_the_gpu(home, model):
    variables = {"MODEL_PATH": model, "EXTRA": {}}
    exec(MAIN_SCRIPT, variables)
    with variables["pipe"] as pipe:
        assert {answer.finish_reason for answer in variables["answers"]} <= {"stop", "length"}
        assert pipe.status().kernels.startswith("Triton kernels (sm_") and ";" not in pipe.status().kernels
        assert not pipe.crashes
