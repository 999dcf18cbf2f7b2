"""Which answers that a checkpoint holds under the keys of version 1 are still those that a row would get.

The others stay in the file: newer answers have keys of their own.
"""

from __future__ import annotations

from nbinfer.config.generation import GenerationConfig, is_constrained
from nbinfer.protocol import Opened


def has_same_rule(config: GenerationConfig, model: Opened) -> bool:
    samples = config.do_sample and config.temperature > 0 and config.top_k != 1
    shared_noise = samples and config.random_seed is not None
    # Such a word may hold a special token beside other text, and then it never matched.
    unmatched_stop = any({"<", "["} & set(word) for word in config.stop_words or ())
    return not (shared_noise or unmatched_stop or is_constrained(config) or config.bad_words or model.thinks)
