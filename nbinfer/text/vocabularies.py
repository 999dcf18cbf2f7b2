"""From a model's tokenizer files, of whichever kind, to a tokenizer of the `tokenizers` library."""

from __future__ import annotations

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from nbinfer.errors import ModelError
from nbinfer.model.source.bpe import SPACE, merges_by_score, words
from nbinfer.model.source.chat_format import tokenizer_kind
from nbinfer.model.source.files import read_json
from nbinfer.system.processes import python_command

# Classes that add nothing to their files. Others may, in code: offsets, prefixes or more tokens.
_SENTENCEPIECE_CLASSES = (
    *("", "Llama", "CodeLlama", "Gemma", "Yi", "Baichuan"),
    *("InternLM", "InternLM2", "InternLM3", "InternLMXComposer2"),
)
_BYTE_LEVEL_CLASSES = ("GPT2", "Qwen2")
_EXPORT_TIMEOUT = 300


def load_vocabulary(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> Any:
    """`config` is the content of tokenizer_config.json."""
    kind = tokenizer_kind(config)
    path = folder / "tokenizer.json"
    try:
        if path.exists():
            return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        if (path := folder / "tokenizer.model").exists() and kind in _SENTENCEPIECE_CLASSES:
            return _from_sentencepiece(path, config)
        if (path := folder / "vocab.json").exists() and kind in _BYTE_LEVEL_CLASSES:
            return _from_merges(path, kind, config)
    except ImportError:
        raise ModelError(f"Reading {path} takes two more packages: pip install sentencepiece protobuf.") from None
    except ModelError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise ModelError(f"{path} cannot be read: {error}. Download it again, or upgrade `tokenizers`.") from None
    return _from_transformers(folder, config, trust_remote_code)


def _from_sentencepiece(path: Path, config: dict[str, Any]) -> Any:
    """`tokenizers` has no converter for SentencePiece's BPE models, and that of transformers would import torch."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    proto, kinds = ModelProto.FromString(path.read_bytes()), ModelProto.SentencePiece
    trainer = proto.trainer_spec
    if not proto.pieces or trainer.model_type not in (TrainerSpec.BPE, TrainerSpec.UNIGRAM):
        raise ValueError("it holds no BPE or unigram model of SentencePiece")
    # InternLM2 has placeholder pieces, which its config names.
    renamed = {int(number): entry["content"] for number, entry in config.get("added_tokens_decoder", {}).items()}
    texts = [renamed.get(number, piece.piece) for number, piece in enumerate(proto.pieces)]
    pieces = list(zip(texts, proto.pieces, strict=True))
    unknown = next(number for number, piece in enumerate(proto.pieces) if piece.type == kinds.UNKNOWN)
    model: models.Model
    if trainer.model_type == TrainerSpec.UNIGRAM:
        model = models.Unigram([(text, piece.score) for text, piece in pieces], unknown, trainer.byte_fallback)
    else:
        merges = merges_by_score({text: piece.score for text, piece in pieces if piece.type == kinds.NORMAL})
        numbers = {text: number for number, text in enumerate(texts)}
        model = models.BPE(
            numbers, merges, unk_token=texts[unknown], fuse_unk=True, byte_fallback=trainer.byte_fallback
        )
    backend = tokenizers.Tokenizer(model)
    _set_spacing(backend, proto.normalizer_spec, config)
    backend.add_tokens(
        [
            # Pieces with a space can only be found once spaces are spelled as in the vocabulary.
            tokenizers.AddedToken(text, normalized=SPACE in text, special=piece.type != kinds.USER_DEFINED)
            for text, piece in pieces
            if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
        ]
    )
    return backend


def _set_spacing(backend: Any, normalizer: Any, config: dict[str, Any]) -> None:
    steps: list[normalizers.Normalizer] = []
    if normalizer.precompiled_charsmap:
        steps.append(normalizers.Precompiled(normalizer.precompiled_charsmap))
    if normalizer.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +(?= |\z)"), ""))
    given = config.get("add_prefix_space")
    adds_space = normalizer.add_dummy_prefix if given is None else given
    if adds_space and config.get("legacy") is False:  # no space after a special token, nor before another space
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    else:
        steps += [normalizers.Prepend(SPACE)] if adds_space else []
        steps.append(normalizers.Replace(" ", SPACE))
    backend.normalizer = normalizers.Sequence(steps)
    joining = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(joining + [decoders.Strip(" ", 1)] * adds_space)


def _from_merges(path: Path, kind: str, config: dict[str, Any]) -> Any:
    lines = (path.parent / "merges.txt").read_text(encoding="utf-8-sig").split("\n")
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]  # BPE.from_file refuses a byte-order mark and a blank line
    backend = tokenizers.Tokenizer(models.BPE(read_json(path), merges))
    backend.decoder = decoders.ByteLevel()
    if kind == "Qwen2":
        backend.normalizer = normalizers.NFC()
        cut = pre_tokenizers.Split(tokenizers.Regex(words(1)), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([cut, as_bytes])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    if backend.token_to_id("<|endoftext|>") is not None:  # both classes' end token, which a config need not name
        backend.add_special_tokens(["<|endoftext|>"])
    return backend


def _from_transformers(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> Any:
    """In a child process, since it imports torch and may run the model's own code."""
    name = config.get("tokenizer_class") or "its tokenizer"
    missing = f"{folder} has no tokenizer.json"
    way_out = "Copy tokenizer.json from the model that this one was made from, or use a release that has one."
    patterns = ("*vocab*", "*.model", "*.tiktoken", "tekken.json", "tokeniz*.py")
    if not any(any(folder.glob(pattern)) for pattern in patterns):
        raise ModelError(f"{missing}, tokenizer.model or vocab.json. {way_out}")
    if config.get("auto_map") and not trust_remote_code:
        raise ModelError(f"{missing}, and {name} is the model's own code. Read it, then set trust_remote_code=True.")
    if not find_spec("transformers"):
        raise ModelError(f"{missing}, and reading {name} takes transformers: pip install 'nbinfer[transformers]'.")
    command = python_command("nbinfer.text.export", folder, int(trust_remote_code), os.getpid())
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_EXPORT_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise ModelError(f"{missing}, and {name} did not load in {_EXPORT_TIMEOUT} s. {way_out}") from None
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it crashed"
        raise ModelError(f"{missing}, and {name} cannot be converted: {last_line.rstrip('.')}. {way_out}")
    return tokenizers.Tokenizer.from_str(done.stdout.decode())
