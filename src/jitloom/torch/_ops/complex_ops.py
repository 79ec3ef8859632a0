"""Complex tensors, each a pair of real ones: their own ops, and the rules of the others.

An op that reads a complex operand raises `ComplexOperandError`. The registry then calls the op's
rule, which computes on the parts.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.layers.complex_arrays import ComplexDriver
from jitloom._engine.ops import complex_numbers, planar
from jitloom._engine.purity import pure
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor.layout import axis_order
from jitloom._engine.tensor.view_ops import NEGATION
from jitloom.torch._ops import creation
from jitloom.torch._ops.autocast import CPU_FP32
from jitloom.torch._ops.registry import COMPLEX_RULES, FUNCTIONS, F, attribute, function, operation
from jitloom.torch._tensor.dtypes import COMPLEX, as_dtype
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


# Rules


def _split(*operands: Any) -> list[tuple[Tensor, Tensor]]:
    """The parts of each operand, in their common dtype."""
    given = [x.item() if isinstance(x, np.generic) else x for x in operands]
    given = [creation.tensor(x) if isinstance(x, np.ndarray) else x for x in given]
    dtype = FUNCTIONS["result_type"](given[0], given[-1]).to_complex()
    tensors = [
        x.to(dtype) if isinstance(x, Tensor) else creation.filled((), x, dtype) for x in given
    ]
    return [x._parts for x in tensors]  # type: ignore[misc]


_DRIVER = ComplexDriver(record_all, _split, _from_parts)


def _rule(*names: str) -> Callable[[F], F]:
    def register(rule: F) -> F:
        COMPLEX_RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("linear")
def _linear(real_op: Callable[..., Tensor], input: Any, *args: Any, **keywords: Any) -> Tensor:
    """For each op that is declared `linear`. Its first operand may be a list of tensors."""
    if not isinstance(input, Tensor):
        parts: Any = zip(*[_split(each)[0] for each in input], strict=True)
    elif (dtype := keywords.pop("dtype", None)) is None:
        parts = _split(input)[0]
    elif not as_dtype(dtype).is_complex:
        return real_op(input.to(dtype), *args, dtype=dtype, **keywords)
    else:
        parts = input.to(dtype)._parts
    return _from_parts(*[real_op(part, *args, **keywords) for part in parts])


@_rule("__setitem__")
def _set(input: Tensor, subscript: Any, value: Any) -> None:
    if input._parts is None:
        raise DTypeError(f"Complex numbers cannot be written to a tensor of {input.dtype}.")
    for own, part in zip(input._parts, _split(input, value)[1], strict=True):
        own[subscript] = part.to(own.dtype)


@_rule("copy_", "fill_")
def _fill(input: Tensor, value: Any, non_blocking: bool = False) -> Tensor:
    _set(input, ..., value)
    return input


@_rule("where")
def _where(condition: Tensor, input: Any, other: Any) -> Tensor:
    return _DRIVER.map(lambda a, b: a.where(condition, b), input, other)


@_rule("masked_fill")
def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if input._parts is None:
        raise DTypeError(f"A complex number cannot be written to a tensor of {input.dtype}.")
    return _where(mask, value, input)


@_rule("add")
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _DRIVER.map(operator.add, input, other if alpha == 1 else other * alpha)


@_rule("sub")
def _sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _add(input, -other, alpha=alpha)


for _name in ("exp", "log", "sqrt", "sin", "cos"):
    _rule(_name)(_DRIVER.unary(getattr(complex_numbers, _name)))
_rule("mul")(_DRIVER.binary(complex_numbers.multiply))
_rule("div", "true_divide")(_DRIVER.binary(complex_numbers.divide))
_rule("matmul")(_DRIVER.binary(planar.matrix_product))


@_rule("pow")
def _pow(input: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent in range(5):
        result = creation.full_like(input, 1)
        for _ in range(int(exponent)):
            result = result * input
        return result
    return _DRIVER.apply(complex_numbers.power, input, exponent)


@_rule("einsum")
def _einsum(equation: str, *operands: Any) -> Any:
    """It is linear in each operand, so one at a time is split."""
    given = operands if isinstance(operands[0], Tensor) else operands[0]
    n = next(n for n, x in enumerate(given) if x._parts)
    a, b = (FUNCTIONS["einsum"](equation, *given[:n], x, *given[n + 1 :]) for x in given[n]._parts)
    return a + b * 1j


@_rule("norm")
def _norm(input: Tensor, *args: Any, dtype: Any = None, **keywords: Any) -> Tensor:
    return abs(input if dtype is None else input.to(dtype)).norm(*args, **keywords)


@_rule("eq")
def _eq(input: Any, other: Any) -> Tensor:
    (a, b), (c, d) = _split(input, other)
    return a.eq(c) & b.eq(d)


@_rule("isclose")
def _isclose(
    input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    close = input.eq(other) | (abs(input - other) <= abs(other) * rtol + atol)
    return close | (input.isnan() & other.isnan()) if equal_nan else close


_rule("ne")(lambda input, other: operator.invert(_eq(input, other)))
_rule("ldexp")(lambda input, other: input * 2.0**other)
_rule("square")(lambda input: input * input)
_rule("reciprocal")(lambda input: 1 / input)
_rule("sign")(lambda input: input / abs(input).masked_fill(input.eq(0), 1) * input.ne(0))
_rule("abs")(lambda input: input.real.hypot(input.imag))
_rule("isnan")(lambda input: input.real.isnan() | input.imag.isnan())
_rule("isinf")(lambda input: input.real.isinf() | input.imag.isinf())
_rule("isfinite")(lambda input: input.real.isfinite() & input.imag.isfinite())
