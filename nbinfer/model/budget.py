"""How a rank's memory is divided among weights, a step's work and the cache. The engine and preflight both use it."""

from __future__ import annotations

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ModelError
from nbinfer.model.cache import CacheSize, longest_sequence, window_pages
from nbinfer.model.layers.scope import Scope
from nbinfer.model.spec import ModelSpec
from nbinfer_kernels.paging import PAGE

_DEFAULT_SEQUENCES = {"cpu": 64, "cuda": 128}
_SHORT_PREFILL = 512  # tokens; on a CPU a longer step is no faster, but takes memory and delays a cancel
_LARGEST_WORKING_SHARE = 0.25
_CACHE_KEPT_PER_HALVING = 0.8
_FEWEST_SLOTS = 2  # a sequence's state, and the snapshot that it began with
_FEWEST_SPARE_SLOTS = 8  # wanted for snapshots and drafts
_SPARE_WINDOWS = 8  # wanted for prefix hits
_LONGEST_IMAGE = 1280  # tokens that must be computed in one step
DRAWN_AT_ONCE = 16  # rows that the sampler draws from the whole vocabulary, at 64 bytes for each logit


class Budget:
    """`pressure` is the number of times that earlier engines ran out of memory. Each halves the step.

    Sliding windows and recurrent states take a bounded amount for each sequence. They get what a full batch needs, but
    no more than half of the cache while the layers that read all tokens have a use for the rest.
    """

    def __init__(
        self,
        spec: ModelSpec,
        scope: Scope,
        device: str,
        activation_bytes: int,
        config: EngineConfig,
        pressure: int = 0,
    ) -> None:
        self._cache = cache = spec.cache(scope)
        self._spec, self._scope, self._device, self._activation_bytes = spec, scope, device, activation_bytes
        self._config, self._pressure = config, pressure
        length, self._layout = config.session_len or spec.trained_length, cache.layouts[0]
        self._windows = [window if window < length else 0 for window in cache.windows]
        self._block_bytes = dict.fromkeys(sorted(self._windows), 0)
        for layout, window in zip(cache.layouts, self._windows, strict=True):
            self._block_bytes[window] += layout.kv_heads * layout.block_bytes
        self._slot_bytes = 4 * sum(cache.state_sizes)
        self._longest_blocks = length // PAGE + 2 + PAGE // self._layout.raw_tokens
        self.token_bytes = next(iter(self._block_bytes.values())) // PAGE  # in the layers that keep the most tokens
        kind, tokens = device.partition(":")[0], config.max_prefill_token_num
        tokens = tokens if kind == "cuda" else min(tokens, _SHORT_PREFILL)
        self.prefill_tokens = max(min(tokens, PAGE), tokens >> pressure)
        self.sequences = max(1, (config.max_batch_size or _DEFAULT_SEQUENCES[kind]) >> pressure)

    def wanted_bytes(self, weight_bytes: int) -> int:
        """What must be free for the weights and one whole sequence."""
        least, most = (self._bounded_bytes(self._wanted(share)) for share in (0, 1))
        full = self._longest_blocks * self._block_bytes.get(0, 0)
        cache = (full + min(most, max(least, full))) / self._config.cache_max_entry_count
        return int(weight_bytes + self.working_bytes() + cache)

    def cache_size(self, free: int, sharers: int = 1) -> CacheSize:
        """`free` is what the weights have left, and so many `sharers` have a cache in it."""
        share = self._config.cache_max_entry_count
        # Where the weights nearly fill the device, shorter prefill steps leave room for a useful cache.
        while self.prefill_tokens >= 2 * _SHORT_PREFILL and self.working_bytes() > free * _LARGEST_WORKING_SHARE:
            self.prefill_tokens //= 2
        size = self._divide(int(max(0, free - self.working_bytes()) * share) // sharers)
        # Pressure shrinks the cache, but not below the one sequence that was promised to fit.
        window, blocks = next(iter(size.blocks.items()))
        shrunk = int(blocks * _CACHE_KEPT_PER_HALVING**self._pressure)
        size.blocks[window] = min(blocks, max(self._sequence_blocks(window), shrunk))
        if self.longest_sequence(size) <= 0:
            raise ModelError(
                f"No room is left for the KV cache: {in_units(free)} is free on {self._device} beside the weights, "
                f"and cache_max_entry_count is {share}. Raise that, free some memory, or lower max_batch_size."
            )
        return size

    def longest_sequence(self, size: CacheSize) -> int:
        return min(longest_sequence(blocks, self._layout, window) for window, blocks in size.blocks.items())

    def cache_tokens(self, size: CacheSize) -> int:
        """Of all sequences together, at `token_bytes` each."""
        return longest_sequence(next(iter(size.blocks.values())), self._layout, window=0)

    def working_bytes(self) -> int:
        """An estimate for the largest step: activations, logits, the sampler's copies, and one dequantized weight."""
        spec, scope = self._spec, self._scope
        widths = spec.working_widths(scope)
        row = 6 * spec.hidden_size + max(map(sum, widths))
        logits = (self.sequences * 18 + min(self.sequences, DRAWN_AT_ONCE) * 64) * spec.vocab_size
        dequantized = min(max(map(max, widths)) * spec.hidden_size, 1 << 25)
        return ((self.prefill_tokens + self.sequences) * row + dequantized) * self._activation_bytes + logits

    def _divide(self, room: int) -> CacheSize:
        least, most = (self._bounded_bytes(self._wanted(share)) for share in (0, 1))
        full_bytes = self._block_bytes.get(0, 0)
        bounded = max(room // 2, room - self.sequences * self._longest_blocks * full_bytes)
        size = self._wanted(min(1, max(0, (bounded - least) / max(1, most - least))))
        left, first = room - self._bounded_bytes(size), next(iter(self._block_bytes))
        if left >= 0:
            size.blocks[first] += left // self._block_bytes[first]
        # Where a window hardly fits, more fits if every layer holds all of a short sequence.
        blocks = max(0, room - size.slots * self._slot_bytes) // sum(self._block_bytes.values())
        even = CacheSize(dict.fromkeys(size.blocks, blocks), size.slots)
        return max(size, even, key=self.longest_sequence) if left >= 0 else even

    def _wanted(self, share: float) -> CacheSize:
        """The windows and slots of one sequence, and a `share` of what a full batch and its prefixes add to that."""
        blocks, step = dict.fromkeys(self._block_bytes, 0), self._step_blocks(self.prefill_tokens)
        for window in filter(None, blocks):
            batch = (self.sequences + _SPARE_WINDOWS) * self._window_blocks(window) + step
            blocks[window] = self._sequence_blocks(window) + int(share * batch)
        slots = self.sequences + max(_FEWEST_SPARE_SLOTS, self.sequences // 4)
        return CacheSize(blocks, _FEWEST_SLOTS + int(share * (slots - _FEWEST_SLOTS)) if self._slot_bytes else 0)

    def _bounded_bytes(self, size: CacheSize) -> int:
        windows = sum(blocks * self._block_bytes[window] for window, blocks in size.blocks.items() if window)
        return windows + size.slots * self._slot_bytes

    def _sequence_blocks(self, window: int) -> int:
        """What a lone sequence of any length needs."""
        if not window:
            return self._longest_blocks
        return self._window_blocks(window) + self._step_blocks(_LONGEST_IMAGE if self._spec.sees_images else 0)

    def _window_blocks(self, window: int) -> int:
        return window_pages(window) + 1 + self._layout.open_page_blocks

    def _step_blocks(self, tokens: int) -> int:
        """A page that a step fills is there both raw and quantized."""
        return -(-tokens // PAGE) * max(1, self._layout.open_page_blocks)


def require_room(weight_bytes: int, free: int, device: str, config: EngineConfig, spec: ModelSpec | None) -> None:
    if weight_bytes > free:
        ways_out = ["set quantization='int4'"] if spec and spec.format == "hf" and not config.quantization else []
        ways_out += ["spread it over more GPUs with tp"] if spec and spec.architecture and device != "cpu" else []
        raise ModelError(
            f"The weights need {in_units(weight_bytes)} of memory, but only {in_units(free)} is free on {device}. "
            f"{', '.join(['Close other pipelines and programs', *ways_out])}, or use a smaller model."
        )


def in_units(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
