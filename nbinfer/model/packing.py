"""Reading chosen rows and columns of a module's tensors. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from nbinfer.model.source.files import TensorInfo

Selection = Sequence[int] | None  # places along one axis; None for all
_UNPACKED_AT_ONCE = 1 << 20  # fields; bounds the 64-bit temporaries


class Tensors:
    """One module's tensors, by the ends of their names. Only the selected part of a file is touched."""

    def __init__(
        self, infos: Mapping[str, TensorInfo], view: Callable[[str], Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`dtype` is for a weight that must be held in float."""
        self._infos, self._view, self.device, self.dtype = infos, view, device, dtype

    def __contains__(self, name: object) -> bool:
        return name in self._infos

    def __getitem__(self, name: str) -> TensorInfo:
        return self._infos[name]

    def read(self, name: str, *selections: Selection, dtype: torch.dtype | None = None) -> Tensor:
        """A copy on the device, so that rewriting the file cannot crash the engine."""
        import torch

        tensor = self._view(name)
        for axis, selection in enumerate(selections):
            tensor = take(tensor, axis, selection)
        return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def fields(self, name: str, bits: int, axis: int, *selections: Selection) -> Tensor:
        """The fields of words that are packed along `axis`, which becomes the last. Its selection counts fields."""
        wanted = selections[axis]
        assert wanted is not None
        words, within = covering_words(wanted, bits)
        packed = self.read(name, *selections[:axis], words, *selections[axis + 1 :])
        return take(unpack(packed.movedim(axis, -1), bits), -1, within)

    def indexes(self, selection: Sequence[int]) -> Tensor:
        return _indexes(selection, self.device)


def take(tensor: Tensor, axis: int, selection: Selection) -> Tensor:
    if selection is None:
        return tensor
    if isinstance(selection, range):
        return tensor.narrow(axis, selection.start, len(selection))
    return tensor.index_select(axis, _indexes(selection, tensor.device))


def covering_words(fields: Sequence[int], bits: int) -> tuple[range, Sequence[int]]:
    """The 32-bit words that hold `fields`, and the places of those among the fields of these words."""
    low, end = (fields.start, fields.stop) if isinstance(fields, range) else (min(fields), max(fields) + 1)
    first = low // 32 * 32
    within = range(low - first, end - first) if isinstance(fields, range) else [field - first for field in fields]
    return range(first * bits // 32, words_for(end, bits)), within


def words_for(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The last axis is one stream of fields, lowest bits first. They come as uint8, or above 8 bits as int32."""
    import torch

    if bits in (4, 8):
        octets = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
        if bits == 8:
            return octets
        # Spreading each byte over 16 bits interleaves the nibbles several times faster than stacking them.
        pairs = octets.to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    starts = torch.arange(words.shape[-1] * 32 // bits, device=words.device) * bits
    holders, shifts, streams = starts // 32, starts % 32, words.reshape(-1, words.shape[-1])
    fields = words.new_empty(len(streams), len(starts), dtype=torch.uint8 if bits < 8 else torch.int32)
    rows = max(1, _UNPACKED_AT_ONCE // len(starts))
    for source, target in zip(streams.split(rows), fields.split(rows), strict=True):
        pairs = source.long() & 0xFFFFFFFF
        pairs[:, :-1] |= pairs[:, 1:] << 32  # a field may run on into the next word
        target.copy_(pairs[:, holders].bitwise_right_shift_(shifts).bitwise_and_(2**bits - 1))
    return fields.view(*words.shape[:-1], -1)


def _indexes(selection: Sequence[int], device: torch.device) -> Tensor:
    import torch

    if isinstance(selection, range):
        return torch.arange(selection.start, selection.stop, device=device)
    return torch.tensor(selection, device=device)
