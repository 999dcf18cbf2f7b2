"""Tensors between the ranks of an engine, through torch.distributed."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor

from nbinfer.crash.flight_recorder import kernel_label
from nbinfer.crash_report import COLLECTIVE
from nbinfer.errors import ConfigError
from nbinfer.system.processes import LOOPBACK_INTERFACE
from nbinfer_engine.diagnostics.failures import fatal_kind
from nbinfer_engine.diagnostics.kernel_monitor import KernelMonitor

_NO_TIMEOUT = timedelta(days=7)  # the supervisor finds hangs, and knows which rank to name
_GRACE_SECONDS = 5.0
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": f"={LOOPBACK_INTERFACE}",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",  # it listens on a fixed port
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
_JOINING, _AGREEING, _SUMMING, _SHARING = (
    kernel_label(COLLECTIVE, False, call)
    for call in ("joining the ranks", "comparing settings", "summing ROWS rows", "sharing ROWS rows")
)


class Collectives:
    """Every rank must make the same calls in the same order."""

    def __init__(self, path: str, rank: int, ranks: int, monitor: KernelMonitor) -> None:
        device, flight_recorder = monitor.device, monitor.flight_recorder
        self._rank, self._ranks, self._flight_recorder, self._monitor = rank, ranks, flight_recorder, monitor
        self._on_gpu = device.type == "cuda"
        self._rounds = count()
        backend = "nccl" if self._on_gpu else "gloo"
        if not (dist.is_available() and dist.is_backend_available(backend)):
            raise ConfigError(
                f"tp={ranks} needs {backend}, which this build of torch lacks. Install PyPI's, or use dp."
            )
        os.environ.update(_ENVIRONMENT)
        os.environ.pop("NCCL_COMM_ID", None)  # it names an address to listen on
        self._store = store = dist.FileStore(path, ranks)  # type: ignore[attr-defined]
        store.set_timeout(_NO_TIMEOUT)
        self._wait(_JOINING, lambda: dist.init_process_group(backend, None, _NO_TIMEOUT, ranks, rank, store))
        # NCCL connects and takes its memory on first use, which must come before the cache is sized.
        for summing in (self.sum, self.sum_in_order):
            summing(torch.zeros(1, 1, device=device))

    def gather(self, text: str) -> list[str]:
        """Each rank's text, in order."""
        turn = next(self._rounds)
        keys = [f"gather/{turn}/{rank}" for rank in range(self._ranks)]
        self._store.set(keys[self._rank], text)
        self._wait(_AGREEING, lambda: self._store.wait(keys))
        return [self._store.get(key).decode() for key in keys]

    def broadcast(self, x: Tensor) -> None:
        self._wait(_SHARING, lambda: dist.broadcast(x, 0), len(x))

    def sum(self, x: Tensor) -> Tensor:
        """The quickest way. Beyond two ranks, the order of the terms depends on a row's place in the batch."""
        x = x.contiguous()
        self._wait(_SUMMING, lambda: dist.all_reduce(x), len(x))
        return x

    def sum_in_order(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        terms = [torch.empty_like(x) for _ in range(self._ranks)]
        self._wait(_SUMMING, lambda: dist.all_gather(terms, x), len(x))
        total = terms[0].float()
        for term in terms[1:]:
            total += term
        return total.to(x.dtype)

    def _wait(self, label: bytes, call: Callable[[], object], rows: int = 0) -> None:
        self._flight_recorder.mark(label, rows)
        try:
            call()
            if self._on_gpu and self._monitor.synchronize:
                torch.cuda.synchronize()
        except RuntimeError as error:
            if not fatal_kind(error):  # most likely another rank has died, and the supervisor should see that first
                time.sleep(_GRACE_SECONDS)
            raise
        self._flight_recorder.mark()
