"""Pointwise ops."""

from __future__ import annotations

from typing import Any, Unpack

from jitloom._engine.errors import DTypeError, JitloomError
from jitloom._engine.ir.composite import Attributes
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ops import activations, elementwise, special
from jitloom._engine.ops.checks import checked
from jitloom._engine.ops.elementwise import BINARY, UNARY
from jitloom._engine.tensor.base import TensorBase, apply
from jitloom._engine.tensor.layout import dense_like
from jitloom._engine.tensor.saved import saving
from jitloom.torch import return_types
from jitloom.torch._ops.autocast import CUDA_FP32, CUDA_PROMOTE
from jitloom.torch._ops.creation import check_fits, filled
from jitloom.torch._ops.queries import result_type
from jitloom.torch._ops.registry import Options, dispatched, function, method, operation
from jitloom.torch._tensor.dtypes import DEFAULT, finfo
from jitloom.torch._tensor.memory_formats import is_reordered, laid_out_by
from jitloom.torch._tensor.recording import Number, Op, Operand, laid_out_like, record, record_all
from jitloom.torch._tensor.tensor import Tensor


def pointwise(op: Op, *operands: Any, attributes: Attributes = ()) -> Tensor:
    result: Tensor = apply(Tensor, op, operands, attributes)
    if (
        DEFAULT.dtype._engine is not FLOAT32
        and result._stored.type.dtype is FLOAT32
        and not any(isinstance(x, Tensor) and x.is_floating_point() for x in operands)
    ):
        result = apply(Tensor, op, [*map(_in_default_dtype, operands)], attributes)
    made = result._storage.stored.type
    for x in operands:
        if isinstance(x, Tensor):
            own, layout = x._storage.stored.type, x._layout
            if own is made or own.shape == made.shape:
                if layout is None:
                    return result
                if 0 not in layout.strides:
                    result._layout = dense_like(layout)
                    return result
            return laid_out_by(result, *operands)
    return result


def _in_default_dtype(x: Any) -> Any:
    """Where no operand is a tensor of floats, the engine would choose float32."""
    if isinstance(x, Tensor):
        return x.to(DEFAULT.dtype)
    return filled((), x, DEFAULT.dtype) if isinstance(x, float) else x


def check_no_wrap(x: Any, *numbers: Any) -> None:
    """For integers that an op casts to the dtype of `x`."""
    if isinstance(x, Tensor) and x._stored.type.dtype.is_integer:
        for each in numbers:
            if type(each) is int:
                check_fits(each, x.dtype)


def _unary(
    op: Op, names: str = "", *, attributes: Attributes = (), **options: Unpack[Options]
) -> None:
    """`names` has the op's name and its aliases. By default it is the composite's."""

    def unary(input: Tensor) -> Tensor:
        return pointwise(op, input, attributes=attributes)

    name, *aliases = (names or op.name).split()
    in_place = not name.startswith(("is", "signbit"))
    operation(*aliases, name=name, in_place=in_place, **options)(unary)


for _name in ("sqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "logical_not"):
    _unary(UNARY[_name], _name)
for _name in ("exp", "expm1", "log", "log1p", "tan", "sinh", "cosh"):
    _unary(UNARY[_name], _name, autocast=CUDA_FP32)
for _name in ("sin", "cos"):
    _unary(UNARY[f"a{_name}"], f"a{_name} arc{_name}", autocast=CUDA_FP32)
for _name in ("tan", "sinh", "cosh", "tanh"):
    _unary(UNARY[f"a{_name}"], f"a{_name} arc{_name}")
for _kind in ("nan", "inf", "posinf", "neginf", "finite"):
    _unary(elementwise.classify, f"is{_kind}", attributes=(("kind", _kind),))
for _op in (special.erfc, activations.relu, activations.sigmoid):
    _unary(_op)
for _name in ("exp2", "sinc", "frac", "deg2rad", "rad2deg", "signbit"):
    _unary(getattr(elementwise, _name))
for _op in (special.erfinv, elementwise.log2, elementwise.log10, elementwise.rsqrt):
    _unary(_op, autocast=CUDA_FP32)
_unary(elementwise.reciprocal, autocast=CUDA_FP32)
_unary(UNARY["abs"], "abs absolute")
_unary(UNARY["neg"], "neg negative", linear=True)
_unary(UNARY["sign"], "sign sgn")
_unary(UNARY["trunc"], "trunc fix")
_unary(UNARY["invert"], "bitwise_not")


def _binary(
    op: Op,
    names: str = "",
    *,
    swapped: bool = False,
    attributes: Attributes = (),
    **options: Unpack[Options],
) -> None:
    def binary(input: Tensor, other: Operand) -> Tensor:
        if swapped:
            result = pointwise(op, other, input, attributes=attributes)
            if is_reordered(other) or is_reordered(input):
                result._layout = None  # the strides still follow `input` first
                return laid_out_by(result, input, other)
            return result
        return pointwise(op, input, other, attributes=attributes)

    name, *aliases = (names or op.name).split()
    options["pointwise"] = None if swapped or attributes else op
    operation(*aliases, name=name, in_place=True, **options)(binary)


def _is_float(x: Any) -> bool:
    return x._stored.type.dtype.is_float if isinstance(x, TensorBase) else isinstance(x, float)


def _bitwise(name: str) -> None:
    def bitwise(input: Tensor, other: Operand) -> Tensor:
        if _is_float(input) or _is_float(other):
            raise NotImplementedError(f"bitwise_{name} takes integers or booleans, not floats.")
        return pointwise(BINARY[name], input, other)

    operation(name=f"bitwise_{name}", in_place=True, takes_number=True)(bitwise)


_binary(BINARY["mul"], "mul multiply", takes_number=True)
_binary(BINARY["div"], "true_divide", takes_number=True)
_binary(BINARY["atan2"], "atan2 arctan2", autocast=CUDA_PROMOTE)
_binary(BINARY["eq"], "eq")
_binary(BINARY["ne"], "ne not_equal")
_binary(BINARY["lt"], "lt less")
_binary(BINARY["le"], "le less_equal")
_binary(BINARY["lt"], "gt greater", swapped=True)
_binary(BINARY["le"], "ge greater_equal", swapped=True)
_binary(BINARY["shl"], "bitwise_left_shift", takes_number=True)
_binary(BINARY["shr"], "bitwise_right_shift", takes_number=True)
_binary(elementwise.heaviside, "heaviside")
for _name in ("and", "or", "xor"):
    _bitwise(_name)
    _binary(BINARY[f"logical_{_name}"], f"logical_{_name}")
for _name in ("maximum", "minimum"):
    _binary(elementwise.min_or_max, _name, attributes=(("op", _name),))
    _binary(elementwise.fmin_or_fmax, f"f{_name[:3]}", attributes=(("op", _name),))
for _op in (elementwise.logaddexp, elementwise.logaddexp2, elementwise.copysign, elementwise.hypot):
    _binary(_op)
_binary(elementwise.xlogy, takes_number=True)


@operation(in_place=True)
def ldexp(input: Tensor, other: Operand) -> Tensor:
    result = pointwise(elementwise.ldexp, input, other)
    is_product = not _is_float(input) or (_is_float(other) and input.dtype._engine is FLOAT32)
    if is_product and isinstance(other, Tensor) and is_reordered(other):
        result._layout = None  # PyTorch multiplies by `2.0**other`, which is row-major
        return laid_out_by(result, input, other.contiguous())
    return result


def _divisibility(op: Op) -> None:
    def of_integers(input: Tensor, other: Tensor) -> Tensor:
        if not result_type(input, other)._engine.is_integer:
            raise NotImplementedError(f"{op.name} takes integers, not {result_type(input, other)}.")
        return pointwise(op, input, other)

    operation(name=op.name, in_place=True)(of_integers)


_divisibility(elementwise.gcd)
_divisibility(elementwise.lcm)


@operation(in_place=True)
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    if not (_is_float(input) or _is_float(other)):
        raise NotImplementedError(f"nextafter takes floats, but got {input.dtype}.")
    return pointwise(elementwise.nextafter, input, other)


@operation(exact_out=True)
def frexp(input: Tensor) -> Any:
    if not _is_float(input):
        raise DTypeError(f"frexp takes floats, but got {input.dtype}.")
    return return_types.frexp(
        [laid_out_like(x, input) for x in record_all(elementwise.frexp, input)]
    )


def _scaled_sum(input: Tensor, other: Operand, alpha: Number) -> Tensor:
    if isinstance(alpha, float) and not (_is_float(input) or _is_float(other)):
        raise DTypeError(f"For integers, alpha must be an integer too, but got {alpha}.")
    return pointwise(elementwise.add_scaled, input, other, alpha)


@operation(in_place=True, takes_number=True, scales=("alpha",), pointwise=BINARY["add"])
def add(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    if alpha == 1:
        return pointwise(BINARY["add"], input, other)
    return _scaled_sum(input, other, alpha)


@operation("subtract", in_place=True, takes_number=True, scales=("alpha",), pointwise=BINARY["sub"])
def sub(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    if alpha == 1:
        return pointwise(BINARY["sub"], input, other)
    return _scaled_sum(input, other, -alpha)


@function()
def rsub(input: Tensor, other: Any, *, alpha: Number = 1) -> Tensor:
    return sub(other, input, alpha=alpha)


def _dividing(op: Op, input: Any, other: Any) -> Tensor:
    if type(other) is int and other == 0 and not _is_float(input):
        raise JitloomError("ZeroDivisionError: integers cannot be divided by 0.")
    if isinstance(other, Tensor) and not (_is_float(input) or _is_float(other)):
        what = "ZeroDivisionError: a divisor of integers"
        other = record(checked, other, what=what, domain="other than 0")
    return pointwise(op, input, other)


@operation(in_place=True, takes_number=True)
def floor_divide(input: Tensor, other: Operand) -> Tensor:
    return _dividing(BINARY["floordiv"], input, other)


@operation(in_place=True, takes_number=True)
def remainder(input: Tensor, other: Operand) -> Tensor:
    return _dividing(BINARY["mod"], input, other)


@operation(in_place=True)
def fmod(input: Tensor, other: Operand) -> Tensor:
    return _dividing(elementwise.fmod, input, other)


@operation("divide", in_place=True, takes_number=True, pointwise=BINARY["div"])
def div(input: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return pointwise(BINARY["div"], input, other)
    rounded: dict[str, Op] = {"floor": BINARY["floordiv"], "trunc": elementwise.trunc_divide}
    if rounding_mode not in rounded:
        raise JitloomError(f"rounding_mode is None, 'floor' or 'trunc', not {rounding_mode!r}.")
    return _dividing(rounded[rounding_mode], input, other)


@operation(in_place=True, takes_number=True, autocast=CUDA_FP32)
def pow(input: Tensor, exponent: Operand) -> Tensor:
    if type(exponent) in (int, float) and isinstance(input, Tensor):
        if not _is_float(input):
            if type(exponent) is int and exponent < 0:
                raise DTypeError("Integers cannot be raised to a negative integer power.")
            check_no_wrap(input, exponent)
        elif exponent in (2, 3, 4, -1, -2):
            whole = (("exponent", int(exponent)),)
            return pointwise(elementwise.integer_power, input, attributes=whole)
        elif exponent in (0.5, -0.5):
            op = UNARY["sqrt"] if exponent > 0 else elementwise.rsqrt
            return saving("pow", pointwise(op, input), input)
    result = pointwise(BINARY["pow"], input, exponent)
    if not isinstance(input, Tensor):
        result._layout = None  # the powers of a number are row-major
    if isinstance(exponent, Tensor) and exponent.requires_grad:
        saving("pow", result, *[x for x in (input, exponent, result) if isinstance(x, Tensor)])
    return result


@operation(in_place=True, autocast=CUDA_FP32)
def square(input: Tensor) -> Tensor:
    return pow(input, 2)


def _widened(x: Tensor) -> Tensor:
    return x.cdouble() if x.is_complex() else x.double()


@operation(takes_number=True)
def float_power(input: Operand, exponent: Operand) -> Tensor:
    operands: Any = [_widened(x) if isinstance(x, Tensor) else x for x in (input, exponent)]
    return dispatched(pow)(*operands)


@operation()
def positive(input: Tensor) -> Tensor:
    return input


@operation(in_place=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    if decimals == 0:
        return pointwise(UNARY["rint"], input)
    if not _is_float(input):
        raise DTypeError(f"round takes decimals only for floats, but got {input.dtype}.")
    which = (("is_fraction", decimals > 0),)
    return pointwise(elementwise.round_to, input, 10.0 ** abs(decimals), attributes=which)


@operation("clip", in_place=True)
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise JitloomError("clamp needs at least one of min and max.")
    check_no_wrap(input, min, max)
    return laid_out_like(pointwise(elementwise.clamp, input, min, max), input)


@operation(in_place=True)
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    return clamp(input, min=min)


@operation(in_place=True)
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    return clamp(input, max=max)


@operation(in_place=True)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    return pointwise(elementwise.logit, input, None if eps is None or eps < 0 else eps)


@operation(in_place=True)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return pointwise(elementwise.lerp, input, end, weight)


@operation(in_place=True, scales=("value",), autocast=CUDA_PROMOTE)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    operands = input, tensor1, tensor2, value
    return pointwise(elementwise.add_product, *operands, attributes=(("op", "mul"),))


@operation(in_place=True, scales=("value",), autocast=CUDA_PROMOTE)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    operands = input, tensor1, tensor2, value
    return pointwise(elementwise.add_product, *operands, attributes=(("op", "div"),))


@operation(in_place=True)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not _is_float(input):
        return input.clone()
    limit = finfo(input.dtype).max
    greatest, least = limit if posinf is None else posinf, -limit if neginf is None else neginf
    return pointwise(elementwise.nan_to_num, input, nan or 0.0, greatest, least)


@operation()
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    if input.dtype is not other.dtype:
        raise DTypeError(f"isclose needs one dtype, but got {input.dtype} and {other.dtype}.")
    if rtol < 0 or atol < 0:
        raise JitloomError(f"isclose takes no negative tolerance, but got {rtol} and {atol}.")
    close = record(elementwise.isclose, input, other, rtol, atol, equal_nan=bool(equal_nan))
    return laid_out_by(close, input, other)


@operation()
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(input.isclose(other, rtol, atol, equal_nan).all())


@operation()
def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool(input.eq(other).all())


@function()
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if condition._stored.type.dtype.name not in ("bool", "uint8"):
        raise DTypeError(f"where takes a condition of booleans, but got {condition.dtype}.")
    check_no_wrap(input, other)
    check_no_wrap(other, input)
    return pointwise(elementwise.where, condition, input, other)


@method(name="where")
def _where(input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    result: Tensor = dispatched(where)(condition, input, other)
    return result
