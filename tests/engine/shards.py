"""All ranks of a model in the test's own process, each in a thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import torch

from nbinfer import EngineConfig
from nbinfer.model.spec import read_spec
from nbinfer_engine.loading.load import cache_layout, load_model
from nbinfer_engine.models.shard import Shard
from nbinfer_kernels import cpu
from nbinfer_kernels.paging import PAGE, Batch, Span


class Ranks:
    """`held` has the bytes of the weights that each rank gave to its kernels, less codebooks and the head."""

    def __init__(self, folder, ranks, scratch=None, **settings):
        self._barrier, self._terms, self.held = threading.Barrier(ranks, timeout=60), [None] * ranks, [0] * ranks
        self._spec, config = read_spec(folder), EngineConfig(session_len=256, **settings)
        options = {"calibration": list(range(3, 100)), "notify": lambda text: None}
        self._models = []
        for rank in range(ranks):
            shard = Shard(rank, ranks, lambda x, rank=rank: self._sum(rank, x))
            place = self._kernels(rank), torch.device("cpu"), torch.float32, shard
            self._models.append(
                load_model(folder, self._spec, config, *place, scratch=Path(f"{scratch or folder}-{rank}"), **options)
            )
            assert self._models[-1].layout == cache_layout(self._spec, torch.float32, 0, shard)

    def score(self, ids):
        starts, first = range(0, len(ids), PAGE), self._models[0]
        spans = [Span(start, min(PAGE, len(ids) - start), start, 0, page, 0) for page, start in enumerate(starts)]
        batch = Batch(torch.tensor(spans, dtype=torch.int32), torch.arange(len(spans), dtype=torch.int32), 0)
        ids = torch.tensor(ids)

        def run(model):
            shape = (self._spec.layers, len(spans), model.layout.kv_heads, model.layout.block_bytes)
            return model.layers(
                first.embed(ids), first.rotations[: len(ids)], batch, torch.empty(shape, dtype=torch.uint8)
            )

        with ThreadPoolExecutor(len(self._models)) as threads:
            hidden, *others = threads.map(run, self._models)
        assert all(hidden.equal(other) for other in others)
        return first.logits(hidden)[:-1].log_softmax(1).gather(1, ids[1:, None])[:, 0].tolist()

    def _sum(self, rank, x):
        self._terms[rank] = x
        self._barrier.wait()
        total = sum(self._terms)
        self._barrier.wait()
        return total

    def _kernels(self, rank):
        kernels = cpu.kernel_set(exact=True, threads=1)

        def counted(weight):
            parts = (
                getattr(weight, field.name) for field in fields(weight) if field.name not in ("centroids", "residuals")
            )
            if weight.kernel != "float_linear" or weight.shape[0] != self._spec.vocab_size:
                self.held[rank] += sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))
            return weight

        return replace(
            kernels,
            linear=lambda weight: kernels.linear(counted(weight)),
            grouped=lambda weights, columns: kernels.grouped(list(map(counted, weights)), columns),
        )
