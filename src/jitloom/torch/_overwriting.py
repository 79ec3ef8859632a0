"""Writes through `.data`, which autograd overlooks: a backward pass then reads the new elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import ref

from jitloom._engine.ir.call import Call
from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.runtime.value import Value, next_serial
from jitloom._engine.tensor.records import GradNode
from jitloom.torch import _aliasing

if TYPE_CHECKING:
    from jitloom.torch._tensor import Tensor

_VIEWS = "reshape", "permute", "select", "expand"


class Overwritten:
    """Left as the `holder` of a value that `tensor` had until such a write."""

    latest = 0
    """The serial of the last one, which spares later histories the search."""

    def __init__(self, tensor: Tensor, value: Value, *, in_place: bool) -> None:
        self.holder: Callable[[], Any] = value.holder
        self.tensor, self.version, self.in_place = ref(tensor), tensor._version, in_place
        self.serial = Overwritten.latest = next_serial()

    def __call__(self) -> Any:
        return self.holder()

    def successor(self, step: GradNode, parent: GradNode) -> Tensor | None:
        """The tensor, if `step` saved the value as that of `parent` and not of a clone."""
        x = self.tensor()
        if x is None or self.serial < step.serial or x._version != self.version:
            return None
        if not parent.stopped:
            return x if x._grad_fn is parent else None
        holder = self.holder()
        return x if holder is x or (holder is not None and holder._storage is x._storage) else None


def concerns(step: GradNode, call: Call) -> bool:
    """Whether a value that `step` has saved may have been overwritten since."""
    if Overwritten.latest < step.serial:
        return False
    for n, value in enumerate((*(step.inputs or ()), *step.outputs)):
        while value is not None and type(value.holder) is not Overwritten and is_view(value):
            value = value.args[0]
        mark = value and value.holder
        if type(mark) is Overwritten and mark.serial > step.serial:
            # Such as a batch norm's running statistics, which every step writes in this way.
            is_constant = n < len(step.parents) and step.parents[n].stopped
            if not is_constant or n in read_by_gradient(step, call):
                refuse_capture("a gradient reads a tensor that has been written through .data")
                return True
    return False


def read_by_gradient(step: GradNode, call: Call) -> tuple[int, ...]:
    """The positions among its operands and then its outputs."""
    wanted = tuple([not parent.stopped for parent in step.parents])
    seeded = tuple([type is not None and type.dtype.is_float for type in call.outputs])
    return call.derivative(wanted, seeded).used


def is_view(value: Value) -> bool:
    call = value.call
    return type(call) is Call and call.op.name in _VIEWS and len(call.operands) == 1


def _note(x: Tensor, *, in_place: bool) -> None:
    value = x._storage.stored
    if type(value.holder) is not Overwritten:
        value.holder = Overwritten(x, value, in_place=in_place)


def note_write(alias: Tensor) -> None:
    """Before a write in place to `alias`, which stems from `.data`."""
    root = _aliasing.base_of(alias)
    for member in root._alias_set.living() if root._alias_set else (root,):
        _note(member, in_place=True)


def note_repointing(x: Tensor) -> None:
    """Before `x.data` is assigned, which its views do not see."""
    _note(x, in_place=False)
