"""Flushing pending work, and reading results, at once or through a callback."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from jitloom._engine.purity import impure
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import FETCHES, LIVE_TENSORS, compute
from jitloom._jittor.arguments import check_type
from jitloom._jittor.memory import gc


@impure
def sync(
    vh: TensorBase | Iterable[TensorBase] = (), device_sync: bool = False, weak_sync: bool = True
) -> None:
    """Compute these Vars now. With `device_sync`, also wait until the device has finished.

    `weak_sync` would let other pending work run too. It has no effect: only what they need runs.
    """
    wanted = [vh] if isinstance(vh, TensorBase) else list(vh)
    for each in wanted:
        check_type("sync", each, TensorBase, "Vars")
    compute([each._stored for each in wanted])
    if device_sync:
        PLACEMENT.device.synchronize()
        FETCHES.deliver(wait=True)


@impure
def sync_all(device_sync: bool = False) -> None:
    """Compute every live Var, apart from views and products of broadcasts."""
    LIVE_TENSORS.flush_all()
    if device_sync:
        PLACEMENT.device.synchronize()
    FETCHES.deliver(wait=device_sync)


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
def fetch_sync(vh: TensorBase | Sequence[TensorBase]) -> Any:
    """The elements of a Var as an array, or a list of arrays for several Vars, read now."""
    if isinstance(vh, TensorBase):
        return vh._read()
    arrays: list[NDArray[Any]] = []
    fetch_list(vh, lambda *found: arrays.extend(found))
    FETCHES.deliver(wait=True)
    return arrays


def cleanup() -> None:
    """Finish every `fetch`, wait for the device, and run `gc`. jitloom stays usable."""
    FETCHES.deliver(wait=True)
    PLACEMENT.device.synchronize()
    gc()


def dirty_fix_pytorch_runtime_error() -> None:
    """Does nothing: jitloom and PyTorch can be imported in either order."""
