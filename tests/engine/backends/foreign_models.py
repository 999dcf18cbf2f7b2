"""Tiny random models of architectures that nbinfer has no code for."""

from tests.engine.harness import tiny_model

IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 511}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 64}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
PAGED = {
    "starcoder2": {"sliding_window": 40},
    "gpt2": {"num_key_value_heads": 4},  # Conv1D, a tied head and learnt positions
    "gpt_neox": {"hidden_size": 96, "intermediate_size": 200, "num_key_value_heads": 4},  # heads of 24
    "cohere": {},  # scaled logits
    "gemma2": {"head_dim": 32, "sliding_window": 12, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "olmoe": EXPERTS | {"num_experts": 4},  # transformers stacks the experts as it loads
    "granitemoe": EXPERTS | {"num_local_experts": 4},  # they are stored stacked, under other names
    "deepseek_v3": LATENT
    | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 32}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
}
PADDED = {
    "bloom": {},
    "mamba": {"state_size": 4},  # it reads a linear layer's weight by itself
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 16},
    "rwkv": {"attention_hidden_size": 128, "context_length": 256},
}


def save(folder, model_type, **options):
    model = tiny_model(folder, model_type, **IDS | (PAGED | PADDED).get(model_type, {}) | options)
    model.set_attn_implementation("eager")  # the others may skip a cap
    return model
