"""A tiny config of each architecture, with every feature in use. Windows are far shorter than the tests' prompts."""

from copy import deepcopy

from tests.engine.harness import tiny_model

GEMMA3 = {"num_hidden_layers": 3, "head_dim": 48, "query_pre_attn_scalar": 20, "sliding_window": 24}
GEMMA3 |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
ARCHITECTURES = {
    "qwen3": ("qwen3", {"head_dim": 32, "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "gemma3": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 3.0}),
}


def save(folder, name):
    model_type, options = ARCHITECTURES[name]
    return tiny_model(folder, model_type, **deepcopy(options))
