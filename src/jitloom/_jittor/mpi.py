"""Jittor's MPI names. In a process that no launcher has started, they act as in a job of one."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.collective import Collective, Kind
from jitloom._engine.purity import impure
from jitloom._jittor.arguments import check_type
from jitloom._jittor.methods.base import VarBase
from jitloom._jittor.methods.shaping import Shaping
from jitloom.distributed import _blocking, _collectives
from jitloom.distributed._collectives import checked_rank
from jitloom.distributed._sharding import BATCHES

V = TypeVar("V", bound=Shaping[Any])
P = ParamSpec("P")
R = TypeVar("R")
_REDUCTIONS = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "maximum": "maximum",
    "minimum": "minimum",
}


def _reduced(kind: Kind, x: V, op: str, root: int = 0) -> V:
    who = f"mpi_{kind}"
    if op not in _REDUCTIONS:
        raise ValueError(f"{who} got op={op!r}; use one of {', '.join(_REDUCTIONS)}.")
    collective = Collective(kind, _REDUCTIONS[op], checked_rank(who, root))
    check_type(who, x, VarBase, "a Var")
    return _collectives.reduce_or_broadcast(VarBase._Var, x, collective, mean=op == "mean")


@impure
def mpi_all_reduce(x: V, op: str = "add") -> V:
    """The "add", "mean", "multiply", "maximum" or "minimum" of `x` over all ranks."""
    return _reduced("all_reduce", x, op)


@impure
def mpi_reduce(x: V, op: str = "add", root: int = 0) -> V:
    """`mpi_all_reduce` on rank `root`, and zeros on the others."""
    return _reduced("reduce", x, op, root)


@impure
def mpi_broadcast(x: V, root: int = 0) -> V:
    """The `x` of rank `root`."""
    collective = Collective("broadcast", root=checked_rank("mpi_broadcast", root))
    check_type("mpi_broadcast", x, VarBase, "a Var")
    return _collectives.reduce_or_broadcast(VarBase._Var, x, collective)


@impure
def mpi_all_gather(x: V) -> V:
    """Every rank's `x`, joined along axis 0 in the order of the ranks."""
    check_type("mpi_all_gather", x, VarBase, "a Var")
    return _collectives.all_gather(VarBase._Var, x).flatten(0, 1)


@impure
def broadcast_parameters(parameters: Iterable[V], root: int = 0) -> None:
    """Give each the value that it has on rank `root`. Each keeps its autograd node."""
    root = checked_rank("mpi_param_broadcast", root)
    _broadcast_in_place(parameters, root, "parameters")


@impure
def broadcast_from_owners(arrays: Sequence[V], owners: Sequence[int], subject: str) -> None:
    for rank in range(WORLD.size):
        share = [x for x, owner in zip(arrays, owners, strict=True) if owner == rank]
        _broadcast_in_place(share, rank, subject)


def _broadcast_in_place(arrays: Iterable[V], root: int, subject: str) -> None:
    for x, value in _collectives.broadcasts(VarBase._Var, arrays, root, subject):
        x._rebind(value._stored, x._grad_fn)


class Mpi:
    """`jt.mpi`, in a process that a launcher has started."""

    mpi_all_reduce = staticmethod(mpi_all_reduce)
    mpi_reduce = staticmethod(mpi_reduce)
    mpi_broadcast = staticmethod(mpi_broadcast)
    mpi_all_gather = staticmethod(mpi_all_gather)
    barrier = mpi_barrier = staticmethod(_blocking.barrier)

    def world_size(self) -> int:
        return WORLD.size

    def world_rank(self) -> int:
        return WORLD.rank

    def local_rank(self) -> int:
        """Among the ranks on this host."""
        return WORLD.local_rank

    def batch_weight(self, x: V | None = None) -> float:
        """This rank's share of a `Dataset` batch, as a multiple of an equal share.

        The batch is the one that `x` is computed from, or else the one that a loop is at.
        """
        check_type("batch_weight", x, VarBase | None, "a Var")
        return BATCHES.weight(x)

    def batch_weight_scope(self, weight: float) -> AbstractContextManager[None]:
        """Inside, losses have this weight: the `batch_weight` of a batch that was copied out."""
        if not 0 <= weight <= WORLD.size:
            raise ValueError(f"A batch's weight is from 0 to {WORLD.size}, but got {weight}.")
        return BATCHES.stating(float(weight))

    def broadcast(self, array: NDArray[Any], root: int = 0) -> None:
        """Fill a NumPy array with the elements that it has on rank `root`."""
        check_type("broadcast", array, np.ndarray, "a NumPy array")
        sent = _blocking.broadcast_object(array, checked_rank("broadcast", root))
        if (sent.shape, sent.dtype) != (array.shape, array.dtype):
            raise ShapeError(
                f"broadcast got {array.dtype}{list(array.shape)} on rank {WORLD.rank}, "
                f"but {sent.dtype}{list(sent.shape)} on rank {root}."
            )
        array[...] = sent

    def var_all_reduce(self, x: V, op: str = "add") -> None:
        """`mpi_all_reduce` in place, like the two below."""
        x.assign(mpi_all_reduce(x, op))

    def var_reduce(self, x: V, op: str = "add", root: int = 0) -> None:
        x.assign(mpi_reduce(x, op, root))

    def var_broadcast(self, x: V, root: int = 0) -> None:
        x.assign(mpi_broadcast(x, root))


mpi = Mpi() if WORLD.is_launched else None
"""The job, or None if no launcher has started this process."""
rank = WORLD.rank
"""This process's number in the job, from 0."""
world_size = WORLD.size
"""How many processes the job has."""


class single_process_scope:  # noqa: N801 - Jittor's name
    """Inside it, a rank works as a job of one: nothing is sharded, averaged or exchanged.

    As a decorator it runs the function on `rank` only, and gives None on the others. As a `with`
    block it says whether this process is `rank`.
    """

    def __init__(self, rank: int = 0) -> None:
        self._rank = checked_rank("single_process_scope", rank, "rank")
        self._outer: list[bool] = []

    def __enter__(self) -> bool:
        was_active = WORLD.is_active
        if was_active:
            _blocking.flush_collectives()  # the others need not wait for what this rank does alone
        self._outer.append(was_active)
        WORLD.is_active = False
        return WORLD.rank == self._rank

    def __exit__(self, *exception: object) -> None:
        WORLD.is_active = self._outer.pop()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R | None]:
        @wraps(function)
        def on_one_rank(*args: P.args, **keywords: P.kwargs) -> R | None:
            with self as is_mine:
                return function(*args, **keywords) if is_mine else None

        return on_one_rank
