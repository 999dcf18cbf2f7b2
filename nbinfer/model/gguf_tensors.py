"""Where each of a model's tensors lies in a GGUF file, whose converter has renamed, reordered and joined them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nbinfer.model.layers.attention import Attention
from nbinfer.model.layers.recurrent import GatedDeltaNet
from nbinfer.model.layers.scope import Declared, Parameter, Spelling, channels
from nbinfer.model.source.files import TensorInfo, TensorLocation
from nbinfer.model.source.gguf import ollama
from nbinfer.model.spec import ModelSpec, Part

_SPELLING = {
    r"^model\.layers\.": "blk.",
    r"^model\.embed_tokens_per_layer": "per_layer_token_embd",
    r"^model\.embed_tokens": "token_embd",
    r"^model\.norm": "output_norm",
    r"^model\.per_layer_model_projection": "per_layer_model_proj",
    r"^model\.per_layer_projection_norm": "per_layer_proj_norm",
    "^lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm$": "ffn_norm",
    "_feedforward_layernorm": "_ffw_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"self_attn\.(\w+?)(_proj)?$": r"attn_\1",
    r"mlp\.gate$": "ffn_gate_inp",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp\.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.experts\.(\d+)\.(\w+)_proj": r"ffn_\2_exps@\1",
    r"mlp\.(?:gate_(?=up))?(\w+)_proj": r"ffn_\1",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "per_layer_input_gate": "inp_gate",
    r"\.per_layer_projection": ".proj",
    "post_per_layer_input_norm": "post_norm",
    r"\.conv\.(conv|in_proj|out_proj)": r".shortconv.\1",
    r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"linear_attn\.in_proj_z": "attn_gate",
    r"linear_attn\.in_proj_b": "ssm_beta",
    r"linear_attn\.in_proj_a": "ssm_alpha",
    r"linear_attn\.A_log": "ssm_a",
    r"linear_attn\.dt_bias": "ssm_dt.bias",
    r"linear_attn\.out_proj": "ssm_out",
    r"linear_attn\.": "ssm_",
}
# Other names for a tensor. Architectures disagree on these, and no file has both for different things.
_OTHERWISE = {"post_attention_norm": "ffn_norm", "output_norm": "token_embd_norm"}
# Tensors that some converters join: the whole, and how many of this one's size lie from its start to the end.
_JOINED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", 2),
    "attn_v": ("attn_qkv", 1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", 1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", 1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", 1),
}
_PAIRED_ROTATIONS = ("llama", "internlm2", "mistral3", "smollm3", "granite")  # rope turns neighbouring channels
_NAME = re.compile(r"(blk\.\d+\.)?((?:shortconv\.)?\w+)(?:@(\d+))?(\.\w+)?")


def locate_tensors(spec: ModelSpec, headers: dict[str, TensorInfo]) -> dict[str, TensorLocation]:
    """By the names that transformers would give them. Those that the file lacks are left out."""
    assert spec.quantization
    found, pairs = {}, spec.quantization["architecture"] in _PAIRED_ROTATIONS
    for (part, ours), (_, theirs) in zip(_declared(spec, spec.spellings[0]), _declared(spec, _SPELLING), strict=True):
        match = _NAME.fullmatch(theirs.name)
        assert match
        layer, module, expert, ending = match.groups("")
        rows, columns = _orders(part, module, pairs)
        if isinstance(ours, Parameter):
            shapes = {(ours.name, ending): ours.shape}
        else:
            shapes = {(f"{ours.name}.weight", ".weight"): (ours.outputs, ours.inputs)}
            shapes[f"{ours.name}.bias", ".bias"] = (ours.outputs,)
        for (name, ending), shape in shapes.items():
            if location := _find(headers, layer, module, ending, (int(expert),) if expert else (), shape, rows):
                is_matrix = len(shape) == 2
                found[name] = location._replace(columns=columns if is_matrix else None, is_decay=module == "ssm_a")
    return found


def is_spare(spec: ModelSpec, name: str) -> bool:
    """The rope's tensors are in the config by now, and the layers after the last only draft tokens."""
    layer = re.match(r"blk\.(\d+)\.(attn_[kv])?", name)
    if not layer:
        return name.startswith(("rope_freqs", "rope_factors", *ollama.OTHER_PARTS))
    mixer = spec.layers[int(layer[1])][0].part if int(layer[1]) < len(spec.layers) else None
    return mixer is None or bool(layer[2] and isinstance(mixer, Attention) and mixer.shared_cache is not None)


def _declared(spec: ModelSpec, spelling: Spelling) -> Iterator[tuple[Part | None, Declared]]:
    root = replace(spec.scope(), spelling=spelling)
    outside: list[Declared] = [*spec.ends(root), root.norm("model.norm")]
    yield from ((None, each) for each in outside)
    yield from ((None, each) for each in (spec.per_layer_embedding.tensors(root) if spec.per_layer_embedding else ()))
    for layer, scope in spec.scoped(root):
        yield from ((block.part, each) for block in layer for each in block.tensors(scope))


def _find(
    headers: dict[str, TensorInfo],
    layer: str,
    module: str,
    ending: str,
    expert: tuple[int, ...],
    shape: tuple[int, ...],
    rows: Sequence[int] | None,
) -> TensorLocation | None:
    """A tensor of another shape keeps that, so that it is refused by name later."""
    whole, from_end = _JOINED.get(module, (module, 0))
    names = [name + ending for name in (module, _OTHERWISE.get(module, module), whole)]
    keys = (layer + name for name in (*names, ollama.TENSORS.get(names[0], names[0])))
    if not (key := next(filter(headers.__contains__, keys), None)):
        return None
    info = headers[key]
    stored, start = info.shape[len(expert) :], 0
    if expert and (not stored or expert[0] >= info.shape[0]):
        return TensorLocation(info, key)
    if key == f"{layer}{whole}{ending}" and whole != module and stored[0] > max(from_end, 1) * shape[0]:
        stored, start = (shape[0], *stored[1:]), from_end and stored[0] - from_end * shape[0]
    if [size for size in stored if size > 1] != [size for size in shape if size > 1]:
        return TensorLocation(info._replace(shape=stored), key)
    if len(stored) < len(shape) and shape[0] == 1:  # the converter drops axes of size 1
        return TensorLocation(info._replace(shape=shape), key, (None,))
    selection = slice(start, start + shape[0]) if rows is None else [start + row for row in rows]
    return TensorLocation(info._replace(shape=shape), key, (*expert, selection))


def _orders(part: Part | None, module: str, pairs: bool) -> tuple[Sequence[int] | None, Sequence[int] | None]:
    """The stored place of each row, and of each column, where the converter has moved them."""
    if isinstance(part, Attention) and pairs and module in ("attn_q", "attn_k"):
        size, count = part.head_size, part.heads if module == "attn_q" else part.kv_heads
        halves = (range(head * size + odd, (head + 1) * size, 2) for head in range(count) for odd in (0, 1))
        return [row for half in halves for row in half], None
    if not isinstance(part, GatedDeltaNet) or part.key_heads == part.value_heads:
        return None, None
    # llama.cpp has the first value head of every key head, then the second of each, and so on.
    heads = [head for key in range(part.key_heads) for head in range(key, part.value_heads, part.key_heads)]
    values, before = channels(heads, part.value_size), 2 * part.key_heads * part.key_size
    if module in ("attn_qkv", "ssm_conv1d"):
        return [*range(before), *(before + channel for channel in values)], None
    by_head = dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"), heads)
    return {"attn_gate": values, **by_head}.get(module), values if module == "ssm_out" else None
