"""A CUDA device that torch's CPU build can run on, so that the engine's GPU path is tested without a card.

Its tensors lie in main memory and give real results. As on a card, mixing them with the host's is an error, and so is a
wait during a graph's capture. Every wait of the host for the card is counted.
"""

import traceback
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
MEMORY = 2 << 30
# Their results, or the shapes of those, depend on a tensor's contents.
_READS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "__contains__"}
_READS |= {"nonzero", "unique", "unique_consecutive", "bincount", "masked_select"}
_INDEXING = ("__getitem__", "__setitem__")


def _tensors(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _place(tensor):
    return getattr(tensor.untyped_storage(), "place", "host")


def _moved(tensor, place):
    tensor.untyped_storage().place = place
    return tensor


class SimulatedCard(TorchFunctionMode):
    def __init__(self, capability=(8, 0)):
        super().__init__()
        self.waits = []  # where each was
        self.replays, self.allowed_share = 0, 1.0
        self.capability, self._captured, self._downloads, self._paused = capability, None, [], False

    @contextmanager
    def installed(self):
        card = self

        class Event:
            def record(self):
                self.downloads, card._downloads = card._downloads, []

            def synchronize(self):
                card.wait(self.downloads)

        class Graph(list):
            def replay(self):
                card.replays += 1
                with card._pause():
                    for call in self:
                        call()

        functions = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_name": lambda device: "simulated card",
            "get_device_capability": lambda device=None: self.capability,
            "mem_get_info": lambda device: (MEMORY, MEMORY),
            "memory_reserved": lambda device: 0,
            "set_per_process_memory_fraction": lambda share, device: setattr(self, "allowed_share", share),
            "synchronize": lambda: self.wait(self._downloads),
            "get_arch_list": lambda: ["sm_75", "sm_80", "compute_90"],
            **dict.fromkeys(["set_device", "empty_cache", "graph_pool_handle"], lambda *_: None),
        }
        with ExitStack() as stack:
            stack.enter_context(
                mock.patch.multiple(torch.cuda, **functions, Event=Event, CUDAGraph=Graph, graph=self._capture)
            )
            stack.enter_context(self._launching_triton())
            yield stack.enter_context(self)

    def wait(self, downloads=()):
        if self._captured is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        frame = next(frame for frame in reversed(traceback.extract_stack()) if frame.filename != __file__)
        self.waits.append(f"{frame.filename.rpartition('/')[2]}: {frame.name}")
        with self._pause():
            for tensor in downloads:
                _moved(tensor, "host")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if self._paused or name == "untyped_storage":
            return func(*args, **kwargs)
        if name == "__get__" and _place(args[0]) == "card":
            pretended = {"device": CARD, "is_cuda": True, "is_cpu": False}.get(func.__self__.__name__)
            return func(*args) if pretended is None else pretended
        if name == "pin_memory":
            return _moved(args[0].clone(), "pinned")
        if name in ("to", "cpu"):
            return self._transfer(name, *args, **kwargs)

        if kwargs.pop("pin_memory", False):
            return _moved(func(*args, **kwargs), "pinned")

        inputs = _tensors([args, kwargs])
        places = {_place(tensor) for tensor in inputs if tensor.dim() or _place(tensor) != "host"}
        assert "arriving" not in places, f"{name} reads a download before it has been waited for"
        on_card = "card" in places
        if kwargs.get("device") is not None:
            on_card = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = HOST if on_card else kwargs["device"]
        if on_card:
            self._check(name, args, kwargs, places)
        result = func(*args, **kwargs)
        if on_card and name != "copy_":
            for tensor in _tensors(result):
                _moved(tensor, "card")
        if on_card and self._captured is not None:
            self._captured.append(lambda: _repeat(func, args, kwargs, result))
        return result

    def _check(self, name, args, kwargs, places):
        assert name not in ("numpy", "__array__") and not kwargs.get("generator"), f"{name} cannot be done on a card"
        indexes = (args[1] if isinstance(args[1], tuple) else (args[1],)) if name in _INDEXING else ()
        if places - {"card"}:
            may_mix = name == "copy_" or (name in _INDEXING and _place(args[0]) == "card")
            assert may_mix, f"{name} was given tensors on both the card and the host"
        from_list = name in ("tensor", "as_tensor", "new_tensor") or any(isinstance(each, list) for each in indexes)
        by_mask = any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indexes)
        if name in _READS or from_list or by_mask or places - {"card"}:
            self.wait()

    def _transfer(self, name, tensor, *options, non_blocking=False, **named):
        options = [*options, *(named.pop(key) for key in ("device", "dtype") if key in named)]
        source, target, dtype = _place(tensor), "host" if name == "cpu" else None, tensor.dtype
        for option in options:
            if isinstance(option, Tensor):
                target, dtype = "card" if _place(option) == "card" else "host", option.dtype
            elif isinstance(option, torch.dtype):
                dtype = option
            elif isinstance(option, bool):
                non_blocking = option
            elif option is not None:
                target = "card" if torch.device(option).type == "cuda" else "host"
        if target is None or (target == "card") == (source == "card"):
            result = _moved(tensor.to(dtype, **named), source)
            if source == "card" and self._captured is not None:
                self._captured.append(lambda: result.copy_(tensor))
            return result
        result = tensor.to(dtype, copy=True)
        if self._captured is not None or not non_blocking or source == "host":
            self.wait()
        elif target == "host":
            self._downloads.append(result)
            return _moved(result, "arriving")
        return _moved(result, target)

    @contextmanager
    def _pause(self):
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    @contextmanager
    def _capture(self, graph, pool):
        self._captured = graph
        try:
            yield
        finally:
            self._captured = None

    def _launching_triton(self):
        from triton.runtime.interpreter import GridExecutor

        run = GridExecutor.__call__

        def launch(executor, *args, **kwargs):
            with self._pause():
                assert {_place(tensor) for tensor in _tensors(args)} == {"card"}, f"{executor.fn} got the host's memory"
                run(executor, *args, **kwargs)
            if self._captured is not None:
                self._captured.append(lambda: run(executor, *args, **kwargs))

        return mock.patch.object(GridExecutor, "__call__", launch)


def _repeat(func, args, kwargs, recorded):
    for old, new in zip(_tensors(recorded), _tensors(func(*args, **kwargs)), strict=True):
        if old.data_ptr() != new.data_ptr():
            old.copy_(new)
