"""A Triton kernel that writes far outside its buffer, for the fault injector."""

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _store(buffer: tl.tensor, offset: tl.tensor) -> None:
    tl.store(buffer + offset + tl.arange(0, 16), 1.0)


def store_out_of_bounds(device: str) -> None:
    buffer = torch.zeros(16, device=device)
    _store[(1,)](buffer, 1 << 46)
    buffer.cpu()
