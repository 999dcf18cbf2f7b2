"""Settings of one request."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbinfer.config.checked import (
    FLAG,
    WORD,
    Checked,
    Rule,
    changed_fields,
    integer,
    list_of,
    number,
    one_of,
    optional,
    positive,
    satisfying,
    setting,
)

_WORDS = optional(list_of(WORD))
_TOKEN_IDS = optional(list_of(integer(0)))
_FUNCTIONS = optional(list_of(satisfying("a function f(input_ids, logits) -> logits", callable)))
_FREE_TEXT = Rule("None: constrained output is not supported", one_of(None, {"type": "text"}).convert)


def _unsupported(default: object, way_out: str) -> Any:
    return setting(default, Rule(f"{default!r}: {way_out}", one_of(default).convert))


@dataclass
class GenerationConfig(Checked):
    """How tokens are chosen, and when to stop. The fields keep lmdeploy's order; docs/settings.md describes them."""

    n: int = setting(1, integer(1, 4096))
    max_new_tokens: int | None = setting(512, optional(integer(1)))
    do_sample: bool = setting(False, FLAG)
    top_p: float = setting(1.0, number(0, 1))
    top_k: int = setting(50, integer(0))
    min_p: float = setting(0.0, number(0, 1))
    temperature: float = setting(0.8, number(0, 2))
    repetition_penalty: float = setting(1.0, positive())
    ignore_eos: bool = setting(False, FLAG)
    random_seed: int | None = setting(None, optional(integer(0, 2**64 - 1)))
    stop_words: list[str] | None = setting(None, _WORDS)
    bad_words: list[str] | None = setting(None, _WORDS)
    stop_token_ids: list[int] | None = setting(None, _TOKEN_IDS)
    bad_token_ids: list[int] | None = setting(None, _TOKEN_IDS)
    min_new_tokens: int | None = setting(None, optional(integer(0)))
    skip_special_tokens: bool = setting(True, FLAG)
    spaces_between_special_tokens: bool = setting(True, FLAG)
    logprobs: int | None = setting(None, optional(integer(0, 1024)))
    response_format: dict[str, Any] | None = setting(None, _FREE_TEXT)
    logits_processors: list[Callable[[Any, Any], Any]] | None = setting(None, _FUNCTIONS)
    output_logits: str | None = _unsupported(None, "use `logprobs`, `pipe.score` or a logits processor")
    output_last_hidden_state: str | None = _unsupported(None, "hidden states stay in the engine")
    include_stop_str_in_output: bool = setting(False, FLAG)
    return_ppl: bool = _unsupported(False, "use `pipe.get_ppl`")
    with_cache: bool = _unsupported(False, "one engine does both prefill and decode")
    preserve_cache: bool = _unsupported(False, "use `enable_prefix_caching`")
    migration_request: Any = _unsupported(None, "one engine does both prefill and decode")
    return_routed_experts: bool = _unsupported(False, "none of the supported architectures has experts")
    repetition_ngram_size: int = setting(0, integer(0))
    repetition_ngram_threshold: int = setting(0, integer(0))


def idle_settings_notices(config: GenerationConfig) -> list[str]:
    """A notice for each setting that another one cancels."""
    notices = []
    changed = changed_fields(config)
    # temperature=0 and top_k=1 ask for the greedy choice, which is what happens.
    wants_greedy = config.temperature == 0 or config.top_k == 1
    idle = [name for name in ("temperature", "top_k", "top_p", "min_p") if name in changed]
    if idle and not config.do_sample and not wants_greedy:
        notices.append(f"Without do_sample=True the choice is greedy, and these have no effect: {', '.join(idle)}.")
    if config.n > 1 and (wants_greedy or not config.do_sample):
        notices.append("A greedy choice makes all n samples the same. Set do_sample=True and a temperature above 0.")
    if bool(config.repetition_ngram_size) != bool(config.repetition_ngram_threshold):
        notices.append("repetition_ngram_size and repetition_ngram_threshold have no effect unless both are above 0.")
    if config.max_new_tokens and (config.min_new_tokens or 0) > config.max_new_tokens:
        notices.append("min_new_tokens is above max_new_tokens, so answers end at max_new_tokens.")
    return notices
