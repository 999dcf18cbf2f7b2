"""Prompts with images for Qwen2-VL and Qwen2.5-VL: their tokens, embeddings and three-axis positions (M-RoPE)."""

from __future__ import annotations

import hashlib
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nbinfer.config.engine import EngineConfig
from nbinfer.model.source.config import read_config
from nbinfer.model.source.files import tensor_headers
from nbinfer.model.spec import ModelSpec
from nbinfer.model.vision_tower import tower_tensors
from nbinfer.protocol.messages import Task
from nbinfer.vl.pixels import decode
from nbinfer.vl.sizes import Size
from nbinfer_engine.diagnostics.failures import RowFailed
from nbinfer_engine.loading.files import TensorFiles
from nbinfer_engine.models.interface import Embedded
from nbinfer_engine.scheduling.sequence import Sequence
from nbinfer_engine.vision.admission import (
    asked_size,
    lengthened,
    loading_for_images,
    misshapen,
    read_pixels,
    require_places,
)

if TYPE_CHECKING:
    from nbinfer_engine.vision.tower import VisionTower

_USUAL_IMAGE_TOKEN = 151655
_KEPT_BYTES = 256 << 20  # of recent images' embeddings, in main memory
_PLANNED_TOKENS = 4096  # of one image; after a larger one runs out of memory, the next engine has a smaller cache
_WORK_PER_TOKEN = 80  # values, in widths of the tower: four patches, each with its attention and MLP


class ImageSpan(NamedTuple):
    content: bytes
    size: Size
    digest: bytes
    start: int  # its first row in the prompt
    tokens: int


@dataclass(frozen=True)
class ImagePatch:
    images: list[ImageSpan]
    positions: Tensor  # [rows, 3]: time, height and width, which are equal for text
    shift: int
    table: Tensor  # the decoder's rotations
    axes: Tensor  # which of the three turns each of the table's columns
    embed: Callable[[ImageSpan], Tensor]

    @property
    def key(self) -> bytes:
        return b"".join(image.digest for image in self.images)

    @property
    def bidirectional(self) -> list[range]:
        return []

    def apply(self, start: int, embedded: Embedded, rows: slice) -> None:
        x = embedded.x[rows]
        end = start + len(x)
        embedded.rotations[0][rows].copy_(
            self.table.gather(0, self.positions[start:end, self.axes].to(self.table.device))
        )
        for image in self.images:
            first, last = max(start, image.start), min(end, image.start + image.tokens)
            if first < last:
                x[first - start : last - start] = self.embed(image)[first - image.start : last - image.start]


class ImagePrompts:
    """The tower is checked at once, but loaded at the first image, and runs only for rows that are not cached."""

    def __init__(
        self,
        folder: Path,
        spec: ModelSpec,
        config: EngineConfig,
        device: torch.device,
        dtype: torch.dtype,
        mark: Callable[[], None],
        notify: Callable[[str], None],
    ) -> None:
        self._folder, self._device, self._dtype, self._mark = folder, device, dtype, mark
        self._config, self._headers = read_config(folder, config.hf_overrides), tensor_headers(folder)
        self._stored, unused = tower_tensors(folder, self._config, self._headers, spec.hidden_size)
        if unused:
            notify(f"The vision tower has no use for {len(unused)} of its tensors, such as {unused[0]}.")
        self._image_token = self._config.get("image_token_id", _USUAL_IMAGE_TOKEN)
        sections = spec.ropes[0].parameters["mrope_section"]
        self._axes = torch.tensor([place % 3 for place, size in enumerate(sections) for _ in range(size)] * 2)
        self._recent: OrderedDict[bytes, Tensor] = OrderedDict()
        shapes = {name: self._headers[stored].shape for name, stored in self._stored.items()}
        tokens = min(config.session_len or spec.trained_length, _PLANNED_TOKENS)
        work = tokens * _WORK_PER_TOKEN * shapes["merger.ln_q.weight"][0]
        self.reserved_bytes = (sum(map(math.prod, shapes.values())) + work) * dtype.itemsize

    def admit(self, rotations: Tensor, session_len: int, task: Task) -> Sequence:
        require_places(task, task.prompt.count(self._image_token))
        prompt: list[int] = []
        positions: list[tuple[int, int, int]] = []
        images: list[ImageSpan] = []
        at = 0
        for token in task.prompt:
            rows = columns = 1
            if token == self._image_token:
                if images and len(prompt) > session_len:  # before more images are decoded for nothing
                    raise RowFailed(
                        "context_length_exceeded",
                        f"The prompt is too long: it has {len(prompt)} tokens before image {len(images) + 1} of "
                        f"{len(task.images)}, but session_len allows {session_len}. Give fewer or smaller images, or "
                        "raise session_len.",
                        len(task.prompt) + sum(image.tokens - 1 for image in images),
                    )
                content, size = task.images[len(images)], asked_size(task, len(images))
                rows, columns = self._grid(task, len(images))
                digest = hashlib.sha256(f"{rows} x {columns} ".encode() + content).digest()
                images.append(ImageSpan(content, size, digest, len(prompt), rows * columns))
            prompt += [token] * (rows * columns)
            positions += [(at, at + row, at + column) for row in range(rows) for column in range(columns)]
            at += max(rows, columns)
        patch = ImagePatch(images, torch.tensor(positions), at - len(prompt), rotations, self._axes, self._embed)
        return Sequence(lengthened(task, prompt, session_len), patch)

    def _grid(self, task: Task, place: int) -> tuple[int, int]:
        image = read_pixels(task, place)
        self._mark()
        try:
            return self._tower.grid(image, asked_size(task, place))
        except ValueError as error:
            raise misshapen(image, error) from None

    def _embed(self, image: ImageSpan) -> Tensor:
        if image.digest not in self._recent:
            while sum(each.nbytes for each in self._recent.values()) > _KEPT_BYTES:
                self._recent.popitem(last=False)
            self._recent[image.digest] = self._tower.embed(decode(image.content), image.size).cpu()
        self._recent.move_to_end(image.digest)
        return self._recent[image.digest]

    @cached_property
    def _tower(self) -> VisionTower:
        with loading_for_images(self._mark):
            from nbinfer_engine.vision.tower import VisionTower

            return VisionTower(self._folder, self._config, self._read_weights, self._mark)

    def _read_weights(self) -> dict[str, Tensor]:
        files, weights = TensorFiles(), {}
        for name, stored in self._stored.items():
            weights[name] = files.read(self._headers[stored].file, stored).to(self._device, self._dtype, copy=True)
            self._mark()
        return weights
