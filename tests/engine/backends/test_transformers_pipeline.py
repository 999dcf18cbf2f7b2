"""A real model of an architecture that nbinfer has no code for."""

import os
import signal

import pytest
import torch
import transformers

from nbinfer import ConfigError, NbinferWarning, Pipeline
from tests.mock_hub import cached_model
from tests.support import paced, token_ids, wait_until
from tests.vision_models import greedy

DISTILGPT2 = "distilbert/distilgpt2"


@pytest.mark.slow
def test_distilgpt2_matches_transformers_and_finishes_a_batch_across_a_kill(home):
    folder = cached_model(DISTILGPT2)
    prompts = ["The capital of France is", "Once", "In a shocking finding, scientists discovered a herd of"]
    with pytest.warns(NbinferWarning) as notices:
        pipe = Pipeline(DISTILGPT2, device="cpu")
    with pipe:
        assert any("transformers backend" in str(notice.message) for notice in notices)
        assert pipe.status().backend == pipe.backend_config.backend == "transformers"
        job = pipe.submit(prompts, max_new_tokens=12, ignore_eos=True, logits_processors=[paced(0.03)])
        wait_until(lambda: pipe.status().tokens_generated > 5)
        os.kill(pipe.status().engine_pid, signal.SIGKILL)
        with pytest.warns(NbinferWarning):
            answers = job.result()
        assert pipe.status().restarts == 1
        streamed = "".join(chunk.text for chunk in pipe.stream_infer(prompts[0], max_new_tokens=12, ignore_eos=True))
        assert streamed == answers[0].text
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = [{"input_ids": torch.tensor([tokenizer.encode(prompt)])} for prompt in prompts]
    assert token_ids(answers) == [greedy(model, each, 12)[0] for each in inputs]
    with pytest.raises(ConfigError, match="cannot honour quant_policy=8"):
        Pipeline(DISTILGPT2, quant_policy=8)
