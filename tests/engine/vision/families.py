"""A tiny random model of each family. A builder saves it, and returns its reference and that one's processor."""

import json
import re
from copy import deepcopy
from functools import partial

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionConfig, Idefics2VisionTransformer

from tests.vision_models import LANGUAGE, MARKER, PAD, QWEN_TOKENS, VIDEO, randomized, save_random, save_tokenizer

VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = LANGUAGE | {"max_position_embeddings": 1024, "head_dim": 32}
_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# What MiniCPM-V's own processor makes of an image at a scale_resolution of 56: the whole, the grid, and each slice.
_VIEWS = {(60, 170): ((28, 98), (1, 3), (56, 56)), (400, 300): ((70, 42), (3, 3), (56, 42))}
_INTERNVL_NAMES = {
    r"^model\.vision_tower": "vision_model",
    r"^model\.language_model": "language_model.model",
    r"^lm_head": "language_model.lm_head",
    r"model\.multi_modal_projector\.layer_norm": "mlp1.0",
    r"model\.multi_modal_projector\.linear_1": "mlp1.1",
    r"model\.multi_modal_projector\.linear_2": "mlp1.3",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    r"patch_embeddings\.projection": "patch_embedding",
    r"encoder\.layer\.": "encoder.layers.",
    r"\.attention\.": ".attn.",
    "projection_layer": "proj",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
}


def _processor(kind, folder, images, tokens=None, **options):
    """Without its parts for video and audio, which need other packages."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=tokens or {})
    images.save_pretrained(folder)
    parts = {"check_argument_for_proper_class": lambda *arguments: None}
    absent = {name: None for name in kind.get_attributes() if name in ("video_processor", "feature_extractor")}
    processor = type(kind.__name__, (kind,), parts)(image_processor=images, tokenizer=tokenizer, **absent, **options)
    return lambda text, images: dict(processor(text=[text], images=[images], return_tensors="pt"))


def qwen3(model_type, folder):
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 128}
    text = _TEXT | (_EXPERTS if "moe" in model_type else {})
    if "vl" in model_type:
        vision["deepstack_visual_indexes"] = [0, 1]
    else:
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
        text |= {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 64}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    ids = {"vision_start_token_id": 512, "image_token_id": PAD, "vision_end_token_id": 514, "video_token_id": VIDEO}
    parts = {"text_config": text | {"rope_parameters": rope}, "vision_config": vision | {"num_position_embeddings": 25}}
    model = save_random(folder, transformers.AutoConfig.for_model(model_type, **parts, **ids), MARKER, QWEN_TOKENS)
    size, halves = {"shortest_edge": 64 * 64, "longest_edge": 32 * 32 * 48}, [0.5] * 3
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16, image_mean=halves, image_std=halves)
    return model, _processor(transformers.Qwen3VLProcessor, folder, images)


def gemma3(folder):
    tokens = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
    config = transformers.Gemma3Config(
        text_config=_TEXT | _WINDOWS,
        vision_config=VIT | {"image_size": 168, "patch_size": 14},
        mm_tokens_per_image=36,
        boi_token_index=512,
        image_token_index=513,
        eoi_token_index=514,
    )
    model = save_random(folder, config, tokens["boi_token"], tokens.values())
    images = transformers.Gemma3ImageProcessorPil(size={"height": 168, "width": 168})
    return model, _processor(transformers.Gemma3Processor, folder, images, tokens, image_seq_length=36)


def gemma4(folder, is_large=False):
    """The small ones have per-layer embeddings and clipping. In the large ones, an image's tokens see each other."""
    tokens = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}
    text = _TEXT | _WINDOWS | {"global_head_dim": 64, "vocab_size_per_layer_input": 520}
    text |= {"hidden_size_per_layer_input": 0 if is_large else 16}
    text |= {"use_bidirectional_attention": "vision" if is_large else None}
    vision = VIT | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 256}
    vision |= {"standardize": is_large, "use_clipped_linears": not is_large}
    ids = {"boi_token_id": 512, "image_token_id": 513, "eoi_token_id": 514}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, **ids)
    model = save_random(folder, config, tokens["image_token"], tokens.values())
    for name, buffer in model.model.vision_tower.named_buffers():
        if name.endswith(("_min", "_max")):
            buffer.fill_(1 if name.endswith("max") else -1)
        elif name.startswith("std_"):
            buffer.normal_()
    model.save_pretrained(folder)
    images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    return model, _processor(transformers.Gemma4Processor, folder, images, tokens)


def mistral3(folder):
    rope = {"rope_type": "default", "rope_theta": 1e3}
    config = transformers.Mistral3Config(
        text_config=_TEXT | {"model_type": "mistral", "rope_parameters": rope, "sliding_window": None},
        vision_config=VIT | {"model_type": "pixtral", "patch_size": 14, "image_size": 224},
        image_token_index=512,
    )
    model = save_random(folder, config, "[IMG]", ["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 224}, patch_size=14)
    images.save_pretrained(folder)

    def process(text, pictures):  # PixtralProcessor itself needs torchvision
        inputs = images(pictures, patch_size=28, return_tensors="pt")
        first, *others = text.split("[IMG]")
        for (rows, columns), after in zip((inputs["image_sizes"] // 28).tolist(), others, strict=True):
            first += "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]" + after
        return {**transformers.AutoTokenizer.from_pretrained(folder)([first], return_tensors="pt"), **inputs}

    return model, process


def internvl(folder, is_large=False):
    """Saved in the original layout. Its reference is the -hf release, whose template would write the marker."""
    tokens = {"start_image_token": "<img>", "context_image_token": "<IMG_CONTEXT>", "end_image_token": "</img>"}
    tokens["video_token"] = "<video>"
    vision = VIT | {"image_size": 56, "patch_size": 14, "norm_type": "rms_norm" if is_large else "layer_norm"}
    layer, text = -2 if is_large else -1, _TEXT | {"model_type": "qwen2"}
    if is_large:  # a prompt that only its images make longer than this
        text |= {"max_position_embeddings": 128, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    config = transformers.InternVLConfig(
        text_config=deepcopy(text),
        vision_config=vision | {"attention_bias": not is_large, "use_qk_norm": is_large},
        image_token_id=513,
        vision_feature_layer=layer,
        tie_word_embeddings=False,
    )
    model = save_random(folder, config, "", tokens.values())
    colors = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    images = transformers.GotOcr2ImageProcessorPil(size={"height": 56, "width": 56}, **colors)
    process = _processor(transformers.InternVLProcessor, folder, images, tokens, image_seq_length=4)
    save_file(_internvl_tensors(model), folder / "model.safetensors")
    values = {
        "model_type": "internvl_chat",
        "architectures": ["InternVLChatModel"],
        "llm_config": text | {"architectures": ["Qwen2ForCausalLM"]},
        "vision_config": vision | {"qkv_bias": not is_large, "qk_normalization": is_large},
        "select_layer": layer,
        "ps_version": "v2",
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "max_dynamic_patch": 12,
    }
    (folder / "config.json").write_text(json.dumps(values))
    return model, lambda text, images: process(text.replace("<image>", "<IMG_CONTEXT>"), images)


def _internvl_tensors(model):
    tensors = {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in _INTERNVL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    for name in [name for name in tensors if ".attn.q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return tensors


def minicpmv(folder, version=2.6):
    """transformers lacks it, so the reference is put together here, for the sizes in _VIEWS."""
    save_tokenizer(folder, "", ["<image>", "<unk>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>"])
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    kind, text = "llama" if version == 2.5 else "qwen2", _TEXT | {"hidden_size": 256, "tie_word_embeddings": False}
    vision = VIT | {"image_size": 14 * 11, "patch_size": 14}
    model = nn.Module()
    model.llm = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **text))
    model.vpm, model.resampler = Idefics2VisionTransformer(Idefics2VisionConfig(**vision)), _Resampler(32, 256, 4)
    save_file(randomized(model).state_dict(), folder / "model.safetensors")
    values = {"model_type": "minicpmv", "architectures": ["MiniCPMV"], "version": version, "vision_config": vision}
    values |= {"query_num": 4, "drop_vision_last_layer": False, "slice_config": {"scale_resolution": 56}}
    (folder / "config.json").write_text(json.dumps(text | values))

    @torch.no_grad()
    def process(text, pictures):
        features = []
        for place, image in enumerate(pictures):
            marks, views = _minicpmv_views(image, place, version)
            text = text.replace("(<image>./</image>)", marks, 1)
            for view in views:
                pixels = torch.tensor(np.array(view)).permute(2, 0, 1) / 127.5 - 1
                pixels = torch.cat(pixels.split(14, dim=1), dim=2) if version == 2.5 else pixels
                patches = model.vpm(pixels[None]).last_hidden_state[0]
                features.append(model.resampler(patches, view.height // 14, view.width // 14))
        ids = torch.tensor([tokenizer.encode(text).ids])
        embeddings = model.llm.get_input_embeddings()(ids)
        embeddings[ids == 513] = torch.cat(features)
        return {"input_ids": ids, "inputs_embeds": embeddings, "attention_mask": torch.ones_like(ids)}

    return model.llm, process


def _minicpmv_views(image, place, version):
    whole, (columns, rows), (width, height) = _VIEWS[image.size]
    pixels = np.array(image.resize((columns * width, rows * height)))
    slices = [Image.fromarray(part) for row in np.split(pixels, rows) for part in np.split(row, columns, axis=1)]
    view, part = (f"<{name}>{'<unk>' * 4}</{name}>" for name in ("image", "slice"))
    if version == 2.5:
        marks = view + "<slice>" + "\n".join([view * columns] * rows) + "</slice>"
    else:
        marks = f"<image_id>{place}</image_id>" + view + "\n".join([part * columns] * rows)
    return marks, [image.resize(whole), *slices]


class _Resampler(nn.Module):
    def __init__(self, inputs, width, queries):
        super().__init__()
        self.query, self.proj = nn.Parameter(torch.empty(queries, width)), nn.Parameter(torch.empty(width, width))
        self.kv_proj, self.attn = nn.Linear(inputs, width, bias=False), nn.MultiheadAttention(width, width // 128)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))

    def forward(self, patches, rows, columns):
        steps = 1e-4 ** torch.linspace(0, 1, len(self.proj) // 4 + 1)[:-1]
        places = [(column, row) for row in range(rows) for column in range(columns)]
        waves = [torch.cat([wave(at * steps) for at in place for wave in (torch.sin, torch.cos)]) for place in places]
        x = self.ln_kv(self.kv_proj(patches))
        return self.ln_post(self.attn(self.ln_q(self.query), x + torch.stack(waves), x)[0]) @ self.proj


FAMILIES = {
    **{name: partial(qwen3, name) for name in ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")},
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gemma4_large": partial(gemma4, is_large=True),
    "mistral3": mistral3,
    "internvl": internvl,
    "internvl_large": partial(internvl, is_large=True),
    "minicpmv": minicpmv,
    "minicpmv_2_5": partial(minicpmv, version=2.5),
}
