"""A tiny config of each architecture, with every feature in use. Windows are far shorter than the tests' prompts."""

from copy import deepcopy

from tests.engine.harness import tiny_model

ARCHITECTURES = {
    "qwen3": ("qwen3", {"head_dim": 32, "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
}


def save(folder, name):
    model_type, options = ARCHITECTURES[name]
    return tiny_model(folder, model_type, **deepcopy(options))
