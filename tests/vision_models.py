"""Tiny random image-text models made by transformers, and pictures for them."""

import io
import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tests.support import GPTQ

START, PAD, END, VIDEO = range(512, 516)
QWEN_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LANGUAGE = {
    "vocab_size": 520,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 509,
    "eos_token_id": 511,
}
TOWERS = {
    "qwen2_vl": {"depth": 2, "embed_dim": 32, "hidden_size": 128, "num_heads": 2},
    "qwen2_5_vl": {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "out_hidden_size": 128,
        "num_heads": 2,
        "window_size": 56,
        "fullatt_block_indexes": [1],
    },
}


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def randomized(model):
    """Every weight is far from its usual start, so that losing one shows."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data = (torch.randn_like(parameter) * 0.1 + ("norm" in name or "ln_" in name)).half().float()
    return model.eval()


def save_random(folder, config, marker, special=QWEN_TOKENS):
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    save_tokenizer(folder, marker, special)
    return model


def save_tokenizer(folder, marker, special):
    """The `special` tokens are numbered from 512 on. Without a `marker`, the template takes only strings."""
    tokenizer = tokenizers.Tokenizer.from_file(str(GPTQ / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((GPTQ / "tokenizer_config.json").read_text())
    del settings["added_tokens_decoder"]  # transformers would take it for all
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    template = TEMPLATE.replace("MARKER", marker) if marker else TEMPLATE.replace("m.content is string", "true")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))


def tiny_qwen(folder, model_type="qwen2_vl"):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 6, 6]}}
    ids = {"vision_start_token_id": START, "image_token_id": PAD, "vision_end_token_id": END, "video_token_id": VIDEO}
    parts = {"text_config": LANGUAGE | rope, "vision_config": dict(TOWERS[model_type])}
    model = save_random(folder, transformers.AutoConfig.for_model(model_type, **parts, **ids), MARKER)
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 56 * 56, "max_pixels": 28 * 28 * 64}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def qwen_inputs(folder, prompt, images, **options):
    """What transformers' processor makes of a prompt with one PAD for each image."""
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    inputs = dict(processor(images=images, return_tensors="pt", **options))
    sizes = iter((inputs["image_grid_thw"].prod(dim=1) // 4).tolist())
    ids = torch.tensor([[token for token in prompt for _ in range(next(sizes) if token == PAD else 1)]])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == PAD).int(), "attention_mask": torch.ones_like(ids)}


@torch.no_grad()
def greedy(model, inputs, tokens):
    """The tokens, and their log-probabilities."""
    options = {"do_sample": False, "eos_token_id": 10_000, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**inputs, max_new_tokens=tokens, **options)
    return result.sequences[0, -tokens:].tolist(), [float(row.log_softmax(-1).max()) for row in result.logits]
