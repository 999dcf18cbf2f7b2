"""The ranks that share one model. Rank 0 leads: it alone schedules and samples, and the others follow its steps."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
import zmq
from torch import Tensor

from nbinfer.config.engine import EngineConfig
from nbinfer.crash.flight_recorder import EngineActivity
from nbinfer.errors import ConfigError
from nbinfer.protocol.messages import Load, Message
from nbinfer.protocol.transport import Channel
from nbinfer_engine.diagnostics.kernel_monitor import KernelMonitor
from nbinfer_engine.distributed.collectives import Collectives
from nbinfer_engine.models.adapters import AdaptedRows
from nbinfer_engine.models.builder import AllReduce
from nbinfer_engine.models.interface import Embedded


class LayerInputs(NamedTuple):
    embedded: Embedded
    packed: Tensor  # on the host: where the rows are in the cache
    shape: tuple[int, ...]  # of `packed`'s parts
    adapted: AdaptedRows


class StepMessage(Message):
    """A step. It comes by a socket, on which an idle rank can wait at no cost; its tensors follow as broadcasts."""

    activity: EngineActivity
    tensors: list[tuple[list[int], str]]  # the shapes and dtypes of x, the rotations and the extras
    extras: list[str]
    packed: list[int]
    shape: tuple[int, ...]
    adapted: AdaptedRows


class TensorParallelGroup:
    """Returns when all have come. A lone rank waits for nothing, and opens nothing."""

    def __init__(self, load: Load, config: EngineConfig, monitor: KernelMonitor) -> None:
        self.rank, self.count = load.rank, config.tp
        self.all_reduce: AllReduce = lambda x: x
        self.from_leader: Channel | None = None
        self._device, self._flight_recorder = monitor.device, monitor.flight_recorder
        self._followers: list[Channel] = []
        if config.tp == 1:
            return
        context, paths = zmq.Context[zmq.Socket[bytes]](), [Path(f"{load.rendezvous}-{n}") for n in range(config.tp)]
        if load.rank:
            self.from_leader = Channel(context, paths[load.rank], StepMessage, bind=True)
        else:
            self._followers = [Channel(context, path, StepMessage, bind=False) for path in paths[1:]]
        self._collectives = both = Collectives(f"{load.rendezvous}-store", load.rank, config.tp, monitor)
        in_order = config.tp > 2 and (self._device.type == "cpu" or config.deterministic)
        self.all_reduce = both.sum_in_order if in_order else both.sum

    def gather(self, text: str) -> list[str]:
        return self._collectives.gather(text) if self.count > 1 else [text]

    def least(self, number: int) -> int:
        return min(map(int, self.gather(str(number))))

    def require_alike(self, dtype: torch.dtype, kernels: str) -> None:
        choices = self.gather(f"{str(dtype).removeprefix('torch.')} on the {kernels} kernels")
        if len(set(choices)) > 1:
            raise ConfigError(
                f"The ranks must compute alike, but their GPUs would run {' and '.join(dict.fromkeys(choices))}. Set "
                "dtype and kernels to what all of them can do, or pick like GPUs with CUDA_VISIBLE_DEVICES."
            )

    def lead(self, inputs: LayerInputs) -> None:
        """Have the followers, if there are any, run their shards of the layers on these inputs too."""
        if not self._followers:
            return
        x, rotations, extras = inputs.embedded
        tensors = [x, *rotations, *extras.values()]
        activity = self._flight_recorder.activity.get() or EngineActivity()
        metadata = [(list(each.shape), str(each.dtype).removeprefix("torch.")) for each in tensors]
        step = StepMessage(
            activity, metadata, list(extras), inputs.packed.tolist(), tuple(inputs.shape), inputs.adapted
        )
        for follower in self._followers:
            follower.send(step)
        for tensor in tensors:
            self._collectives.broadcast(tensor.contiguous())

    def follow(self, step: StepMessage) -> LayerInputs:
        tensors = [torch.empty(shape, dtype=getattr(torch, name), device=self._device) for shape, name in step.tensors]
        for tensor in tensors:
            self._collectives.broadcast(tensor)
        x, *others = tensors
        ropes = len(others) - len(step.extras)
        embedded = Embedded(x, others[:ropes], dict(zip(step.extras, others[ropes:], strict=True)))
        return LayerInputs(embedded, torch.tensor(step.packed, dtype=torch.int32), step.shape, step.adapted)
