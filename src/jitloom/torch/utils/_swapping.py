"""Exchanging two tensors' contents, under the names that the program has for them."""

from __future__ import annotations

from weakref import ref

from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.runtime.value import LOCK
from jitloom._engine.tensor.records import STOPPED
from jitloom.torch import _aliasing
from jitloom.torch._ops.dispatch import DisableTorchFunction
from jitloom.torch._tensor import Tensor

_SHARING = "_view", "_alias_set", "_layout"
"""The attributes that `point_at` looks after."""


def _move(target: Tensor, source: Tensor) -> None:
    """`target` becomes all that `source` is. Its own views stay with its old elements."""
    node = source._grad_node()
    _aliasing.point_at(target, source if source._parts is None else source._parts[0])
    attributes = {name: x for name, x in vars(source).items() if name not in _SHARING}
    if source._parts is None:
        attributes |= {name: getattr(target, name) for name in _SHARING}
    else:
        target._storage, attributes["_layout"], node = source._storage, source._layout, STOPPED
    target.__dict__ = attributes
    _aliasing.set_grad_fn(target, node)
    if target._leaf is not None:
        target._leaf.owner = ref(target)


def swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """Exchange their elements, `grad_fn`s, gradients, classes and attributes."""
    refuse_capture("it swaps two tensors")
    if not (isinstance(t1, Tensor) and isinstance(t2, Tensor)):
        kinds = f"{type(t1).__name__} and {type(t2).__name__}"
        raise TypeError(f"swap_tensors takes two Tensors, but got {kinds}.")
    if any(getattr(x, "__slots__", ()) != Tensor.__slots__ for x in (t1, t2)):
        raise RuntimeError("swap_tensors cannot swap a tensor whose class has slots of its own.")
    with LOCK, DisableTorchFunction():
        spare = object.__new__(Tensor)
        _move(spare, t1)
        _move(t1, t2)
        _move(t2, spare)
        t1.__class__, t2.__class__ = type(t2), type(t1)
