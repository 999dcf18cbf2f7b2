"""Run quantized language models from a notebook, in an engine whose crashes the notebook survives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbinfer._version import __version__

if TYPE_CHECKING:
    from nbinfer.client.job import Job
    from nbinfer.client.pipeline import Pipeline, pipeline
    from nbinfer.client.session import Session
    from nbinfer.config.chat_template import ChatTemplateConfig
    from nbinfer.config.engine import EngineConfig, PytorchEngineConfig, TurbomindEngineConfig
    from nbinfer.config.generation import GenerationConfig
    from nbinfer.crash_report import CrashReport
    from nbinfer.errors import ConfigError, EngineCrashed, ModelError, NbinferError, NbinferWarning, PromptError
    from nbinfer.isolation.decorator import isolated
    from nbinfer.response import Response
    from nbinfer.tools.check import check
    from nbinfer.tools.compare import compare
    from nbinfer.vl import VisionConfig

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

__all__ = [
    "ChatTemplateConfig",
    "ConfigError",
    "CrashReport",
    "EngineConfig",
    "EngineCrashed",
    "GenerationConfig",
    "Job",
    "ModelError",
    "NbinferError",
    "NbinferWarning",
    "Pipeline",
    "PromptError",
    "PytorchEngineConfig",
    "Response",
    "Session",
    "TurbomindEngineConfig",
    "VisionConfig",
    "__version__",
    "check",
    "compare",
    "isolated",
    "pipeline",
    "version_info",
]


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
