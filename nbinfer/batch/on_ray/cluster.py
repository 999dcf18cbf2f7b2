"""Joining or starting Ray, and finding room in it for engines."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import ray

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ConfigError, NbinferError
from nbinfer.wording import count

NO_TPU = {"TPU": 0}  # where it finds one, Ray asks the cloud's metadata address about it
_MOST_THREADS = 64


class Placement(NamedTuple):
    actors: int
    cpus: int  # for each
    gpus: int


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Leaves Ray as it found it: a cluster that it started is ended, and one that it joined is left."""
    with ExitStack() as stack:
        logger = logging.getLogger("ray.data")  # it narrates each run, and prints a stack for each lost block
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        if ray.is_initialized():
            _require_same(address)
        else:
            address = address or _default_address()
            if address == "local":
                stack.enter_context(loopback_only())
            stack.callback(ray.shutdown)
            _join(address)
        yield


@contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray that starts within this block listens only on this machine, and contacts no other.

    Ray has no public way to do either, so this sets two of its private names. If they are gone, no Ray is started.
    """
    with ExitStack() as undo:
        _set_variable(undo, "RAY_USAGE_STATS_ENABLED", "0")
        # Otherwise Ray learns its address by a route to a public DNS server, and listens on every interface.
        _set_variable(undo, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        try:
            from ray._private import node, ray_constants

            set_attribute(undo, ray_constants, "ENABLE_RAY_CLUSTER", False)  # that variable, as it was read on import
            # Even with the dashboard and usage statistics off, this process would query the clouds' metadata addresses.
            set_attribute(undo, node.Node, "start_api_server", lambda *arguments, **keywords: None)
        except (ImportError, AttributeError):
            raise ConfigError(
                f"nbinfer cannot keep a local Ray {ray.__version__} off the network, so it starts none. Call "
                "ray.init() first, give an address, or install Ray 2.61."
            ) from None
        yield


def place(config: EngineConfig, concurrency: int | None) -> Placement:
    """By default an engine for every GPU (or `tp` of them), or else one for each node, with its processors."""
    nodes, processes = _nodes(), config.tp * config.dp
    has_gpus = any(gpus for _, gpus in nodes)
    on_gpus = config.device == "cuda" or (config.device == "auto" and config.kernels != "cpu" and has_gpus)
    smallest = Placement(0, 1, processes) if on_gpus else Placement(0, processes, 0)
    if (most := room_for(smallest, nodes)) < (concurrency or 1):
        raise ConfigError(
            f"Ray has room for {most} of {count(concurrency or 1, 'engine')}: each needs "
            f"{count(processes, 'GPU' if on_gpus else 'CPU')} on one node, and the nodes have "
            f"{[each[on_gpus] for each in nodes]}. Lower tp, dp or concurrency, or add nodes."
        )
    if on_gpus:
        return smallest._replace(actors=concurrency or most)
    sizes = range(processes, max(_MOST_THREADS, processes) + 1)
    choices = [Placement(room_for(Placement(0, size, 0), nodes), size, 0) for size in sizes]
    if concurrency:
        return [each for each in choices if each.actors >= concurrency][-1]._replace(actors=concurrency)
    # Nodes may differ: the largest engines that use most of their processors.
    used = max(each.actors * each.cpus for each in choices)
    return [each for each in choices if each.actors * each.cpus >= 0.75 * used][-1]


def room_for(one: Placement, nodes: list[tuple[int, int]] | None = None) -> int:
    """How many such actors the living nodes could hold."""
    return sum(min(cpus // one.cpus, gpus // one.gpus if one.gpus else cpus) for cpus, gpus in nodes or _nodes())


def _nodes() -> list[tuple[int, int]]:
    resources = [each["Resources"] for each in ray.nodes() if each["Alive"]]
    return [(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources]


def _default_address() -> str:
    """The order that `ray.init` documents. We must know beforehand whether it would start a Ray of its own."""
    if address := os.environ.get("RAY_ADDRESS"):
        return address
    folder = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    with suppress(OSError):
        return Path(folder, "ray", "ray_current_cluster").read_text().strip() or "local"
    return "local"


def _join(address: str) -> None:
    if address.startswith("ray://"):
        raise ConfigError(
            f"address={address!r} is for Ray Client, which Ray Data does not work through. Run this on a node of the "
            "cluster with address='auto', or as a Ray job."
        )
    own = {"include_dashboard": False, "resources": NO_TPU} if address == "local" else {}
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **own)
    except Exception as error:  # Ray raises nothing narrower
        if address == "local":
            raise NbinferError(
                f"A local Ray could not be started: {error} If the machine is busy, try again."
            ) from error
        raise ConfigError(f"Ray cannot be reached at address={address!r}: {error}") from None


def _require_same(address: str | None) -> None:
    current = ray.get_runtime_context().gcs_address
    resolved = re.sub(r"^(localhost|127\.0\.0\.1|\[::1\])(?=:)", ray.util.get_node_ip_address(), address or "auto")
    if address != current and resolved not in ("auto", current):
        raise ConfigError(
            f"address={address!r}, but this process is already connected to Ray at {current}. Leave the address out, "
            "or call ray.shutdown() first."
        )


def _set_variable(undo: ExitStack, name: str, value: str) -> None:
    if name in os.environ:
        undo.callback(os.environ.update, {name: os.environ[name]})
    undo.callback(os.environ.pop, name, None)
    os.environ[name] = value


def set_attribute(undo: ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
