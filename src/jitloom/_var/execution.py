"""Making pending work happen, and reading results."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from jitloom._engine.errors import ShapeError
from jitloom._engine.purity import impure
from jitloom._engine.tensor.fetches import FETCHES
from jitloom._engine.tensor.handle import TensorBase
from jitloom._engine.tensor.mode import PLACEMENT
from jitloom._engine.tensor.upkeep import LIVE_TENSORS, compute

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


@impure
def sync(vh: Var | Iterable[Var] = (), device_sync: bool = False, weak_sync: bool = True) -> None:
    """Compute these Vars now. With `device_sync`, also wait until the device has finished.

    `weak_sync` would let other pending work run too. It has no effect: only what they need runs.
    """
    wanted = [vh] if isinstance(vh, TensorBase) else list(vh)
    for each in wanted:
        if not isinstance(each, TensorBase):
            raise TypeError(f"sync takes Vars, but got a {type(each).__name__}.")
    compute([each._stored for each in wanted])
    if device_sync:
        PLACEMENT.device.synchronize()
        FETCHES.deliver(wait=True)


@impure
def sync_all(device_sync: bool = False) -> None:
    """Compute every Var that is held, apart from views and products of broadcasts."""
    LIVE_TENSORS.flush_all()
    if device_sync:
        PLACEMENT.device.synchronize()
    FETCHES.deliver(wait=device_sync)


@impure
def numpy(x: Var) -> NDArray[Any]:
    """A copy of the elements."""
    return x._read()


@impure
def tolist(x: Var) -> Any:
    """The elements as nested lists."""
    return x._read().tolist()


@impure
def item(x: Var) -> Any:
    """The only element, as a Python number."""
    if x.numel() != 1:
        raise ShapeError(f"item needs exactly one element, but the Var has shape {x.shape}.")
    return x._read().item()
