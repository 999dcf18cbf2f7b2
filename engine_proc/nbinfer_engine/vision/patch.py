"""What a prompt's images change in the rows that enter the decoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nbinfer.vl.sizes import Size
from nbinfer_engine.models.interface import Embedded
from nbinfer_engine.models.layers.rope import RotaryEmbedding


class PromptImage(NamedTuple):
    content: bytes
    size: Size
    digest: bytes


class ImageRun(NamedTuple):
    """Consecutive rows of a prompt that hold a grid of an image's embeddings."""

    image: PromptImage
    offset: int  # the first of those embeddings
    rows: range
    columns: int


class ImagePatch:
    def __init__(
        self,
        runs: list[ImageRun],
        length: int,
        ropes: Sequence[RotaryEmbedding],
        embed: Callable[[PromptImage], Tensor],
        bidirectional: bool,
    ) -> None:
        self._runs, self._length, self._embed = runs, length, embed
        self.bidirectional = [run.rows for run in runs if bidirectional]
        self._ropes = {place: rope for place, rope in enumerate(ropes) if rope.axes.any() or rope.stretches(length)}
        has_axes = any(rope.axes.any() for rope in ropes)
        self._positions, self.shift = _positions(runs if has_axes else [], length)
        self.key = b"".join(run.image.digest for run in runs)
        if any(rope.stretches(length) for rope in ropes):
            self.key += str(length).encode()

    def apply(self, start: int, embedded: Embedded, rows: slice) -> None:
        x = embedded.x[rows]
        end = start + len(x)
        for place, rope in self._ropes.items():
            table = rope.for_prompt(self._length + self.shift)
            embedded.rotations[place][rows] = table.gather(0, self._positions[start:end, rope.axes].to(table.device))
        for image, offset, run, _ in self._runs:
            first, last = max(start, run.start), min(end, run.stop)
            if first >= last:
                continue
            levels = self._embed(image)[offset:][first - run.start : last - run.start].unflatten(1, (-1, x.shape[1]))
            x[first - start : last - start] = levels[:, 0]
            if levels.shape[1] > 1:
                if "deepstack" not in embedded.extras:
                    embedded.extras["deepstack"] = x.new_zeros(len(embedded.x), *levels[:, 1:].shape[1:])
                embedded.extras["deepstack"][rows][first - start : last - start] = levels[:, 1:]


def _positions(runs: list[ImageRun], length: int) -> tuple[Tensor, int]:
    """Each row's time, height and width (M-RoPE), and how far the positions after the last image lag their rows."""
    positions, shift = torch.arange(length)[:, None].repeat(1, 3), 0
    for _, _, run, columns in runs:
        within = torch.arange(len(run))
        grid = torch.stack([0 * within, within // columns, within % columns], dim=1)
        positions[run.start : run.stop] = run.start + shift + grid
        saved = len(run) - max(len(run) // columns, columns)
        positions[run.stop :] -= saved
        shift -= saved
    return positions, shift
