"""Run quantized language models from a notebook, in an engine whose crashes the notebook survives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbinfer._version import __version__ as __version__

if TYPE_CHECKING:
    from nbinfer.client.job import Job as Job
    from nbinfer.client.pipeline import Pipeline as Pipeline
    from nbinfer.client.pipeline import pipeline as pipeline
    from nbinfer.client.session import Session as Session
    from nbinfer.config.chat_template import ChatTemplateConfig as ChatTemplateConfig
    from nbinfer.config.engine import EngineConfig as EngineConfig
    from nbinfer.config.engine import PytorchEngineConfig as PytorchEngineConfig
    from nbinfer.config.engine import TurbomindEngineConfig as TurbomindEngineConfig
    from nbinfer.config.generation import GenerationConfig as GenerationConfig
    from nbinfer.crash_report import CrashReport as CrashReport
    from nbinfer.errors import ConfigError as ConfigError
    from nbinfer.errors import EngineCrashed as EngineCrashed
    from nbinfer.errors import ModelError as ModelError
    from nbinfer.errors import NbinferError as NbinferError
    from nbinfer.errors import NbinferWarning as NbinferWarning
    from nbinfer.errors import PromptError as PromptError
    from nbinfer.isolation.decorator import isolated as isolated
    from nbinfer.response import Response as Response
    from nbinfer.tools.check import check as check
    from nbinfer.tools.compare import compare as compare
    from nbinfer.vl import VisionConfig as VisionConfig

version_info = tuple(int(part) for part in __version__.split("."))

# Loaded on first use: every child process imports this package too, and each start would pay for the client.
_HOMES = {
    "client.job": ["Job"],
    "client.pipeline": ["Pipeline", "pipeline"],
    "client.session": ["Session"],
    "tools.compare": ["compare"],
    "config.chat_template": ["ChatTemplateConfig"],
    "config.engine": ["EngineConfig", "PytorchEngineConfig", "TurbomindEngineConfig"],
    "config.generation": ["GenerationConfig"],
    "crash_report": ["CrashReport"],
    "errors": ["ConfigError", "EngineCrashed", "ModelError", "NbinferError", "NbinferWarning", "PromptError"],
    "isolation.decorator": ["isolated"],
    "tools.check": ["check"],
    "response": ["Response"],
    "vl": ["VisionConfig"],
}

__all__ = sorted(["__version__", "version_info", *(name for names in _HOMES.values() for name in names)])


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext nbinfer` runs."""
    from nbinfer.notebook.magics import register

    register(shell)


def __getattr__(name: str) -> Any:
    if name in ("faults", "ray", "vl"):
        return import_module(f"nbinfer.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"nbinfer.{module}"), name)
    raise AttributeError(f"module 'nbinfer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
