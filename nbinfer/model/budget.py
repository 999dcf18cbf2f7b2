"""How a rank's memory is divided among weights, a step's work and the cache. The engine and preflight both use it."""

from __future__ import annotations

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ModelError
from nbinfer.model.layers.scope import Scope
from nbinfer.model.spec import ModelSpec
from nbinfer_kernels.paging import PAGE

_DEFAULT_SEQUENCES = {"cpu": 64, "cuda": 128}
_SHORT_PREFILL = 512  # tokens; on a CPU a longer step is no faster, but takes memory and delays a cancel
_LARGEST_WORKING_SHARE = 0.25
_CACHE_KEPT_PER_HALVING = 0.8
DRAWN_AT_ONCE = 16  # rows that the sampler draws from the whole vocabulary, at 64 bytes for each logit


class Budget:
    """`pressure` is the number of times that earlier engines ran out of memory. Each halves the step."""

    def __init__(
        self,
        spec: ModelSpec,
        scope: Scope,
        device: str,
        activation_bytes: int,
        config: EngineConfig,
        pressure: int = 0,
    ) -> None:
        self._layouts = layouts = spec.cache(scope).layouts
        self._spec, self._scope, self._device, self._activation_bytes = spec, scope, device, activation_bytes
        self._config, self._pressure = config, pressure
        self.block_bytes = sum(layout.kv_heads * layout.block_bytes for layout in layouts)
        self._longest_blocks = (config.session_len or spec.trained_length) // PAGE + 2 + PAGE // layouts[0].raw_tokens
        kind, tokens = device.partition(":")[0], config.max_prefill_token_num
        tokens = tokens if kind == "cuda" else min(tokens, _SHORT_PREFILL)
        self.prefill_tokens = max(min(tokens, PAGE), tokens >> pressure)
        self.sequences = max(1, (config.max_batch_size or _DEFAULT_SEQUENCES[kind]) >> pressure)

    def wanted_bytes(self, weight_bytes: int) -> int:
        """What must be free for the weights and one whole sequence."""
        cache = self._longest_blocks * self.block_bytes / self._config.cache_max_entry_count
        return int(weight_bytes + self.working_bytes() + cache)

    def cache_blocks(self, free: int) -> int:
        """`free` is what the weights have left."""
        share = self._config.cache_max_entry_count
        # Where the weights nearly fill the device, shorter prefill steps leave room for a useful cache.
        while self.prefill_tokens >= 2 * _SHORT_PREFILL and self.working_bytes() > free * _LARGEST_WORKING_SHARE:
            self.prefill_tokens //= 2
        blocks = int(max(0, free - self.working_bytes()) * share) // self.block_bytes
        # Pressure shrinks the cache, but not below the one sequence that was promised to fit.
        blocks = min(blocks, max(self._longest_blocks, int(blocks * _CACHE_KEPT_PER_HALVING**self._pressure)))
        if self.longest_sequence(blocks) <= 0:
            raise ModelError(
                f"No room is left for the KV cache: {in_units(free)} is free on {self._device} beside the weights, "
                f"and cache_max_entry_count is {share}. Raise that, free some memory, or lower max_batch_size."
            )
        return blocks

    def longest_sequence(self, blocks: int) -> int:
        return (blocks - self._layouts[0].open_page_blocks) * PAGE

    def working_bytes(self) -> int:
        """An estimate for the largest step: activations, logits, the sampler's copies, and one dequantized weight."""
        spec, scope = self._spec, self._scope
        widths = spec.working_widths(scope)
        row = 6 * spec.hidden_size + max(map(sum, widths))
        logits = (self.sequences * 18 + min(self.sequences, DRAWN_AT_ONCE) * 64) * spec.vocab_size
        dequantized = min(max(map(max, widths)) * spec.hidden_size, 1 << 25)
        return ((self.prefill_tokens + self.sequences) * row + dequantized) * self._activation_bytes + logits


def require_room(weight_bytes: int, free: int, device: str, config: EngineConfig, spec: ModelSpec | None) -> None:
    if weight_bytes > free:
        ways_out = ["set quantization='int4'"] if spec and spec.format == "hf" and not config.quantization else []
        ways_out += ["spread it over more GPUs with tp"] if spec and device != "cpu" else []
        raise ModelError(
            f"The weights need {in_units(weight_bytes)} of memory, but only {in_units(free)} is free on {device}. "
            f"{', '.join(['Close other pipelines and programs', *ways_out])}, or use a smaller model."
        )


def in_units(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
