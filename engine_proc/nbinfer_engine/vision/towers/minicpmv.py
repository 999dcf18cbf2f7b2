"""MiniCPM-V shows an image whole and then in slices, and resamples each view to a fixed number of tokens."""

from __future__ import annotations

import math
from typing import Any

import torch
from PIL.Image import Image, Resampling
from torch import Tensor, nn
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionConfig, Idefics2VisionTransformer

from nbinfer.model.vision_tower.minicpmv import MARKER, encoder_config
from nbinfer.vl.sizes import Size
from nbinfer_engine.vision.scaling import scaled, scaled_size, tiles
from nbinfer_engine.vision.tower import Layout, TowerSource, VisionTower

_HEAD_SIZE = 128
_DEFAULTS: dict[str, Any] = {
    "max_slice_nums": 9,
    "scale_resolution": 448,
    "slice_mode": True,
    "use_image_id": True,
    "norm_mean": (0.5, 0.5, 0.5),
    "norm_std": (0.5, 0.5, 0.5),
    "im_start": "<image>",
    "im_end": "</image>",
    "slice_start": "<slice>",
    "slice_end": "</slice>",
    "im_id_start": "<image_id>",
    "im_id_end": "</image_id>",
    "unk": "<unk>",
}


class Tower(VisionTower):
    marker = MARKER

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source)
        config, vision = source.config, encoder_config(source.config)
        self._settings = _DEFAULTS | config | (config.get("slice_config") or {}) | source.processor_settings()
        self._is_2_5 = float(config.get("version") or 2.5) < 2.6  # its first release states no version
        self._patch = vision["patch_size"]
        self.image_token = source.token_id(self._settings["unk"])
        self._model = source.load(Idefics2VisionTransformer, Idefics2VisionConfig(**vision), source.weights("vpm."))
        self._resampler = Resampler(source.weights("resampler."))

    def layout(self, image: Image, size: Size, place: int) -> Layout:
        width, height = scaled_size(image, size, None)
        if min(width, height) < self._patch and not self._settings["slice_mode"]:
            raise ValueError(f"each side must have at least {self._patch} pixels")
        columns, rows = self._grid(width, height)
        text = view = self._enclosed("im", self._settings["unk"])
        if self._is_2_5:
            text += self._enclosed("slice", "\n".join([view * columns] * rows)) if rows else ""
        else:
            number = self._enclosed("im_id", str(place)) if self._settings["use_image_id"] else ""
            text = number + view + "\n".join([self._enclosed("slice", self._settings["unk"]) * columns] * rows)
        return Layout(1, len(self._resampler.query), text, runs=1 + columns * rows)

    def encode(self, image: Image, size: Size) -> Tensor:
        image = scaled(image, size, None)
        views = [image.resize(self._fitted(*image.size), Resampling.BICUBIC) if self._settings["slice_mode"] else image]
        columns, rows = self._grid(*image.size)
        if rows:
            part = self._fitted(max(round(image.width / columns), 1), max(round(image.height / rows), 1))
            views += tiles(image, columns, rows, part)
        return torch.cat([self._encode_view(view) for view in views])

    def _enclosed(self, kind: str, text: str) -> str:
        return f"{self._settings[f'{kind}_start']}{text}{self._settings[f'{kind}_end']}"

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows of slices: about as many as the area asks for, in the image's proportions. Or none."""
        most = self._settings["max_slice_nums"] if self._settings["slice_mode"] else 1
        wanted = min(math.ceil(width * height / self._settings["scale_resolution"] ** 2), most)
        if wanted <= 1:
            return 0, 0
        counts = range(max(wanted - 1, 2), min(wanted + 1, most) + 1)
        grids = [(across, count // across) for count in counts for across in range(1, count + 1) if count % across == 0]
        return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        """The size in whole patches that has these proportions, and the area that the tower was trained on."""
        ratio = width / height
        height = int(self._settings["scale_resolution"] / math.sqrt(ratio))
        width, height = (max(round(side / self._patch), 1) * self._patch for side in (int(height * ratio), height))
        return width, height

    def _encode_view(self, view: Image) -> Tensor:
        pixels = self.source.normalized(view, self._settings["norm_mean"], self._settings["norm_std"])
        embeddings = self._model.embeddings
        patches = embeddings.patch_embedding(pixels)
        rows, columns = patches.shape[2:]
        side = math.isqrt(embeddings.position_embedding.num_embeddings)
        # Version 2.5 gives SigLIP its patches as one long row.
        down, across = (_buckets(count, side) for count in ((1, rows * columns) if self._is_2_5 else (rows, columns)))
        positions = embeddings.position_embedding((down[:, None] * side + across).flatten().to(pixels.device))
        x = self._model.encoder(inputs_embeds=patches.flatten(2).mT + positions).last_hidden_state[0]
        return self._resampler(self._model.post_layernorm(x), rows, columns)


class Resampler(nn.Module):
    """Learned queries attend to a view's patches."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        width, inputs = len(weights["proj"]), weights.get("kv_proj.weight")
        with torch.device("meta"):
            self.query, self.proj = nn.Parameter(weights["query"]), nn.Parameter(weights["proj"])
            self.kv_proj = nn.Identity() if inputs is None else nn.Linear(inputs.shape[1], width, bias=False)
            self.attn = nn.MultiheadAttention(width, max(1, width // _HEAD_SIZE))
            self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))
        self.load_state_dict(weights, assign=True)

    def forward(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        values = self.ln_kv(self.kv_proj(patches))
        keys = values + _sinusoids(rows, columns, values.shape[1]).to(values)
        return self.ln_post(self.attn(self.ln_q(self.query), keys, values, need_weights=False)[0]) @ self.proj


def _buckets(patches: int, side: int) -> Tensor:
    """The learned position of each patch. Many lie on a border between two, so this rounds as training did."""
    fractions = torch.arange(0, 1 - 1e-6, float(1 / torch.tensor(patches)))
    return torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)


def _sinusoids(rows: int, columns: int, width: int) -> Tensor:
    """`[rows * columns, width]`: half for a patch's column, and then half for its row."""
    frequencies = 10000 ** -(torch.arange(width // 4) / (width // 4))
    row, column = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).T[:, :, None] * frequencies
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1)
