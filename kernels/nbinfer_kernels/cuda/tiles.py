"""The shipped configurations of the matmul kernel. `python -m benchmarks.gpu --sweep` looks for better ones."""

from __future__ import annotations

from dataclasses import dataclass, replace

MOST_FILL = 8
MOST_SEGMENTS = 8


@dataclass(frozen=True)
class Tile:
    """One program's share of the result, and how it is compiled."""

    rows: int
    lanes: int
    warps: int
    stages: int
    splits: int = 1  # the inputs are cut into at most so many parts,
    fill: int = 4  # and at most so many programs for each multiprocessor


TileTable = dict[int, Tile]
"""Each tile, by the most rows that it is used for."""

# `fill` is about what fits at once, since a few programs more would run on alone.
# Two warps share the loop's overhead among twice the weights.
TENSOR_CORES: TileTable = {
    8: Tile(8, 64, warps=2, stages=4, splits=8, fill=8),
    16: Tile(16, 64, warps=2, stages=3, splits=8, fill=7),
    32: Tile(32, 64, warps=2, stages=3, splits=8, fill=5),
    256: Tile(64, 64, warps=4, stages=3, splits=4, fill=3),
}
# A look-up waits for two loads in a row, so it takes more warps to keep the GPU busy.
LOOK_UPS: TileTable = {
    1: Tile(1, 64, warps=4, stages=1, splits=16, fill=8),
    32: Tile(32, 64, warps=4, stages=2, splits=8, fill=8),
    128: Tile(64, 64, warps=4, stages=2, splits=4),
}
PLAIN_CORES: TileTable = {
    3: Tile(1, 64, warps=4, stages=1, splits=8, fill=6),
    8: Tile(8, 64, warps=4, stages=1, splits=8, fill=8),
    32: Tile(16, 64, warps=4, stages=1, splits=8, fill=8),
}
# For large batches that cannot go to cuBLAS: those of experts, whose sizes only the GPU knows, and deterministic ones.
LARGE_TENSOR_CORES = Tile(128, 128, warps=8, stages=3)
LARGE_PLAIN_CORES = Tile(64, 64, warps=8, stages=1)
# The first fallback neither splits the inputs nor loads ahead.
SPARE_TENSOR_CORES = Tile(16, 64, warps=2, stages=1)
SPARE_PLAIN_CORES = Tile(16, 64, warps=4, stages=1)
_ANY_ROWS = 2**31


def tile_table(tensor_cores: bool, deterministic: bool, look_ups: bool = False) -> TileTable:
    """Rows beyond its end go to cuBLAS.

    A product by `tl.dot` adds its terms in one order whatever the tile, so a deterministic table may have several.
    A tile of one row adds otherwise.
    """
    tiles = PLAIN_CORES if not tensor_cores else LOOK_UPS if look_ups else TENSOR_CORES
    if not deterministic:
        return tiles
    kept = {most: replace(tile, splits=MOST_SEGMENTS) for most, tile in tiles.items() if tile.rows > 1}
    return kept | {_ANY_ROWS: kept[max(kept)]} if look_ups else for_any_rows(kept, tensor_cores)


def for_any_rows(tiles: TileTable, tensor_cores: bool) -> TileTable:
    return {_ANY_ROWS: LARGE_TENSOR_CORES if tensor_cores else LARGE_PLAIN_CORES} | tiles


def for_blocks(tiles: TileTable) -> TileTable:
    """Block weights take more registers to unpack, so their large tiles are spread over more threads."""
    return tiles | {most: replace(tile, rows=64, lanes=64, warps=8) for most, tile in tiles.items() if tile.rows >= 64}


def spare(tensor_cores: bool) -> TileTable:
    return {_ANY_ROWS: SPARE_TENSOR_CORES if tensor_cores else SPARE_PLAIN_CORES}


def choose(tiles: TileTable, rows: int) -> Tile | None:
    return next((tile for most, tile in sorted(tiles.items()) if rows <= most), None)
