"""Writes a GPTQ checkpoint with random weights and the shape of Qwen2.5-0.5B."""

from __future__ import annotations

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

GROUP_SIZE = 128
QWEN25_05B: dict[str, Any] = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_TOKENIZER = Path(__file__).parents[1] / "tests" / "data" / "qwen2-gptq-int4"


def write_checkpoint(folder: Path, config: dict[str, Any] = QWEN25_05B) -> None:
    torch.manual_seed(0)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    projections = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    tensors = {
        "model.embed_tokens.weight": (torch.randn(config["vocab_size"], hidden) * 0.02).half(),
        "model.norm.weight": torch.ones(hidden).half(),
    }
    for index in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{prefix}.{norm}.weight"] = torch.ones(hidden).half()
        for name, shape in projections.items():
            tensors |= {f"{prefix}.{name}.{key}": value for key, value in _packed(*shape).items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": False}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}, indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(_TOKENIZER / name, folder)


def _packed(outputs: int, inputs: int) -> dict[str, Tensor]:
    groups = inputs // GROUP_SIZE
    return {
        "qweight": torch.randint(-(2**31), 2**31, (inputs // 8, outputs), dtype=torch.int32),
        "qzeros": torch.full((groups, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": (torch.rand(groups, outputs) * 0.004 + 0.002).half(),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP_SIZE,
        "bias": torch.zeros(outputs).half(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_checkpoint(parser.parse_args().folder)
