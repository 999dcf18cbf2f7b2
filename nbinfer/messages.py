"""The names that scripts import from `lmdeploy.messages`."""

from enum import IntEnum

from nbinfer.config.engine import PytorchEngineConfig, TurbomindEngineConfig
from nbinfer.config.generation import GenerationConfig
from nbinfer.response import Response

__all__ = ["GenerationConfig", "PytorchEngineConfig", "QuantPolicy", "Response", "TurbomindEngineConfig"]


class QuantPolicy(IntEnum):
    """Values of `quant_policy`."""

    NONE = 0
    INT4 = 4
    INT8 = 8
