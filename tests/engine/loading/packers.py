"""Random quantized layers in each format, written from the formats' definitions with no code of nbinfer's.

A packer takes a module's name, outputs and inputs. It gives the float weight that it stands for, and its tensors.
"""

import json
import re
import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import edit_json


def repack(folder, config, packer, modules=r"_proj|\.w\d"):
    """Quantize a saved float model in place. Returns transformers' model with the same weights in float."""
    torch.manual_seed(1)
    plain = load_file(folder / "model.safetensors")
    packed = dict(plain)
    for name in [key.removesuffix(".weight") for key in plain if re.search(rf"({modules})\.weight$", key)]:
        dense, tensors = packer(name, *packed.pop(f"{name}.weight").shape)
        plain[f"{name}.weight"] = dense.contiguous()
        packed |= {f"{name}.{key}": value.contiguous() for key, value in tensors.items()}
    (folder / "float").mkdir()
    shutil.copy(folder / "config.json", folder / "float")
    save_file(plain, folder / "float" / "model.safetensors")
    save_file(packed, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "float").eval()


def pack(fields, bits):
    """The last axis as a stream of bits, in int32 words."""
    stream = (fields.numpy()[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(*fields.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(np.int32))


def integers(outputs, inputs, bits, size, shuffled=False, symmetric=False):
    """The weight, and its codes, zero points, scales (some negative) and groups."""
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // (inputs if size == -1 else size)
    codes, zeros = torch.randint(2**bits, (outputs, inputs)), torch.randint(2**bits, (outputs, int(groups.max()) + 1))
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    scales = (torch.randn(zeros.shape) * 0.24 / 2**bits).half()
    return (codes - zeros[:, groups]) * scales[:, groups].float(), codes, zeros, scales, groups.int()


def gptq(config, shuffled=lambda name: True):
    def packer(name, outputs, inputs):
        changes = (value for key, value in config.get("dynamic", {}).items() if re.match(key[2:], name))
        own = config | next(changes, {})
        bits, mixed = own["bits"], own.get("desc_act") and shuffled(name)
        dense, codes, zeros, scales, groups = integers(outputs, inputs, bits, own["group_size"], mixed)
        stored = pack(zeros.T, bits)
        if "meta" in own:
            stored -= 0x11111111
        elif own.get("checkpoint_format") != "gptq_v2":
            stored = pack((zeros.T - 1) % 2**bits, bits)
        return dense, {"qweight": pack(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": groups}

    return {"quant_method": "gptq", **config}, packer


def awq(group_size):
    def interleaved(fields):
        return pack(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def packer(name, outputs, inputs):
        dense, codes, zeros, scales, _ = integers(outputs, inputs, 4, group_size)
        return dense, {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}

    return {"quant_method": "awq", "bits": 4, "group_size": group_size}, packer


def compressed_config(layout, weights, **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, **more}


def compressed(bits, size, *, symmetric=True, actorder=False, packed=True, packed_zeros=True):
    def packer(name, outputs, inputs):
        dense, codes, zeros, scales, groups = integers(outputs, inputs, bits, size, actorder, symmetric)
        tensors = {"weight_scale": scales} | ({"weight_g_idx": groups} if actorder else {})
        if packed:
            tensors |= {"weight_packed": pack(codes, bits), "weight_shape": torch.tensor([outputs, inputs])}
        else:
            tensors["weight"] = (codes - 2 ** (bits - 1)).char()
        if not symmetric:
            signed = (zeros - 2 ** (bits - 1)).char()
            tensors["weight_zero_point"] = pack(zeros.T, bits).T if packed and packed_zeros else signed
        return dense, tensors

    tiling = {"strategy": "channel"} if size == -1 else {"strategy": "group", "group_size": size}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, **tiling}
    return compressed_config("pack-quantized" if packed else "int-quantized", weights, ignore=["lm_head"]), packer


def fp8(config, height=10**6, width=10**6, scale="weight_scale"):
    def packer(name, outputs, inputs):
        values = (torch.randn(outputs, inputs) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = (torch.rand(-(-outputs // height), -(-inputs // width)) + 0.5) / 640
        dense = values.float() * scales[torch.arange(outputs) // height][:, torch.arange(inputs) // width]
        return dense, {
            "weight": values,
            scale: scales.squeeze() if height > outputs else scales,
            "input_scale": torch.ones(1),
        }

    return config, packer


def compressed_fp8(strategy, *tile, **weights):
    return fp8(
        compressed_config("float-quantized", {"num_bits": 8, "type": "float", "strategy": strategy} | weights), *tile
    )


def vptq(*, length, residuals=-1, groups=1, outliers=0, perm=True, norm=True, packed=True):
    layers = {}

    def vectors(book, codes, outputs):
        return book[codes].float().transpose(1, 2).flatten(0, 1)[:outputs]

    def packer(name, outputs, inputs):
        size, lines = (inputs - outliers) // groups, -(-outputs // length)
        layers[name] = {
            "vector_lens": [4 if outliers else -1, length],
            "num_centroids": [64 if outliers else -1, 512],
            "num_res_centroids": [-1, residuals],
            "group_num": groups,
            "group_size": size,
            "outlier_size": outliers,
            "enable_norm": norm,
            "enable_perm": perm,
            "is_indice_packed": packed,
        }
        books, codes = (torch.randn(groups, 512, length) * 0.08).half(), torch.randint(512, (groups, lines, size))
        dense = torch.cat([vectors(*pair, outputs) for pair in zip(books, codes, strict=True)], dim=1)
        tensors = {"centroids.weight": books.flatten(1), "indices": pack(codes, 9) if packed else codes.short()}
        if residuals > 0:
            books, more = (torch.randn(groups, residuals, length) * 0.04).half(), torch.randint_like(codes, residuals)
            dense += torch.cat([vectors(*pair, outputs) for pair in zip(books, more, strict=True)], dim=1)
            both = {"indices": pack(codes | more << 9, 8 + residuals.bit_length())}
            tensors |= {"res_centroids.weight": books.flatten(1)} | (both if packed else {"res_indices": more.short()})
        if outliers:
            book, codes = (torch.randn(64, 4) * 0.1).half(), torch.randint(64, (-(-outputs // 4), outliers))
            dense = torch.cat([vectors(book, codes, outputs), dense], dim=1)
            as_float = codes[None].short().view(torch.float16)
            tensors |= {"outlier_centroids.weight": book.view(1, -1), "outlier_indices": as_float}
        if perm:
            order = torch.randperm(inputs)
            dense, tensors["perm"] = dense[:, order.argsort()], order.short() if packed else order
        if norm:
            tensors |= {
                "weight_scale": (torch.rand(inputs) + 0.5).half(),
                "weight_bias": (torch.randn(inputs) / 99).half(),
            }
            dense = dense * tensors["weight_scale"] + tensors["weight_bias"]
        return dense, tensors

    return {"quant_method": "vptq", "config_for_layers": layers}, packer


def nf4(size=64):
    """bitsandbytes' layout, with a table of its own."""

    def packer(name, outputs, inputs):
        levels, count = torch.linspace(-1, 1, 16) ** 3, outputs * inputs
        codes, scales = torch.randint(16, (count,)), torch.rand(-(-count // size)) * 0.2 + 0.1
        state = json.dumps({"blocksize": size, "shape": [outputs, inputs]}).encode()
        return (levels[codes] * scales.repeat_interleave(size)[:count]).view(outputs, inputs), {
            "weight": (codes[0::2] << 4 | codes[1::2]).byte()[:, None],
            "weight.absmax": scales,
            "weight.quant_map": levels,
            "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
        }

    return {"quant_method": "bitsandbytes", "load_in_4bit": True}, packer
