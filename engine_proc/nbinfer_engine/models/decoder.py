"""Llama's decoder. Mistral adds a sliding window, Qwen2 adds biases, and Qwen3 norms each query and key head."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nbinfer.model.projection import Projection
from nbinfer_engine.checkpoints.reader import Checkpoint
from nbinfer_engine.models.rope import rotation_table
from nbinfer_kernels.interface import KernelSet, Linear
from nbinfer_kernels.paging import Batch, CacheLayout
from nbinfer_kernels.weights import FloatWeight

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Layer:
    def __init__(self, checkpoint: Checkpoint, load_linear: Callable[..., Linear], index: int) -> None:
        spec, prefix = checkpoint.spec, f"model.layers.{index}"
        hidden, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size

        def linear(block: str, inputs: int, **outputs: int) -> Linear:
            parts = (
                Projection.whole(f"{prefix}.{block}.{name}", outputs[name], inputs, name in spec.biased)
                for name in outputs
            )
            return load_linear(*parts)

        def head_norm(name: str, heads: int) -> Tensor:
            return checkpoint.floats(f"{prefix}.self_attn.{name}.weight", spec.head_size).expand(heads, -1)

        self.window = spec.windows[index]
        self.attention_norm = checkpoint.floats(f"{prefix}.input_layernorm.weight", hidden)
        self.qkv = linear("self_attn", hidden, q_proj=queries, k_proj=keys, v_proj=keys)
        self.head_norm = None
        if spec.head_norms:
            self.head_norm = torch.cat([head_norm("q_norm", spec.heads), head_norm("k_norm", spec.kv_heads)])
        self.output = linear("self_attn", queries, o_proj=hidden)
        self.mlp_norm = checkpoint.floats(f"{prefix}.post_attention_layernorm.weight", hidden)
        self.gate_up = linear("mlp", hidden, gate_proj=inner, up_proj=inner)
        self.down = linear("mlp", inner, down_proj=hidden)


class Decoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: KernelSet,
        load_linear: Callable[..., Linear],
        layout: CacheLayout,
        max_length: int,
    ) -> None:
        spec = checkpoint.spec
        self.layout, self._kernels, self._eps = layout, kernels, spec.norm_eps
        self.rotations = rotation_table(spec, max_length).to(checkpoint.device)
        # The largest tensors load first, while there is the most room for their temporary copies.
        # Of two tied tensors, some writers keep only the head.
        only_head = spec.tied_embeddings and _EMBEDDING not in checkpoint and _HEAD in checkpoint
        self._embedding = checkpoint.matrix(_HEAD if only_head else _EMBEDDING, spec.vocab_size, spec.hidden_size)
        self.best = None
        if only_head or _head_is_tied(checkpoint, self._embedding):
            self._head = kernels.linear(FloatWeight(self._embedding))
        else:
            self._head = load_linear(Projection.whole("lm_head", spec.vocab_size, spec.hidden_size))
        self._layers = [Layer(checkpoint, load_linear, index) for index in range(spec.layers)]
        self._final_norm = checkpoint.floats("model.norm.weight", spec.hidden_size)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding.index_select(0, tokens).to(self._kernels.dtype)

    def prompt_rotations(self, length: int) -> Tensor | None:
        return None

    def layers(self, x: Tensor, rotation: Tensor, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """The normed hidden state of each row: `[rows, hidden_size]`."""
        kernels, layout, eps = self._kernels, self.layout, self._eps
        residual = torch.zeros_like(x, dtype=torch.float32)
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = layer.qkv(kernels.add_norm(x, residual, layer.attention_norm, eps))
            kernels.rope(qkv, rotation, layout, layer.head_norm, eps)
            kernels.cache_write(qkv, cache, layout, batch)
            x = layer.output(kernels.attention(qkv, cache, layout, batch, layer.window))
            x = layer.down(kernels.silu_mul(layer.gate_up(kernels.add_norm(x, residual, layer.mlp_norm, eps))))
        return kernels.add_norm(x, residual, self._final_norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()


def _head_is_tied(checkpoint: Checkpoint, embedding: Tensor) -> bool:
    """Quantizers often save a copy of a tied head, and a fine-tune may have trained it apart."""
    if not checkpoint.spec.tied_embeddings or "lm_head.qweight" in checkpoint:
        return False
    return _HEAD not in checkpoint or checkpoint.matrix(_HEAD, *embedding.shape).equal(embedding)
