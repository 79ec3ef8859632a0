"""The process group. The launcher has already formed it, so starting it only checks arguments."""

from __future__ import annotations

import os
from typing import Any

from jitloom._engine.backends import gpu_count
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DistributedError
from jitloom.distributed._blocking import flush_collectives
from jitloom.torch import _device
from jitloom.torch._absent import lacks

__all__ = [
    "Backend",
    "ProcessGroup",
    "destroy_process_group",
    "get_backend",
    "get_default_backend_for_device",
    "get_rank",
    "get_world_size",
    "group",
    "init_process_group",
    "is_available",
    "is_gloo_available",
    "is_initialized",
    "is_mpi_available",
    "is_nccl_available",
    "new_group",
]

_LAUNCH = "Start the program with `mpiexec -n N python ...`, not with torchrun or spawn."


class Backend:
    """Whichever is named, arrays go by NCCL between GPUs and by MPI otherwise."""

    GLOO, MPI, NCCL = "gloo", "mpi", "nccl"


class ProcessGroup:
    def __init__(self, backend: str) -> None:
        self._backend = backend

    def name(self) -> str:
        return self._backend

    def rank(self) -> int:
        return WORLD.rank

    def size(self) -> int:
        return WORLD.size


class group:  # noqa: N801
    WORLD: ProcessGroup | None = None


def group_of(given: ProcessGroup | None = None) -> ProcessGroup:
    """The group that a function's `group` argument stands for."""
    if group.WORLD is None:
        raise ValueError("There is no process group yet; call init_process_group first.")
    if given not in (None, group.WORLD):
        raise ValueError(f"{given!r} is not the process group.")
    return group.WORLD


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Any = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """MPI finds the ranks, and ends them if one fails: `init_method` and `timeout` are moot."""
    if group.WORLD is not None:
        raise ValueError("init_process_group has been called already.")
    if store is not None or pg_options is not None:
        raise lacks("store and pg_options in init_process_group")
    backend = get_default_backend_for_device(_device.current()) if backend is None else backend
    names = {each.split(":")[-1] for each in backend.lower().split(",")}
    if not names <= {Backend.GLOO, Backend.MPI, Backend.NCCL}:
        raise ValueError(f"init_process_group got backend={backend!r}; use gloo, mpi or nccl.")
    expected = int(os.environ.get("WORLD_SIZE", WORLD.size)) if world_size == -1 else world_size
    if expected != WORLD.size or rank not in (-1, WORLD.rank):
        raise DistributedError(
            f"init_process_group expects rank {WORLD.rank if rank == -1 else rank} of {expected}, "
            f"but this is rank {WORLD.rank} of {WORLD.size}.",
            hint=_LAUNCH,
        )
    if device_id is not None:
        _device.use(device_id)
    group.WORLD = ProcessGroup(backend.lower())


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    group_of(group)
    flush_collectives()
    _forget()


def _forget() -> None:
    group.WORLD = None


def new_group(ranks: Any = None, timeout: Any = None, backend: Any = None) -> ProcessGroup:
    if ranks is not None and sorted(ranks) != list(range(WORLD.size)):
        raise lacks("groups of only some ranks")
    return group_of()


def is_available() -> bool:
    """False in a lone process, where libraries would go on to import the parts that are absent."""
    return WORLD.is_launched or is_initialized()


def is_initialized() -> bool:
    return group.WORLD is not None


def is_gloo_available() -> bool:
    return True


def is_mpi_available() -> bool:
    return WORLD.is_launched


def is_nccl_available() -> bool:
    return gpu_count() > 0


def get_backend(group: ProcessGroup | None = None) -> str:
    return group_of(group).name()


def get_default_backend_for_device(device: Any) -> str:
    kind = _device.device(device).type
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"There is no backend for the device {kind!r}.")
    return Backend.NCCL if kind == "cuda" else Backend.GLOO


def get_rank(group: ProcessGroup | None = None) -> int:
    return group_of(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    return group_of(group).size()
