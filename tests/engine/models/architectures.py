"""A tiny config of each architecture, with every feature in use. Windows are far shorter than the tests' prompts."""

from copy import deepcopy

from tests.engine.harness import tiny_model

GEMMA3 = {"num_hidden_layers": 3, "head_dim": 48, "query_pre_attn_scalar": 20, "sliding_window": 24}
GEMMA3 |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "sliding_window": 24, "head_dim": 32}
GEMMA4 |= {"global_head_dim": 64, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 512}
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_EXPERTS = GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
# The tests' sequences begin below the original length of 64, and grow past it.
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1 + pair / 20 for pair in range(12)], "long_factor": [1.0 + pair for pair in range(12)]}
PHI = {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64, "sliding_window": 50, "pad_token_id": 0}
GRANITE = {"embedding_multiplier": 6.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 2.0}
GRANITE4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
QWEN35 = {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 64, "linear_num_key_heads": 3}
QWEN35 |= {"linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
QWEN35_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
QWEN35_EXPERTS |= {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 128}
ARCHITECTURES = {
    "qwen3": ("qwen3", {"head_dim": 32, "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "gemma3": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gemma4": ("gemma4_text", GEMMA4_SMALL),
    "gemma4 with experts": ("gemma4_text", GEMMA4_EXPERTS),
    "phi3": ("phi3", PHI),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}),
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 24, "pad_token_id": 0},
    ),
    "olmo3": ("olmo3", {"layer_types": [SLIDING, FULL], "sliding_window": 24, "rope_scaling": YARN}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite4": ("granitemoehybrid", GRANITE | GRANITE4 | {"shared_intermediate_size": 192, "mamba_n_heads": 4}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32, "sliding_window": 24}),
    "qwen3.5": ("qwen3_5_text", QWEN35),
    "qwen3.5 with experts": ("qwen3_5_moe_text", QWEN35 | QWEN35_EXPERTS),
    "lfm2": ("lfm2", {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 32}),
}


def save(folder, name):
    model_type, options = ARCHITECTURES[name]
    return tiny_model(folder, model_type, **deepcopy(options))
