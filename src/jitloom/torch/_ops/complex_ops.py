"""The ops that make complex tensors and take them apart. Each is a pair of real tensors."""

from __future__ import annotations

from typing import Any

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ops import complex_numbers
from jitloom._engine.purity import pure
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor.layout import axis_order
from jitloom._engine.tensor.view_ops import NEGATION
from jitloom.torch._ops import creation
from jitloom.torch._ops.autocast import CPU_FP32
from jitloom.torch._ops.registry import FUNCTIONS, attribute, function, operation
from jitloom.torch._tensor.dtypes import COMPLEX
from jitloom.torch._tensor.memory_formats import laid_out_by, with_axis_order
from jitloom.torch._tensor.recording import record_all, tensors_in
from jitloom.torch._tensor.tensor import Tensor

_from_parts = Tensor._from_parts


def _checked_parts(who: str, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    tensors_in(who, (a, b))
    if a.dtype is not b.dtype or a.is_complex() or a.dtype._engine not in COMPLEX:
        raise DTypeError(f"{who} takes two of float32 or float64, not {a.dtype} and {b.dtype}.")
    parts: tuple[Tensor, ...] = FUNCTIONS["broadcast_tensors"](a, b)
    return parts


@function(name="complex", exact_out=True)
def _complex(real: Tensor, imag: Tensor) -> Tensor:
    result = _from_parts(*[part.clone() for part in _checked_parts("complex", real, imag)])
    return laid_out_by(result, real, imag)


@function(autocast=CPU_FP32, exact_out=True)
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    result = _from_parts(*record_all(complex_numbers.polar, *_checked_parts("polar", abs, angle)))
    return laid_out_by(result, abs, angle)


@function(autocast=CPU_FP32)
@pure
def view_as_complex(input: Tensor) -> Tensor:
    if input.shape[-1:] != (2,):
        raise ShapeError(f"view_as_complex needs a last axis of 2, not {list(input.shape)}.")
    _checked_parts("view_as_complex", input, input)
    result = _from_parts(*input.unbind(-1))
    result._layout, result._pairs = None, input
    return result


@function()
@pure
def view_as_real(input: Tensor) -> Tensor:
    if input._parts is None:
        raise DTypeError(f"view_as_real takes a complex tensor, but got {input.dtype}.")
    if input._pairs is not None:
        return input._pairs[...]
    order = (*axis_order(input._strided().strides), input.ndim)
    pairs = with_axis_order(FUNCTIONS["stack"](input._parts, -1), order)
    if not pairs.requires_grad and not any(map(aliasing.has_aliases, input._parts)):
        for part, view in zip(input._parts, pairs.unbind(-1), strict=True):
            part.data = view  # so that each sees what is written to the other
    return pairs


@function()
@pure
def real(input: Tensor) -> Tensor:
    return input if input._parts is None else input._parts[0][...]


@function()
@pure
def imag(input: Tensor) -> Tensor:
    if input._parts is None:
        raise DTypeError(f"Only a complex tensor has imag, but this one is {input.dtype}.")
    return input._parts[1][...]


def _assign(view: Tensor, value: Any) -> None:
    view[...] = value


attribute("real", real, lambda input, value: _assign(real(input), value))
attribute("imag", imag, lambda input, value: _assign(imag(input), value))


@operation()
def conj(input: Tensor) -> Tensor:
    """A view, through which the imaginary parts are read and written negated."""
    if input._parts is None:
        return input
    real, imaginary = input._parts
    result = _from_parts(real[...], aliasing.make_view(imaginary, (NEGATION, imaginary._strided())))
    result._layout = input._layout
    return result


@operation()
def conj_physical(input: Tensor) -> Tensor:
    return input if input._parts is None else conj(input).clone()


@operation()
def is_conj(input: Tensor) -> bool:
    return input._parts is not None and aliasing.negations(input) % 2 == 1


@operation()
def is_neg(input: Tensor) -> bool:
    return input._parts is None and aliasing.negations(input) % 2 == 1


@operation()
def resolve_conj(input: Tensor) -> Tensor:
    return input.clone() if is_conj(input) else input


@operation()
def resolve_neg(input: Tensor) -> Tensor:
    return input.clone() if is_neg(input) else input


@operation()
def isreal(input: Tensor) -> Tensor:
    return input.new_ones(input.shape, dtype=bool) if input._parts is None else input.imag.eq(0)


@operation()
def angle(input: Tensor) -> Tensor:
    a, b = input._parts or (input, creation.full_like(input, 0))
    return b.atan2(a if input._parts else a + 0)  # -0.0 + 0 is not negative
