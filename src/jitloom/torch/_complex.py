"""Complex tensors: each is two real ones, and each op on them is a rule in terms of real ops.

The gradients of the two parts are then the parts of the gradient, which is PyTorch's convention.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.maths import complex_numbers
from jitloom.torch import _aliasing, _creation
from jitloom.torch._dtypes import COMPLEX
from jitloom.torch._publishing import (
    COMPLEX_RULES,
    FUNCTIONS,
    attribute,
    function,
    named,
    operation,
)
from jitloom.torch._recording import record_all, tensors_in
from jitloom.torch._tensor import Tensor

_from_parts = Tensor._from_parts


def _checked_parts(who: str, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    tensors_in(who, (a, b))
    if a.dtype is not b.dtype or a.is_complex() or a.dtype._engine not in COMPLEX:
        raise DTypeError(f"{who} takes two of float32 or float64, not {a.dtype} and {b.dtype}.")
    parts: tuple[Tensor, ...] = FUNCTIONS["broadcast_tensors"](a, b)
    return parts


def _complex(real: Tensor, imag: Tensor) -> Tensor:
    return _from_parts(*[part.clone() for part in _checked_parts("complex", real, imag)])


function()(named("complex", _complex))


@function()
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    return _from_parts(*record_all(complex_numbers.polar, *_checked_parts("polar", abs, angle)))


@function()
def view_as_complex(input: Tensor) -> Tensor:
    if input.shape[-1:] != (2,):
        raise ShapeError(f"view_as_complex needs a last axis of 2, not {list(input.shape)}.")
    _checked_parts("view_as_complex", input, input)
    result = _from_parts(*input.unbind(-1))
    result._layout, result._pairs = None, input
    return result


@function()
def view_as_real(input: Tensor) -> Any:
    if input._parts is None:
        raise DTypeError(f"view_as_real takes a complex tensor, but got {input.dtype}.")
    if input._pairs is not None:
        return input._pairs[...]
    pairs = FUNCTIONS["stack"](input._parts, -1)
    if not pairs.requires_grad and not any(map(_aliasing.has_aliases, input._parts)):
        for part, view in zip(input._parts, pairs.unbind(-1), strict=True):
            part.data = view  # so that each sees what is written to the other
    return pairs


@function()
def real(input: Tensor) -> Tensor:
    return input if input._parts is None else input._parts[0][...]


@function()
def imag(input: Tensor) -> Tensor:
    if input._parts is None:
        raise DTypeError(f"Only a complex tensor has imag, but this one is {input.dtype}.")
    return input._parts[1][...]


attribute("real", real)
attribute("imag", imag)


@operation("conj_physical")
def conj(input: Tensor) -> Tensor:
    """A copy, for a complex tensor."""
    return input if input._parts is None else _from_parts(input._parts[0].clone(), -input._parts[1])


@operation("resolve_neg")
def resolve_conj(input: Tensor) -> Tensor:
    return input


@operation()
def isreal(input: Tensor) -> Any:
    return input.new_ones(input.shape, dtype=bool) if input._parts is None else input.imag.eq(0)


@operation()
def angle(input: Tensor) -> Any:
    a, b = input._parts or (input, _creation.full_like(input, 0))
    return b.atan2(a if input._parts else a + 0)  # -0.0 + 0 is not negative


def _split(*operands: Any) -> list[tuple[Tensor, Tensor]]:
    """The parts of each operand, in their common dtype."""
    given = [x.item() if isinstance(x, np.generic) else x for x in operands]
    given = [_creation.tensor(x) if isinstance(x, np.ndarray) else x for x in given]
    dtype = FUNCTIONS["result_type"](given[0], given[-1]).to_complex()
    tensors = [
        x.to(dtype) if isinstance(x, Tensor) else _creation.filled((), x, dtype) for x in given
    ]
    return [x._parts for x in tensors]  # type: ignore[misc]


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        COMPLEX_RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _linear(name: str) -> None:
    """For an op that is linear in its first operand, which may be a list of tensors."""

    def rule(input: Any, *args: Any, **keywords: Any) -> Tensor:
        if isinstance(input, Tensor):
            parts: Any = _split(input)[0]
        else:
            parts = zip(*[_split(each)[0] for each in input], strict=True)
        if keywords.get("dtype") is not None:
            keywords["dtype"] = keywords["dtype"].to_real()
        real_op = FUNCTIONS.get(name) or getattr(Tensor, name)
        return _from_parts(*[real_op(part, *args, **keywords) for part in parts])

    _rule(name)(rule)


for _name in (
    "neg", "sum", "mean", "cumsum", "cat", "stack", "flip", "roll", "tile", "repeat", "tril",
    "triu", "diag_embed", "repeat_interleave", "index_select", "gather", "take", "__getitem__",
):  # fmt: skip
    _linear(_name)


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
    pairs = zip(*_split(input, other), strict=True)
    return _from_parts(*[a.where(condition, b) for a, b in pairs])


@_rule("masked_fill")
def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Any:
    if input._parts is None:
        raise DTypeError(f"A complex number cannot be written to a tensor of {input.dtype}.")
    return _where(mask, value, input)


@_rule("add")
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    (a, b), (c, d) = _split(input, other if alpha == 1 else other * alpha)
    return _from_parts(a + c, b + d)


@_rule("sub")
def _sub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return _add(input, -other, alpha=alpha)


def _by_formula(op: Any, *names: str) -> None:
    def rule(*operands: Any) -> Tensor:
        return _from_parts(
            *record_all(op, *[part for parts in _split(*operands) for part in parts])
        )

    _rule(*names)(rule)


_by_formula(complex_numbers.multiply, "mul")
_by_formula(complex_numbers.divide, "div", "true_divide")
_by_formula(complex_numbers.exp, "exp")
_by_formula(complex_numbers.log, "log")
_by_formula(complex_numbers.sqrt, "sqrt")


@_rule("pow")
def _pow(input: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in range(5):
        result = _creation.full_like(input, 1)
        for _ in range(int(exponent)):
            result = result * input
        return result
    base = _from_parts(*_split(input, exponent)[0])
    is_zero = base.eq(0)
    power = (base.masked_fill(is_zero, 1).log() * exponent).exp()
    return power.masked_fill(is_zero & (exponent != 0), 0)


@_rule("matmul")
def _matmul(input: Tensor, other: Tensor) -> Tensor:
    (a, b), (c, d) = _split(input, other)
    return _from_parts(a @ c - b @ d, a @ d + b @ c)


@_rule("einsum")
def _einsum(equation: str, *operands: Any) -> Any:
    """It is linear in each operand, so one at a time is split."""
    given = operands if isinstance(operands[0], Tensor) else operands[0]
    n = next(n for n, x in enumerate(given) if x._parts)
    a, b = (FUNCTIONS["einsum"](equation, *given[:n], x, *given[n + 1 :]) for x in given[n]._parts)
    return a + b * 1j


@_rule("abs")
def _abs(input: Tensor) -> Any:
    (a, b), is_zero = _split(input)[0], input.eq(0)
    return a.masked_fill(is_zero, 1).hypot(b).masked_fill(is_zero, 0)


@_rule("eq")
def _eq(input: Any, other: Any) -> Any:
    (a, b), (c, d) = _split(input, other)
    return a.eq(c) & b.eq(d)


@_rule("isclose")
def _isclose(
    input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    close = input.eq(other) | (abs(input - other) <= abs(other) * rtol + atol)
    return close | (input.isnan() & other.isnan()) if equal_nan else close


_rule("ne")(lambda input, other: ~_eq(input, other))
_rule("square")(lambda input: input * input)
_rule("reciprocal")(lambda input: 1 / input)
_rule("sign")(lambda input: input / abs(input).masked_fill(input.eq(0), 1))
_rule("sin")(lambda input: ((input * 1j).exp() - (input * -1j).exp()) * -0.5j)
_rule("cos")(lambda input: ((input * 1j).exp() + (input * -1j).exp()) * 0.5)
_rule("norm")(lambda input, *args, **keywords: abs(input).norm(*args, **keywords))
_rule("isnan")(lambda input: input.real.isnan() | input.imag.isnan())
_rule("isinf")(lambda input: input.real.isinf() | input.imag.isinf())
_rule("isfinite")(lambda input: input.real.isfinite() & input.imag.isfinite())
