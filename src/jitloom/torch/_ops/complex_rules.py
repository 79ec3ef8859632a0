"""What the other ops do with complex operands.

An op that reads one raises `ComplexOperandError`. The registry then calls the op's rule, which
computes on the parts. Most ops are of a kind that has one rule: linear, multilinear, logical or
analytic. The gradients of the parts are the parts of the gradient, so no rule needs its own.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError
from jitloom._engine.ir.composite import Composite
from jitloom._engine.layers.complex_arrays import ComplexDriver
from jitloom._engine.ops import complex_numbers, complex_reductions, planar
from jitloom._engine.ops.reductions import safe_sqrt
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._ops import creation, pointwise
from jitloom.torch._ops.registry import COMPLEX_RULES, FUNCTIONS, F
from jitloom.torch._tensor.dtypes import as_dtype, common_dtype
from jitloom.torch._tensor.memory_formats import laid_out_by
from jitloom.torch._tensor.recording import (
    Dims,
    axes_in,
    axis_in,
    record,
    record_all,
    record_complex,
)
from jitloom.torch._tensor.tensor import Tensor

_from_parts = Tensor._from_parts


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


def _pointwise(op: Composite[..., Any]) -> Callable[..., Tensor]:
    def rule(input: Any, other: Any = None) -> Tensor:
        operands = (input,) if other is None else (input, other)
        return laid_out_by(_DRIVER.apply(op, *operands), *operands)

    return rule


def _is_complex(x: Any) -> bool:
    return x._parts is not None if isinstance(x, Tensor) else isinstance(x, complex)


# Linear ops


@_rule("linear")
def _linear(
    real_op: Callable[..., Tensor], input: Any = None, *args: Any, **keywords: Any
) -> Tensor:
    """For each op that is declared `linear`. Its first operand may be a list of tensors."""
    input = keywords.pop("tensors", input)
    if not isinstance(input, Tensor):
        parts: Any = zip(*[_split(each)[0] for each in input], strict=True)
    elif (dtype := keywords.pop("dtype", None)) is None:
        parts = _split(input)[0]
    elif not as_dtype(dtype).is_complex:
        return real_op(input.to(dtype), *args, dtype=dtype, **keywords)
    else:
        parts = input.to(dtype)._parts
    return _from_parts(*[real_op(part, *args, **keywords) for part in parts])


def _updating(name: str, *sources: str) -> Callable[..., Tensor]:
    """For an op that puts or adds one of `sources` into `input`, and so is linear in the two."""

    def rule(*args: Any, **keywords: Any) -> Tensor:
        given = signature(FUNCTIONS[name]).bind(*args, **keywords).arguments
        key = next(each for each in sources if given.get(each) is not None)
        input, source = given.pop("input"), given.pop(key)
        if input._parts is None or not (key == "value" or _has_dtype(source, input.dtype)):
            kind = getattr(source, "dtype", "complex numbers")
            raise DTypeError(f"{name} cannot put values of {kind} into {input.dtype}.")
        if given.get("reduce") == "multiply":
            raise unsupported(f"{name} with reduce='multiply' for complex tensors")
        if (alpha := given.pop("alpha", 1)) != 1:
            source = source * alpha
        shares = _split(source)[0] if isinstance(source, Tensor) else (source.real, source.imag)
        pairs = zip(input._parts, shares, strict=True)
        return _from_parts(*[FUNCTIONS[name](x, **given, **{key: share}) for x, share in pairs])

    return _rule(name)(rule)


def _has_dtype(x: Any, dtype: Any) -> bool:
    return not isinstance(x, Tensor) or x.dtype is dtype


for _name in ("index_add", "index_copy", "put", "masked_scatter"):
    _updating(_name, "source")
for _name in ("fill", "index_fill"):
    _updating(_name, "value")
_updating("index_put", "values")
_updating("scatter", "src", "value")
_updating("scatter_add", "src")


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


_rule("rsub")(lambda input, other, *, alpha=1: _sub(other, input, alpha=alpha))


# Products


def _multilinear(name: str) -> Callable[..., Tensor]:
    """For an op that is linear in each of its operands, which can be split one at a time."""

    def rule(*args: Any, **keywords: Any) -> Tensor:
        given: dict[Any, Any] = dict(enumerate(args)) | keywords
        key = next(key for key, x in given.items() if _is_complex(x))

        def of_part(part: Any) -> Any:
            others = given | {key: part}
            by_position = [others.pop(n) for n in range(len(args))]
            return FUNCTIONS[name](*by_position, **others)

        a, b = of_part(given[key].real), of_part(given[key].imag)
        if a._parts is None:
            return _from_parts(a, b)
        return _from_parts(a.real - b.imag, a.imag + b.real)

    return rule


for _name in ("kron", "tensordot", "cross", "trapezoid", "cumulative_trapezoid"):
    _rule(_name)(_multilinear(_name))
_rule("mul")(_pointwise(complex_numbers.multiply))
_rule("div", "true_divide")(_pointwise(complex_numbers.divide))
_rule("matmul")(_DRIVER.binary(planar.matrix_product))


def _adding(combine: Callable[[Any, Any], Any]) -> Callable[..., Tensor]:
    def rule(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Any:
        operands = input, tensor1, tensor2
        tiers = ([x.dtype for x in operands if bool(x.ndim) == has_axes] for has_axes in (1, 0))
        widened = tensor1.to(common_dtype(*tiers))  # so that scaling it rounds no sooner
        return input + combine(widened * value, tensor2)

    return rule


_rule("addcmul")(_adding(operator.mul))
_rule("addcdiv")(_adding(operator.truediv))


@_rule("einsum")
def _einsum(equation: Any, *operands: Any) -> Tensor:
    is_listed = len(operands) == 1 and isinstance(equation, str) and not _is_complex(operands[0])
    return _multilinear("einsum")(equation, *(operands[0] if is_listed else operands))


@_rule("lerp")
def _lerp(input: Any, end: Any, weight: Any) -> Tensor:
    """From the nearer end, so that both ends are exact."""
    gap = end - input
    is_near = creation.as_tensor(abs(weight) < 0.5, device=gap.device)
    return _where(is_near, input + gap * weight, end - gap * (1 - weight))


# Analytic functions


_ANALYTIC = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid sinc "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
for _name in _ANALYTIC.split():
    _rule(_name)(_pointwise(getattr(complex_numbers, _name)))
_rule("logaddexp")(_pointwise(complex_numbers.logaddexp))
_rule("ldexp")(lambda input, other: input * 2.0**other)
_rule("square")(lambda input: input * input)
_rule("reciprocal")(lambda input: 1 / input)


@_rule("pow")
def _pow(input: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent in range(5):
        result = creation.full_like(input, 1)
        for _ in range(int(exponent)):
            result = result * input
        return result
    return _pointwise(complex_numbers.power)(input, exponent)


# Reductions


def _reduced(op: Composite[..., Any], x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    return record_complex(op, x, axes=axes_in(op.name, x, dim), keepdims=bool(keepdim))


def _scanned(op: Composite[..., Any], x: Tensor, dim: int) -> Tensor:
    axis = axis_in(op.name, x, dim)
    return record_complex(op, x, axis=axis) if x.ndim else x.clone()


@_rule("prod")
def _prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x = input.to(dtype or input.dtype)
    if x._parts is None:
        return x.prod(dim, keepdim, dtype=dtype)
    return _reduced(complex_reductions.prod, x, dim, keepdim)


@_rule("cumprod")
def _cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return _scanned(complex_reductions.cumprod, input.to(dtype or input.dtype), dim)


@_rule("logsumexp")
def _logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    return _reduced(complex_reductions.logsumexp, input, dim, keepdim)


_rule("logcumsumexp")(lambda input, dim: _scanned(complex_reductions.logcumsumexp, input, dim))
_SAFE_SQRT = Composite(safe_sqrt)


@_rule("var")
def _var(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
    return input.real.var(*args, **keywords) + input.imag.var(*args, **keywords)


@_rule("std")
def _std(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
    return record(_SAFE_SQRT, _var(input, *args, **keywords))


@_rule("renorm")
def _renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    sizes = abs(input)
    sizes.renorm(p, dim, maxnorm)  # for its checks
    others = [n for n in range(input.ndim) if n != axis_in("renorm", input, dim)]
    length = sizes.norm(p, others, keepdim=True)
    return input * (maxnorm / (length + 1e-7)).where(length > maxnorm, 1)


@_rule("norm")
def _norm(input: Tensor, *args: Any, dtype: Any = None, **keywords: Any) -> Tensor:
    return abs(input if dtype is None else input.to(dtype)).norm(*args, **keywords)


# Comparisons and logic


def _logical(name: str) -> Callable[..., Any]:
    """For an op that asks of each element only whether it is zero."""

    def truth(x: Any) -> Any:
        return x != 0 if _is_complex(x) else x

    def rule(*args: Any, **keywords: Any) -> Any:
        return FUNCTIONS[name](*map(truth, args), **{k: truth(x) for k, x in keywords.items()})

    return rule


_LOGICAL = "logical_not logical_and logical_or logical_xor all any nonzero nonzero_static"
for _name in _LOGICAL.split():
    _rule(_name)(_logical(_name))


@_rule("eq")
def _eq(input: Any, other: Any) -> Tensor:
    (a, b), (c, d) = _split(input, other)
    return a.eq(c) & b.eq(d)


@_rule("isclose")
def _isclose(
    input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    gap = abs(input - other)
    close = input.eq(other) | (gap.isfinite() & (gap <= abs(other) * rtol + atol))
    return close | (input.isnan() & other.isnan()) if equal_nan else close


_rule("ne")(lambda input, other: operator.invert(_eq(input, other)))
_rule("sign")(lambda input: input / abs(input).masked_fill(input.eq(0), 1) * input.ne(0))
_rule("abs")(lambda input: input.real.hypot(input.imag))
_rule("nan_to_num")(partial(_linear, pointwise.nan_to_num))
_rule("isnan")(lambda input: input.real.isnan() | input.imag.isnan())
_rule("isinf")(lambda input: input.real.isinf() | input.imag.isinf())
_rule("isfinite")(lambda input: input.real.isfinite() & input.imag.isfinite())
