"""From a GGUF file's vocabulary to the tokenizer's files that transformers would have for the model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from nbinfer.errors import ModelError
from nbinfer.model.source.bpe import SPACE, cased_words, merges_by_score, words

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3, _TEKKEN = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2"), ("tekken", "pixtral")
_QWEN2 = ("qwen2", "deepseek-r1-qwen")
_DEEPSEEK_CODER = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}"]
# A file names its way of cutting a text into words, but does not hold the patterns. Each cuts the last one's pieces.
_CUTS = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt", "granite-docling"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r", "minerva-7b"), (r"\p{N}", _GPT2)),
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), (words(3),)),
    **dict.fromkeys(_QWEN2, (words(1),)),
    **dict.fromkeys(_TEKKEN, (cased_words(1, with_contractions=False),)),
    "qwen35": (words(1, r"\p{L}\p{M}"),),
    "gpt-4o": (cased_words(3, with_contractions=True),),
    "deepseek-coder": _DEEPSEEK_CODER,
}
# A file names one end token, where the original may have had several.
_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|return|>", "<|call|>"}
_ENDS |= {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}
_PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's other added tokens swallow the space after them
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}  # so spelt in GGUF
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def tokenizer_files(file: Path, metadata: dict[str, Any]) -> dict[str, Any]:
    """The content of each JSON file, by its name."""
    settings = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokenizer, tokens = _tokenizer(file, settings), settings["tokens"]
    named = {name: settings.get(f"{key}_token_id", -1) for name, key in _NAMED.items()}
    config: dict[str, Any] = {f"{name}_token": tokens[each] for name, each in named.items() if 0 <= each < len(tokens)}
    start = config.get("bos_token") if _adds_start(settings) else None
    templates = {
        key.removeprefix("tokenizer.chat_template").removeprefix(".") or "default": _starting_with(start, template)
        for key, template in metadata.items()
        if key.startswith("tokenizer.chat_template") and isinstance(template, str)
    }
    ends = [settings[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in settings]
    ends += settings.get("eos_token_ids", [])
    ends += [number for number, token in tokenizer.get_added_tokens_decoder().items() if token.content in _ENDS]
    sampling = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    generation = {name: round(value, 6) for name, value in sampling.items() if value is not None}
    return {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": config | ({"chat_template": templates} if templates else {}),
        "generation_config.json": generation | {"eos_token_id": sorted(set(ends))},
    }


def _adds_start(settings: dict[str, Any]) -> bool:
    usually = settings["model"] != "gpt2" or settings.get("pre") in (*_LLAMA3, *_TEKKEN)
    return bool(settings.get("add_bos_token", usually)) and "bos_token_id" in settings


def _starting_with(start: str | None, template: str) -> str:
    """llama.cpp adds the start token to every chat, so some releases take it out of the template."""
    return template if not start or "bos_token" in template or start in template else "{{ bos_token }}" + template


def _tokenizer(file: Path, settings: dict[str, Any]) -> Any:
    import tokenizers

    tokens, kind = settings["tokens"], settings["model"]
    types = settings.get("token_type") or [_NORMAL] * len(tokens)
    numbers = {text: number for number, text in reversed(list(enumerate(tokens)))}
    if kind in ("llama", "gemma4"):
        tokenizer = _with_spelled_spaces(settings, numbers, types)
    elif kind == "gpt2" and settings.get("pre") in _CUTS:
        tokenizer = _of_bytes(settings, numbers)
    else:
        raise ModelError(
            f"{file} has a tokenizer of the kind {kind!r} with the pre-tokenizer {settings.get('pre')!r}, which "
            "nbinfer does not know. Use a newer conversion, or the safetensors release with quantization='int4'."
        )
    strips = kind == "llama" and settings["general.architecture"] == "phi3"
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(
                text, special=own != _USER_DEFINED, normalized=False, rstrip=strips and text not in _PHI3_PLAIN
            )
            for text, own in zip(tokens, types, strict=True)
            if own in (_UNKNOWN, _CONTROL, _USER_DEFINED) and text
        ]
    )
    frame = {"start": "bos_token_id"} if _adds_start(settings) else {}
    frame |= {"$A": ""} | ({"end": "eos_token_id"} if settings.get("add_eos_token") else {})
    specials = [
        {"id": name, "ids": [settings[key]], "tokens": [tokens[settings[key]]]} for name, key in frame.items() if key
    ]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(list(frame), special_tokens=specials)
    return tokenizer


def _merges(settings: dict[str, Any]) -> list[tuple[str, str]]:
    return [(line[: (cut := line.index(" ", 1))], line[cut + 1 :]) for line in settings["merges"]]


def _of_bytes(settings: dict[str, Any], numbers: dict[str, int]) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    pre = settings["pre"]
    takes_whole_words = pre in (*_LLAMA3, *_TEKKEN, "gpt-4o")
    tokenizer = Tokenizer(models.BPE(numbers, _merges(settings), ignore_merges=takes_whole_words))
    if settings.get("normalizer.nfc", pre in (*_QWEN2, "qwen35")):
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _CUTS[pre]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _with_spelled_spaces(settings: dict[str, Any], numbers: dict[str, int], types: list[int]) -> Any:
    """SentencePiece's way: no words, a sign for the space, and tokens for single bytes where nothing else fits."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    tokens, has_scores = settings["tokens"], settings["model"] == "llama"
    if has_scores:
        pieces = zip(tokens, settings["scores"], types, strict=True)
        merges = merges_by_score({text: score for text, score, kind in pieces if kind == _NORMAL})
    else:
        merges = _merges(settings)
    unknown = tokens[types.index(_UNKNOWN)] if _UNKNOWN in types else None
    tokenizer = Tokenizer(models.BPE(numbers, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    adds_space = bool(settings.get("add_space_prefix", has_scores))
    if adds_space and (scheme := settings.get("metaspace.prepend_scheme")):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE)] * adds_space + [normalizers.Replace(" ", SPACE)]
        )
    joining = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(joining + [decoders.Strip(" ", 1)] * adds_space)
    return tokenizer
