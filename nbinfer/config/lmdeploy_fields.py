"""lmdeploy's engine fields beyond our own: tuning knobs, which get a notice, and features, which are refused."""

from __future__ import annotations

from typing import Any

from nbinfer.config.checked import LmdeployField


def _fields(refusal: str = "", /, **defaults: Any) -> dict[str, LmdeployField]:
    return {name: LmdeployField(default, refusal) for name, default in defaults.items()}


# fmt: off
LMDEPLOY_ENGINE_FIELDS = {
    **_fields(
        enable_metrics=True, language_model_only=False, cache_block_seq_len=64, cache_prompt="auto",
        cache_prompt_boundary_skip=1, cache_generation="auto", cache_checkpoint_interval=4096, cache_chunk_size=-1,
        communicator="nccl", async_=1, num_tokens_per_iter=0, max_prefill_iters=1, block_size=64, kernel_block_size=-1,
        num_gpu_blocks=0, num_cpu_blocks=0, prefill_interval=16, cudagraph_capture_batch_sizes=None, thread_safe=False,
        distributed_executor_backend=None, enable_mp_engine=False, mp_engine_backend="mp", enable_microbatch=False,
        prefix_cache_state_budget=0, prefix_cache_decode_state_interval=0,
    ),
    **_fields(
        "use `tp` and `dp` on one machine, and nbinfer.ray on several",
        ep=1, cp=1, attn_tp_size=None, mlp_tp_size=None, moe_tp_size=None, attn_cp_size=None,
        attn_dp_size=None, mlp_dp_size=None, outer_dp_size=None, device_num=None, nnodes=1, node_rank=0,
        dist_init_addr=None, dp_rank=0, enable_eplb=False,
    ),
    **_fields("choose the device with `device`, such as device='cuda:1' or device='cpu'", devices=None),
    **_fields("choose between 'cuda' and 'cpu' with `device`", device_type="cuda"),
    **_fields("set rope scaling with hf_overrides={'rope_scaling': {...}}", rope_scaling_factor=0.0),
    **_fields("an engine always loads its weights, into its own model code", empty_init=False, custom_module_map=None),
    **_fields("one engine does both prefill and decode", role="Hybrid", migration_backend="DLSlime"),
    **_fields(
        "nbinfer has no such feature",
        use_logn_attn=False, enable_return_routed_experts=False, enable_transfer_obj_ref=False, dllm_block_length=None,
        dllm_unmasking_strategy="low_confidence_dynamic", dllm_denoising_steps=None, dllm_confidence_threshold=0.85,
    ),
}
# fmt: on
