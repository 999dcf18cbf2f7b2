"""Whose code may run a model: transformers', or the Python files in the model's own repository."""

from __future__ import annotations

import re
import subprocess
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ModelError
from nbinfer.system.processes import child_environment

_OWN_CLASSES = ("AutoConfig", "AutoModelForCausalLM", "AutoModelForImageTextToText")
# The native architectures follow these published files, which were written for transformers 4.
_REWRITTEN = re.compile(
    r"(.*--)?(configuration_internlm2?\.InternLM2?Config|modeling_internlm2\.InternLM2ForCausalLM"
    r"|configuration_phi3\.Phi3Config|modeling_phi3\.Phi3ForCausalLM"
    r"|configuration_internvl_chat\.InternVLChatConfig|modeling_internvl_chat\.InternVLChatModel"
    r"|configuration_minicpm\.MiniCPMVConfig|modeling_minicpmv\.MiniCPMV"
    r"|configuration_internlm_xcomposer2\.InternLMXcomposer2Config"
    r"|modeling_internlm_xcomposer2\.InternLMXComposer2ForCausalLM)"
)
_CHAT_METHOD_ONLY = {
    "internvl_chat|internvlchat": "InternVL",
    r"minicpm[vo]\b": "MiniCPM-V",
    "internlmxcomposer": "InternLM-XComposer",
}


def trusted_code(folder: Path, config: EngineConfig, values: dict[str, Any]) -> list[str]:
    """The model's own classes that are to run. Quantizers often leave their names in the config, and drop the files."""
    code = [name for name in _own_code(values) if config.trust_remote_code and not _REWRITTEN.fullmatch(name)]
    return [name for name in code if "--" in name or (folder / f"{name.partition('.')[0]}.py").exists()]


def unused_code_notices(folder: Path, config: EngineConfig, values: dict[str, Any]) -> list[str]:
    code = [name for name in _own_code(values) if config.trust_remote_code or not _REWRITTEN.fullmatch(name)]
    if not code:
        return []
    return [
        f"{folder / 'config.json'} names code of its own, {code[-1]}, but nbinfer runs its built-in "
        f"{values['model_type']} instead. If that code differs, run it with trust_remote_code=True and "
        "backend='transformers'."
    ]


def require_code(path: Path, config: EngineConfig, values: dict[str, Any], reason: str) -> None:
    """That the transformers backend can run. `reason` says why the native one does not."""
    _refuse_chat_method(path, values, reason)
    if not find_spec("transformers"):
        raise ModelError(f"{reason}The transformers backend is missing: run `pip install 'nbinfer[transformers]'`.")
    kind = str(values.get("model_type"))
    if (values.get("auto_map") and config.trust_remote_code) or _transformers_knows(kind):
        return
    if values.get("auto_map"):
        raise ModelError(
            f"{path} has model_type={kind!r}, which only the code in the model's own repository can run. Read that "
            "code, and if you trust it, pass trust_remote_code=True."
        )
    raise ModelError(
        f"{path} has model_type={kind!r}, which neither nbinfer nor the installed transformers knows. Check the "
        "config, or upgrade transformers."
    )


def _own_code(values: dict[str, Any]) -> list[str]:
    classes = values.get("auto_map")
    return [str(classes[name]) for name in _OWN_CLASSES if name in classes] if isinstance(classes, dict) else []


def _refuse_chat_method(path: Path, values: dict[str, Any], reason: str) -> None:
    called = f"{values.get('model_type')} {values.get('architectures')}".lower()
    for pattern, family in _CHAT_METHOD_ONLY.items():
        if re.search(pattern, called):
            way_out = "Use another release of the model." if reason else "Use backend='auto'."
            raise ModelError(
                f"{reason}{path.parent} holds {family} (model_type={values.get('model_type')!r}), which transformers "
                f"cannot run: its own code takes images only through a chat() method. {way_out}"
            )


def _transformers_knows(kind: str) -> bool:
    """Most types have a package of their name. For the others a child process asks, since that imports torch."""
    folders = getattr(find_spec("transformers"), "submodule_search_locations", ())
    if PathFinder.find_spec(kind, [f"{folder}/models" for folder in folders]):
        return True
    question = "import sys, transformers; print(sys.argv[1] in transformers.CONFIG_MAPPING)"
    answer = subprocess.run([sys.executable, "-P", "-c", question, kind], capture_output=True, env=child_environment())
    return answer.stdout.split()[-1:] != [b"False"]  # if transformers is broken, the engine will say how
