"""The one way in which the functions of this front end reach the engine."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

from numpy.typing import ArrayLike

from jitloom._engine.errors import AxisError
from jitloom._engine.ir.composite import Composite
from jitloom._engine.purity import pure
from jitloom._engine.tensor.handle import TensorBase, apply
from jitloom._var import tensor

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

VarLike: TypeAlias = "Var | ArrayLike"
Dims: TypeAlias = "SupportsIndex | Sequence[SupportsIndex] | None"


@pure
def record(op: Composite[..., Any], /, *operands: Any, **attributes: Any) -> Var:
    result: Var = apply(tensor.Var, op, operands, tuple(attributes.items()))
    return result


@pure
def record_all(op: Composite[..., Any], /, *operands: Any, **attributes: Any) -> tuple[Var, ...]:
    """`record` for an op that has several outputs."""
    results: tuple[Var, ...] = apply(tensor.Var, op, operands, tuple(attributes.items()))
    return results


def as_var(x: VarLike) -> Var:
    return x if isinstance(x, tensor.Var) else tensor.Var(x)


@pure
def ints(who: str, values: Any) -> tuple[int, ...]:
    """A shape or a list of axes, given as one int or as a sequence."""
    try:
        if type(values) is tuple or type(values) is list:  # asking for an Iterable is slow
            return tuple(map(operator.index, values))
        is_one = isinstance(values, TensorBase) and values._stored.type.size == 1
        if isinstance(values, Iterable) and not is_one:
            return tuple(map(operator.index, values))
        return (operator.index(values),)
    except TypeError:
        raise TypeError(f"{who} expects integers, but got {values!r}.") from None


def spread_ints(who: str, values: Sequence[Any]) -> tuple[int, ...]:
    """The ints of `f(2, 3)` or of `f([2, 3])`."""
    return ints(who, values[0] if len(values) == 1 else values)


def axis_in(who: str, x: Var, dim: SupportsIndex) -> int:
    """`dim` counted from the front."""
    axis, shape = operator.index(dim), x._stored.type.shape
    if not -len(shape) <= axis < len(shape):
        raise AxisError(f"{who} got axis {axis}, but the input has shape {list(shape)}.")
    return axis % len(shape)


def ntuple(count: int) -> Callable[[Any], Any]:
    """A function that repeats a single setting `count` times, and passes a sequence on."""
    return lambda x: x if isinstance(x, Iterable) else (x,) * count
