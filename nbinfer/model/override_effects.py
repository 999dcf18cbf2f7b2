"""What `hf_overrides` does to a model beside changing its description, and which of them do nothing."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ConfigError, ModelError
from nbinfer.model.source.config import language_config, read_config
from nbinfer.model.spec import ModelSpec, read_spec

_READ_ELSEWHERE = re.compile(r"architectures|auto_map|eos_token_id")  # than in a ModelSpec
_READ_FOR_IMAGES = re.compile(r"vision|image|video")


def end_ids(overrides: dict[str, Any]) -> frozenset[int]:
    given = language_config(overrides).get("eos_token_id")
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if not all(isinstance(token, int) and token >= 0 for token in ids):
        raise ConfigError(f"hf_overrides has eos_token_id={given!r}, which must be a token id or a list of them.")
    return frozenset(ids)


def idle_override_notices(folder: Path, config: EngineConfig, spec: ModelSpec) -> list[str]:
    """Those without which the model is the same, as with a misspelt key."""
    overrides, stated, idle = config.hf_overrides or {}, read_config(folder), []
    for key, value in overrides.items():
        elsewhere = _READ_ELSEWHERE.fullmatch(key) or (spec.sees_images and _READ_FOR_IMAGES.search(key))
        with suppress(ModelError):
            others = {name: overrides[name] for name in overrides if name != key}
            if not elsewhere and language_config(stated).get(key) != value and read_spec(folder, others) == spec:
                idle.append(key)
    return [f"These hf_overrides change nothing in this {spec.architecture} model: {', '.join(idle)}."] * bool(idle)
