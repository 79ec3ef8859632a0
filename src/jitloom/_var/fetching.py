"""Reading Vars through a callback, so that a GPU need not be waited for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from jitloom._engine.purity import impure
from jitloom._engine.tensor.fetches import FETCHES
from jitloom._engine.tensor.handle import TensorBase

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


@impure
def fetch(*args: Any) -> None:
    """`fetch(a, b, f)` calls `f(a, b)`, with an array for each Var, once they have been read.

    On the CPU that is at once. On a GPU it is during a later `fetch` or `sync_all`.
    """
    if not args or not callable(args[-1]):
        raise TypeError("The last argument of fetch must be the function to call.")
    fetch_list(args[:-1], args[-1])


def fetch_list(inputs: Sequence[Any], func: Callable[..., object]) -> None:
    """`fetch`, with its arguments in a list."""
    others = {n: each for n, each in enumerate(inputs) if not isinstance(each, TensorBase)}
    count = len(inputs)

    def call(*arrays: NDArray[Any]) -> None:
        remaining = iter(arrays)
        func(*[others[n] if n in others else next(remaining) for n in range(count)])

    FETCHES.add([each._storage.value for each in inputs if isinstance(each, TensorBase)], call)


@impure
def fetch_sync(vh: Var | Sequence[Var]) -> Any:
    """The elements of a Var as an array, or a list of arrays for several Vars, read now."""
    if isinstance(vh, TensorBase):
        return vh._read()
    arrays: list[NDArray[Any]] = []
    fetch_list(vh, lambda *found: arrays.extend(found))
    FETCHES.deliver(wait=True)
    return arrays
