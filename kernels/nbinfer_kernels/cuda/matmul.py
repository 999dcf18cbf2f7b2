"""One matmul kernel for every format of weights, for plain layers and for experts. It dequantizes in registers.

A few rows make too few tiles to fill a GPU, so the inputs are split among programs. The last of them to finish adds
their float32 sums, in order: atomic additions would change the result from run to run, and a second kernel would take
nearly as long as a small layer. No program waits for another.

A deterministic product cuts the inputs into *segments* at places that depend only on the weight. A large batch needs no
splits, so there one program sums each segment apart and adds them in the same order, which gives the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.device import DeviceProperties
from nbinfer_kernels.cuda.formats import codebooks, floats, planes, words
from nbinfer_kernels.cuda.formats.packed import Packed, concatenate
from nbinfer_kernels.cuda.tiles import MOST_FILL, Tile, TileTable
from nbinfer_kernels.weights import BlockWeight, CodebookWeight, FloatWeight, Fp8Weight, Weight

BAND = 8  # row tiles that go through the weights together, so that their rows stay in the L2 cache
_FEWEST_STEPS = 2  # in a split
_DEQUANT_LANES = 64


class Routes(NamedTuple):
    """The results of a grouped matmul, sorted into tiles that each have one expert."""

    tiles: Tensor  # [tiles, 3] int32: the expert, a start in `order`, and how many results follow (0 or less: unused)
    order: Tensor  # [results] int32


class Matmul:
    """One weight, or several experts, packed for the GPU. Calls must not overlap, as they would on two streams."""

    def __init__(self, weights: Sequence[Weight], gpu: DeviceProperties, dtype: torch.dtype) -> None:
        self.tensor_cores = gpu.has_tensor_cores_for(dtype)
        experts, biases = [], []
        for weight in weights:
            experts.append(_pack(weight, dtype, self.tensor_cores))
            device, outputs = experts[-1].tensors[0].device, experts[-1].outputs
            biases.append(torch.zeros(outputs, device=device) if weight.bias is None else weight.bias)
            require("bias", biases[-1], (outputs,), torch.float32)
        self.weight = concatenate(experts) if len(experts) > 1 else experts[0]
        self._gpu, self._dtype, self._bias = gpu, dtype, torch.cat(biases)
        # For each tile, how many of its splits have finished. Every launch leaves them at zero.
        self._arrivals = torch.zeros(BAND * MOST_FILL * gpu.multiprocessors, dtype=torch.int32, device=device)
        self._segments = 0

    def fix_segments(self, tiles: TileTable) -> None:
        """From now on, cut the inputs where one row on the smallest tile would."""
        self._segments = self.splits(tiles[min(tiles)], 1)

    def splits(self, tile: Tile, row_tiles: int) -> int:
        """Among how many programs to share the inputs."""
        programs, steps = row_tiles * triton.cdiv(self.weight.lanes, tile.lanes), self.weight.steps
        wanted = min(min(tile.fill, MOST_FILL) * self._gpu.multiprocessors // programs or 1, tile.splits)
        if self._segments:
            return self._segments if wanted > 1 else 1
        return triton.cdiv(steps, max(triton.cdiv(steps, wanted), _FEWEST_STEPS))

    def multiply(self, x: Tensor, out: Tensor, tile: Tile, splits: int, routes: Routes | None = None) -> None:
        weight = self.weight
        row_tiles = triton.cdiv(len(out), tile.rows) if routes is None else len(routes.tiles)
        band = min(row_tiles, BAND)
        grid = (band * triton.cdiv(weight.lanes, tile.lanes), triton.cdiv(row_tiles, band), splits)
        if splits > tile.splits or (splits > 1 and grid[0] * grid[1] > len(self._arrivals)):
            raise ValueError(f"a grid of {grid} has too many splits for {tile}")
        _matmul_kernel[grid](
            x,
            weight.tensors,
            self._bias,
            out,
            out.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else self._bias,
            self._arrivals,
            *(routes or (None, None)),
            len(out),
            len(out) // len(x),
            row_tiles,
            band,
            triton.cdiv(weight.steps, self._segments or splits),
            weight.inputs,
            weight.outputs,
            weight.lanes,
            **self._constants(tile.lanes),
            TILE_ROWS=tile.rows,
            MOST_SPLITS=tile.splits,
            SEGMENTED=self._segments > 1,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=True,
        )

    def dequantized_together(self, most_weights: int) -> int:
        """The number of outputs that `dequantize` should be given at a time."""
        unit = _DEQUANT_LANES * self.weight.vector
        return min(max(most_weights // self.weight.inputs // unit, 1) * unit, self.weight.outputs)

    def dequantize(self, first: int, out: Tensor) -> None:
        """Fill `out`, `[outputs, inputs]`, with the weights from output `first` on."""
        weight = self.weight
        lanes = triton.cdiv(len(out), weight.vector) * weight.vector_lanes
        _dequantize_kernel[weight.steps, triton.cdiv(lanes, _DEQUANT_LANES)](
            weight.tensors,
            out,
            first // weight.vector * weight.vector_lanes // _DEQUANT_LANES,
            weight.inputs,
            len(out),
            weight.lanes,
            **self._constants(_DEQUANT_LANES),
            enable_fp_fusion=True,
        )

    def _constants(self, lanes: int) -> dict[str, object]:
        weight = self.weight
        return {
            "READ": weight.read,
            "FORM": weight.form,
            "STEP": weight.step,
            "SLAB": weight.slab,
            "VECTOR": weight.vector,
            "VECTOR_LANES": weight.vector_lanes,
            "LANES": lanes,
        }


def _pack(weight: Weight, dtype: torch.dtype, tensor_cores: bool) -> Packed:
    if isinstance(weight, FloatWeight):
        return floats.pack(weight, dtype, tensor_cores)
    if isinstance(weight, BlockWeight):
        return planes.pack(weight, tensor_cores)
    if isinstance(weight, CodebookWeight):
        return codebooks.pack(weight, dtype)
    return words.pack_fp8(weight) if isinstance(weight, Fp8Weight) else words.pack_integers(weight, dtype)


@triton.jit
def _outputs_of(lane, outputs, VECTOR: tl.constexpr, VECTOR_LANES: tl.constexpr):
    """Each lane's output, and whether it has one."""
    if VECTOR == VECTOR_LANES:
        return lane, lane < outputs
    else:
        output = lane // VECTOR_LANES * VECTOR + lane % VECTOR_LANES
        return output, (lane % VECTOR_LANES < VECTOR) & (output < outputs)


@triton.jit(do_not_specialize=["results", "repeats", "row_tiles", "band", "split_steps"])
def _matmul_kernel(
    x,
    tensors,
    bias,
    out,
    partial,
    arrivals,
    tiles,
    order,
    results,
    repeats,  # results for each row of x
    row_tiles,
    band,
    split_steps,
    inputs,
    outputs,
    lanes,
    READ: tl.constexpr,
    FORM: tl.constexpr,
    STEP: tl.constexpr,
    SLAB: tl.constexpr,
    VECTOR: tl.constexpr,
    VECTOR_LANES: tl.constexpr,
    LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    SEGMENTED: tl.constexpr,
):
    """Computes the transposed result: as the left operand, a weight is dequantized by one warp, in registers."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    row_tile = tl.program_id(1) * band + tl.program_id(0) % band
    if tiles is None:
        expert, start = 0, row_tile * TILE_ROWS
        count = results - start
    else:
        entry, listed = tiles + 3 * row_tile, row_tile < row_tiles
        expert, start, count = tl.load(entry, listed, 0), tl.load(entry + 1, listed, 0), tl.load(entry + 2, listed, 0)
    if count <= 0:
        return
    real = tl.arange(0, TILE_ROWS) < count
    result = start + tl.arange(0, TILE_ROWS)
    row = result
    if tiles is not None:
        result = tl.load(order + result, real, 0)
        row = result // repeats
    x_rows = x + row.to(tl.int64) * inputs
    first_lane = tl.program_id(0) // band * LANES

    split, splits = tl.program_id(2), tl.num_programs(2)
    output, exists = _outputs_of(first_lane + tl.arange(0, LANES), outputs, VECTOR, VECTOR_LANES)
    earlier = tl.where(split == 0, tl.load(bias + expert * outputs + output, exists, 0.0), 0.0)[:, None]
    if SEGMENTED:
        earlier = tl.broadcast_to(earlier, (LANES, TILE_ROWS))
    steps, steps_left = (inputs + STEP - 1) // STEP, split_steps
    # A lone row skips tl.dot: each input of a slab keeps its own sum until the end.
    total = tl.full((LANES, SLAB if TILE_ROWS == 1 else TILE_ROWS), 0.0, tl.float32)
    for step in range(split * split_steps, tl.where(split == splits - 1, steps, (split + 1) * split_steps)):
        slabs = READ(step, expert * lanes + first_lane, (expert + 1) * lanes, inputs, LANES, DTYPE, FORM, *tensors)
        for index in tl.static_range(STEP // SLAB):
            column = step * STEP + index * SLAB + tl.arange(0, SLAB)
            if TILE_ROWS == 1:
                values = tl.load(x_rows[:, None] + column[None, :], (column < inputs)[None, :], 0.0)
                total += slabs[index].to(tl.float32) * values.to(tl.float32)
            else:
                values = tl.load(x_rows[None, :] + column[:, None], (column < inputs)[:, None] & real[None, :], 0.0)
                total = tl.dot(slabs[index].to(DTYPE), values, total, input_precision="ieee")
        if SEGMENTED:
            steps_left -= 1
            if steps_left == 0:
                earlier, total, steps_left = earlier + total, tl.zeros_like(total), split_steps
    if TILE_ROWS == 1:
        total = tl.sum(total, 1)[:, None]

    total += earlier
    at = result.to(tl.int64)[None, :] * outputs + output[:, None]
    inside = real[None, :] & exists[:, None]
    if MOST_SPLITS == 1 or splits == 1:
        tl.store(out + at, total, inside)
    else:
        tl.store(partial + split * results * outputs + at, total, inside)
        tl.debug_barrier()  # one thread then releases the stores of all
        arrived = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(arrived, 1, sem="acq_rel") == splits - 1:
            tl.store(arrived, 0)
            whole = tl.load(partial + at, inside, 0.0, cache_modifier=".cg")
            for other in tl.static_range(1, MOST_SPLITS):
                part = partial + other * results * outputs
                whole += tl.load(part + at, tl.where(other < splits, inside, False), 0.0, cache_modifier=".cg")
            tl.store(out + at, whole, inside)


@triton.jit(do_not_specialize=["first_tile", "outputs", "lanes"])
def _dequantize_kernel(
    tensors,
    out,
    first_tile,
    inputs,
    outputs,
    lanes,
    READ: tl.constexpr,
    FORM: tl.constexpr,
    STEP: tl.constexpr,
    SLAB: tl.constexpr,
    VECTOR: tl.constexpr,
    VECTOR_LANES: tl.constexpr,
    LANES: tl.constexpr,
):
    step, tile = tl.program_id(0), tl.program_id(1)
    slabs = READ(step, (first_tile + tile) * LANES, lanes, inputs, LANES, out.dtype.element_ty, FORM, *tensors)
    output, exists = _outputs_of(tile * LANES + tl.arange(0, LANES)[:, None], outputs, VECTOR, VECTOR_LANES)
    for index in tl.static_range(STEP // SLAB):
        column = step * STEP + index * SLAB + tl.arange(0, SLAB)[None, :]
        tl.store(out + output.to(tl.int64) * inputs + column, slabs[index], exists & (column < inputs))
