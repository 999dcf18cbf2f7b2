"""A fault to inject, as it travels from the client to the engine."""

from __future__ import annotations

import os
from typing import Any

import msgspec

from nbinfer.config.checked import integer, one_of, optional, rules_of, unknown_name
from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ConfigError
from nbinfer.protocol.quarantine import KERNELS

VARIABLE = "NBINFER_FAULTS"
_RULES = {
    "kind": one_of(
        *("segfault", "abort", "bus_error", "illegal_instruction", "arithmetic", "exit", "kill", "exception"),
        *("hang", "native_hang", "out_of_memory", "out_of_bounds_store", "device_assert", "nan"),
    ),
    "at": one_of("import", "load", "idle", "prefill", "decode", *KERNELS),
    "times": optional(integer(1)),
    "after": integer(0),
    "token": optional(integer(0)),
    "rank": integer(0),
}


class Fault(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """`kind` happens when the engine reaches `at`: a phase, or one of our own kernels (never its twin in torch)."""

    kind: str
    at: str = "decode"
    times: int | None = 1  # across restarts; None for ever
    after: int = 0  # occasions that each engine lets pass first
    token: int | None = None  # only in steps that run a prompt with this token id
    settings: dict[str, Any] = {}  # only under these engine settings
    rank: int = 0  # the one that it strikes, under tp

    def __post_init__(self) -> None:
        for name, rule in _RULES.items():
            try:
                rule.convert(getattr(self, name))
            except (TypeError, ValueError):
                raise ConfigError(f"A fault's `{name}` must be {rule.expected}, not {getattr(self, name)!r}.") from None
        for name in self.settings.keys() - rules_of(EngineConfig).keys():
            raise unknown_name(name, "EngineConfig", rules_of(EngineConfig))
        if self.rank and self.token is not None:
            raise ConfigError("Only rank 0 sees the prompts, so a fault with a `token` cannot strike another rank.")
        if self.kind == "nan" and self.at not in KERNELS:
            raise ConfigError(f"A 'nan' fault spoils a kernel's result, so `at` must be one of {', '.join(KERNELS)}.")


def from_environment() -> list[Fault]:
    try:
        return msgspec.json.decode(os.environ.get(VARIABLE) or "[]", type=list[Fault])
    except msgspec.DecodeError as error:
        raise ConfigError(f'{VARIABLE} must be a JSON list such as [{{"kind": "segfault"}}]: {error}') from None
