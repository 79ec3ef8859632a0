"""The one way in which the functions of this front end reach the engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from jitloom._engine.ir.capture import as_extent
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.node import Shape
from jitloom._engine.purity import pure
from jitloom._engine.tensor.base import apply
from jitloom._engine.tensor.layout import axis_among, dense_like
from jitloom.torch._tensor.dtypes import DEFAULT
from jitloom.torch._tensor.tensor import Tensor

Op: TypeAlias = Composite[..., Any]
Dims: TypeAlias = int | Sequence[int] | None
Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Tensor | Number"

_SEQUENCES = tuple, list, range


def record(op: Op, /, *operands: Any, **attributes: Any) -> Tensor:
    result: Tensor = apply(Tensor, op, operands, tuple(attributes.items()) if attributes else ())
    return result


@pure
def record_all(op: Op, /, *operands: Any, **attributes: Any) -> tuple[Tensor, ...]:
    """`record` for an op that has several outputs."""
    results: tuple[Tensor, ...] = apply(Tensor, op, operands, tuple(attributes.items()))
    return results


def record_complex(op: Op, x: Tensor, /, *others: Any, **attributes: Any) -> Tensor:
    """For an op from the two parts of `x` to those of a result, where None stands for real."""
    real, imag = record_all(op, *(x._parts or (x, None)), *others, **attributes)
    return real if imag is None else Tensor._from_parts(real, imag)


def record_linear(op: Op, x: Tensor, /, **attributes: Any) -> Tensor:
    """For a linear op, which can take a complex tensor one part at a time."""
    if x._parts is None:
        return record(op, x, **attributes)
    return Tensor._from_parts(*[record(op, part, **attributes) for part in x._parts])


def as_floats(x: Tensor) -> Tensor:
    """Integers and booleans become the default dtype."""
    return x if x._stored.type.dtype.is_float else x.to(DEFAULT.dtype)


def laid_out_like(result: Tensor, x: Tensor) -> Tensor:
    """Give an element-wise result the order of axes that its operand has."""
    layout = x._layout
    if layout is not None and layout.shape == result._storage.stored.type.shape:
        result._layout = dense_like(layout)
    return result


def shape_of(x: Tensor) -> Shape:
    shape: Shape = x._storage.stored.type.shape
    return shape


@pure
def ints(who: str, values: Any) -> tuple[int, ...]:
    """A shape or a list of axes, given as one int or as a sequence."""
    try:
        if isinstance(values, _SEQUENCES) or (
            type(values) is not int and getattr(values, "ndim", None)
        ):
            return tuple([each if type(each) is int else as_extent(each) for each in values])
        return (as_extent(values),)
    except TypeError:
        raise TypeError(f"{who} expects integers, but got {values!r}.") from None


def spread_ints(who: str, values: Sequence[Any], by_keyword: Any = None) -> tuple[int, ...]:
    """The ints of `f(2, 3)`, `f([2, 3])` or `f(size=[2, 3])`."""
    if by_keyword is None and len(values) > 1:
        return ints(who, values)
    if (by_keyword is None) == (not values):
        raise TypeError(f"{who} expects its integers once: by position or by keyword.")
    return ints(who, values[0] if values else by_keyword)


def axis_in(who: str, x: Tensor, dim: Any) -> int:
    return axis_among(who, x._storage.stored.type.shape, dim)


def axes_in(who: str, x: Tensor, dim: Dims) -> tuple[int, ...] | None:
    """The axes to reduce; None for all of them."""
    if dim is None:
        return None
    shape = x._storage.stored.type.shape
    if type(dim) is int:
        axes: tuple[int, ...] = (axis_among(who, shape, dim),)
    else:
        axes = tuple([axis_among(who, shape, each) for each in ints(who, dim)])
    return axes if axes and shape else None


def tensors_in(who: str, tensors: Any) -> Sequence[Tensor]:
    if not isinstance(tensors, tuple | list):
        raise TypeError(f"{who} takes a tuple or list of Tensors, not a {type(tensors).__name__}.")
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TypeError(f"{who} takes Tensors, but got a {type(each).__name__}.")
    return tensors
