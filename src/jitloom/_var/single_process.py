"""Jittor's MPI names, as they are when the world is one process."""

from __future__ import annotations

from contextlib import ContextDecorator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

mpi = None
in_mpi = False
rank = 0
world_size = 1

_REDUCTIONS = ("add", "sum", "mean")


def _check_rank(who: str, number: int) -> None:
    if not 0 <= number < world_size:
        raise ValueError(f"{who} got rank {number}, but the world has {world_size} process.")


class single_process_scope(ContextDecorator):  # noqa: N801 - Jittor's name
    """A decorator or a `with` block for work that only process `rank` does."""

    def __init__(self, rank: int = 0) -> None:
        _check_rank("single_process_scope", rank)

    def __enter__(self) -> bool:
        """Whether this process is the one."""
        return True

    def __exit__(self, *exception: object) -> None:
        return None


def mpi_all_reduce(x: Var, op: str = "add") -> Var:
    """The sum or the mean of `x` over all processes."""
    if op not in _REDUCTIONS:
        raise ValueError(f"mpi_all_reduce got op={op!r}; use one of {_REDUCTIONS}.")
    return x.clone()


def mpi_broadcast(x: Var, root: int = 0) -> Var:
    """The `x` of process `root`."""
    _check_rank("mpi_broadcast", root)
    return x.clone()
