"""Process groups. The launcher has formed the world, so starting it only checks arguments."""

from __future__ import annotations

import os
from collections.abc import Iterable
from datetime import timedelta
from operator import index
from typing import Any, ClassVar

from jitloom._engine.backends import gpu_count
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DistributedError
from jitloom._engine.ir.collective import Ranks
from jitloom.distributed import _blocking
from jitloom.distributed._collectives import checked_rank
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._tensor import devices

_LAUNCH = "Start it with `jitloom run --nproc-per-node N` or mpiexec, not with torchrun or spawn."


class Backend:
    """Whichever is named, arrays go by NCCL between GPUs and by MPI otherwise."""

    GLOO, MPI, NCCL = "gloo", "mpi", "nccl"
    default_device_backend_map: ClassVar[dict[str, str]] = {"cpu": GLOO, "cuda": NCCL}


class ProcessGroup:
    _ranks: Ranks = ()

    def __init__(self, backend: str, ranks: Ranks = ()) -> None:
        self._backend, self._ranks = backend, ranks

    def name(self) -> str:
        return self._backend

    def rank(self) -> int:
        return WORLD.place_in(self._ranks).rank

    def size(self) -> int:
        return WORLD.place_in(self._ranks).size


class group:  # noqa: N801
    WORLD: ProcessGroup | None = None
    NON_GROUP_MEMBER = -100


GroupMember = group


def is_outside(given: Any) -> bool:
    """Whether it is what `new_group` gives the other ranks, for which a collective does nothing."""
    return isinstance(given, int) and given == group.NON_GROUP_MEMBER


def resolve_group(given: Any = None) -> ProcessGroup:
    """The group that a function's `group` argument stands for."""
    if group.WORLD is None:
        raise ValueError("There is no process group yet; call init_process_group first.")
    if given is None:
        return group.WORLD
    if is_outside(given):
        raise ValueError(f"Rank {WORLD.rank} is not a member of this process group.")
    if not isinstance(given, ProcessGroup):
        raise ValueError(f"{given!r} is not a process group.")
    return given


def peer_in(who: str, group: Any, name: str, rank: int | None, group_rank: int | None) -> int:
    """Its rank in `group`, from the argument `name` or from the one that is counted there."""
    if rank is not None and group_rank is None:
        return get_group_rank(group, checked_rank(who, rank, name))
    if rank is not None or group_rank is None:
        raise ValueError(f"{who} takes one of {name} and group_{name}.")
    get_global_rank(group, group_rank)
    return index(group_rank)


def _backend_name(who: str, backend: str) -> str:
    names = {each.split(":")[-1] for each in backend.lower().split(",")}
    if not names <= {Backend.GLOO, Backend.MPI, Backend.NCCL}:
        raise ValueError(f"{who} got backend={backend!r}; use gloo, mpi or nccl.")
    return backend.lower()


def _seconds(timeout: timedelta | None) -> float | None:
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"A timeout is a datetime.timedelta, not {timeout!r}.")
    return None if timeout is None else timeout.total_seconds()


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """MPI finds the ranks, so `init_method` is moot. Without a `timeout`, a rank waits for ever."""
    if group.WORLD is not None:
        raise ValueError("init_process_group has been called already.")
    if store is not None or pg_options is not None:
        raise unsupported("store and pg_options in init_process_group")
    backend = get_default_backend_for_device(devices.current()) if backend is None else backend
    backend, seconds = _backend_name("init_process_group", backend), _seconds(timeout)
    expected = int(os.environ.get("WORLD_SIZE", WORLD.size)) if world_size == -1 else world_size
    if expected != WORLD.size or rank not in (-1, WORLD.rank):
        raise DistributedError(
            f"init_process_group expects rank {WORLD.rank if rank == -1 else rank} of {expected}, "
            f"but this is rank {WORLD.rank} of {WORLD.size}.",
            hint=_LAUNCH,
        )
    if device_id is not None:
        devices.use(device_id)
    if WORLD.is_launched:
        WORLD.communicator.groups[()].timeout = seconds
    group.WORLD = ProcessGroup(backend)


def destroy_process_group(group: Any = None) -> None:
    if not is_outside(group):
        is_world = resolve_group(group) is GroupMember.WORLD
        _blocking.flush_collectives()
        if is_world:
            GroupMember.WORLD = None


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: Any = None,
    sort_ranks: bool = True,
) -> Any:
    """All ranks call it, or with `use_local_synchronization` only the members."""
    backend, seconds = _backend_name("new_group", backend or get_backend()), _seconds(timeout)
    resolve_group()
    if pg_options is not None:
        raise unsupported("pg_options in new_group")
    everyone = list(range(WORLD.size))
    listed = everyone if ranks is None else [checked_rank("new_group", n, "ranks") for n in ranks]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"new_group needs distinct ranks, but got {listed}.")
    if device_id is not None:
        devices.use(device_id)
    members = tuple(sorted(listed) if sort_ranks else listed)
    _blocking.form_group(members, members_only=use_local_synchronization)
    if WORLD.rank not in members:
        return group.NON_GROUP_MEMBER
    if WORLD.is_active:
        WORLD.communicator.groups[members].timeout = seconds
    return ProcessGroup(backend, members)


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: list[list[int]],
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
) -> tuple[Any, list[Any]]:
    """The group that this rank is in, if any, and all of them."""
    listed = [rank for ranks in ranks_per_subgroup_list for rank in ranks]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"Subgroups need distinct ranks, but got {ranks_per_subgroup_list}.")
    made = [new_group(ranks, timeout, backend, pg_options) for ranks in ranks_per_subgroup_list]
    return next((each for each in made if not is_outside(each)), None), made


def new_subgroups(
    group_size: int | None = None,
    group: Any = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
) -> tuple[Any, list[Any]]:
    """Runs of `group_size` ranks: by default, of as many as a host has."""
    ranks = get_process_group_ranks(group)
    size = WORLD.local_size if group_size is None else group_size
    if size < 1 or len(ranks) % size:
        raise ValueError(f"new_subgroups cannot divide {len(ranks)} ranks into groups of {size}.")
    runs = [ranks[start : start + size] for start in range(0, len(ranks), size)]
    return new_subgroups_by_enumeration(runs, timeout, backend, pg_options)


def get_process_group_ranks(group: Any) -> list[int]:
    return list(resolve_group(group)._ranks or range(WORLD.size))


def get_group_rank(group: Any, global_rank: int) -> int:
    if global_rank not in (ranks := get_process_group_ranks(group)):
        raise ValueError(f"Rank {global_rank} is not in the group of ranks {ranks}.")
    return ranks.index(global_rank)


def get_global_rank(group: Any, group_rank: int) -> int:
    if not 0 <= index(group_rank) < len(ranks := get_process_group_ranks(group)):
        raise ValueError(f"A group of {len(ranks)} has no rank {group_rank}.")
    return ranks[group_rank]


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


def is_torchelastic_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def get_backend(group: ProcessGroup | None = None) -> str:
    return resolve_group(group).name()


def get_default_backend_for_device(device: Any) -> str:
    kind = devices.device(device).type
    if kind not in Backend.default_device_backend_map:
        raise ValueError(f"There is no backend for the device {kind!r}.")
    return Backend.default_device_backend_map[kind]


def get_rank(group: ProcessGroup | None = None) -> int:
    return -1 if is_outside(group) else resolve_group(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    return -1 if is_outside(group) else resolve_group(group).size()
