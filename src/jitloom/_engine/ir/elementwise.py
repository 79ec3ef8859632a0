"""Element-wise primitives: each op's name, NumPy meaning, cost and gradient, in one table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, Scalar, promote
from jitloom._engine.ir.node import (
    ArrayType,
    Batches,
    Constant,
    Gradients,
    Node,
    Operand,
    Primitive,
)
from jitloom._engine.ir.sizes import SymbolicSize

OPS: dict[str, Elementwise] = {}

EXPENSIVE = 8
"""The cost, in additions, from which an op counts as expensive: that of a square root."""


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Primitive):
    """An op on equally shaped arrays of one dtype. Calling it promotes and broadcasts first."""

    name: str
    evaluate: Callable[..., Any]
    rule: Callable[..., Gradients] | None = None
    """From the gradient, the output and the arguments to the arguments' gradients."""
    takes: Literal["numbers", "floats", "integers", "anything"] = "numbers"
    compares: bool = False
    cost: int = 1

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    @property
    def on_booleans(self) -> str:
        return _ON_BOOLEANS.get(self.name, self.name)

    def gradient(self, grad: Node, out: Node, *args: Node) -> Gradients:
        return self.rule(grad, out, *args) if self.rule else ()

    def tangent(self, tangents: Gradients, out: Node, *args: Node) -> Node | None:
        """Its Jacobians are diagonal, so the reverse rule serves both ways."""
        if self is CAST or self.rule is None:
            return tangents[0] if self is CAST else None
        terms = [self.rule(t, out, *args)[n] for n, t in enumerate(tangents) if t is not None]
        present = [term for term in terms if term is not None]
        return reduce(ADD, present) if present else None

    def batched(self, batches: Batches, out: Node, *args: Node) -> Node:
        return reindex.along_leading_axes(self, batches, out, *args)

    def __call__(self, *operands: Operand) -> Node:
        nodes = [as_node(operand) for operand in operands]
        weak = all(node.type.weak for node in nodes)
        dtype = common_dtype(nodes)
        if self.takes == "floats" and not dtype.is_float:
            dtype = FLOAT64 if weak else FLOAT32
        op = OPS[self.on_booleans] if dtype is BOOL else self
        if (op.takes == "integers" and dtype.is_float) or (op.takes == "numbers" and dtype is BOOL):
            types = " and ".join(str(node.type) for node in nodes)
            raise DTypeError(f"{self.name} takes {op.takes}, but got {types}.", hint="Cast first.")
        if self.compares:
            nodes = [cast(node, dtype) for node in nodes]
        args = broadcast_together(self.name, [cast(node, dtype.working) for node in nodes])
        if self.compares:
            return Node(op, args, ArrayType(args[0].extents, BOOL, weak))
        result = Node(op, args, ArrayType(args[0].extents, dtype.working, weak))
        return result if dtype is dtype.working else cast(result, dtype)


_ON_BOOLEANS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


@dataclass(frozen=True)
class CheckIndex(Primitive):
    """Its first argument. The flush raises `IndexError` if the second is false anywhere.

    The message names `what` the value is, and the third argument as the size it had to fit.
    """

    what: str

    def batched(self, batches: Batches, out: Node, *args: Node) -> Node:
        return reindex.along_leading_axes(self, batches, out, *args)


def as_node(operand: Operand) -> Node:
    if isinstance(operand, Node):
        return operand
    if isinstance(operand, SymbolicSize):
        return Node(reindex.IndexValue(operand.expr), (), ArrayType((), INT64, weak=True))
    if operand is None:  # which NumPy would take for a NaN
        raise TypeError("An op got None where it needs an array or a number.")
    dtype = BOOL if isinstance(operand, bool) else INT64 if isinstance(operand, int) else FLOAT64
    return Node(Constant(operand), (), ArrayType((), dtype, weak=True))


def constant(value: Scalar, dtype: DType) -> Node:
    return Node(Constant(dtype.convert(value)), (), ArrayType((), dtype))


def full_like(x: Node, value: Scalar) -> Node:
    return reindex.broadcast_to(constant(value, x.dtype), x.extents)


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype is dtype and not x.type.weak:
        return x
    if isinstance(x.primitive, Constant) and not x.extents:
        return constant(x.primitive.value, dtype)
    return Node(CAST, (x,), ArrayType(x.extents, dtype))


def where(condition: Node, a: Operand, b: Operand) -> Node:
    choices = [as_node(a), as_node(b)]
    dtype = common_dtype(choices)
    weak = condition.type.weak and all(choice.type.weak for choice in choices)
    if dtype is FLOAT64 and not weak and all(choice.type.weak for choice in choices):
        dtype = FLOAT32
    args = broadcast_together("where", [cast(condition, BOOL), *(cast(c, dtype) for c in choices)])
    return Node(WHERE, args, ArrayType(args[0].extents, dtype, weak))


def check_index(x: Node, valid: Node, size: int, what: str) -> Node:
    args = broadcast_together(what, [x, valid, as_node(size)])
    return Node(CheckIndex(what), args, x.type)


def common_dtype(nodes: Sequence[Node]) -> DType:
    """PyTorch's rule: in width, Python numbers yield to 0-d arrays, and those to all others."""
    result: DType | None = None
    for tier in (
        [node.dtype for node in nodes if node.extents and not node.type.weak],
        [node.dtype for node in nodes if not node.extents and not node.type.weak],
    ):
        if tier and (result is None or reduce(promote, tier).category > result.category):
            result = reduce(promote, tier)
    numbers = reduce(promote, [node.dtype for node in nodes if node.type.weak], BOOL)
    if result is None:
        return numbers
    if numbers.category > result.category:
        return FLOAT32 if numbers.is_float else numbers
    return result


def broadcast_shapes(who: str, *shapes: Sequence[int]) -> tuple[int, ...]:
    result: list[int] = [1] * max(map(len, shapes))
    for shape in shapes:
        for position, extent in enumerate(shape, len(result) - len(shape)):
            if result[position] == 1:
                result[position] = extent
            elif extent != 1 and extent != result[position]:
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise ShapeError(f"{who} cannot broadcast shapes {listed} together.")
    return tuple(result)


def broadcast_together(who: str, nodes: Sequence[Node]) -> tuple[Node, ...]:
    if all(node.extents == nodes[0].extents for node in nodes):
        return tuple(nodes)
    shape = ArrayType(broadcast_shapes(who, *(node.shape for node in nodes)), BOOL).extents
    return tuple([reindex.broadcast_to(node, shape) for node in nodes])


def _smooth(
    name: str, evaluate: Callable[..., Any], slope: Callable[[Node, Node], Node]
) -> Elementwise:
    """A function of one float, whose `slope` is given in terms of input and output."""
    return Elementwise(
        name, evaluate, lambda g, y, x: (g * slope(x, y),), "floats", cost=2 * EXPENSIVE
    )


def _flat(grad: Node, out: Node, *args: Node) -> Gradients:
    return [full_like(arg, 0) for arg in args]


def _integer_power(x: Any, exponent: Any) -> Any:
    """A negative exponent gives the truncated value, where NumPy raises."""
    if x.dtype.kind != "i":
        return np.power(x, exponent)
    inverse = np.where(abs(x) == 1, np.where(exponent % 2, x, 1), 0)
    return np.where(exponent < 0, inverse, np.power(x, np.maximum(exponent, 0)))


def _power_gradient(g: Node, out: Node, x: Node, y: Node) -> Gradients:
    # The inner `where`s keep 0 * inf out of second derivatives.
    by_base = where(y.eq(0), 0, g * y * x ** where(y.eq(0), 0, y - 1))
    return by_base, g * out * LOG(where(x.eq(0) & (y >= 0), 1, x))


def _choice_gradient(first: Node, g: Node) -> Gradients:
    return where(first, g, 0), where(first, 0, g)


def _atan2_gradient(g: Node, out: Node, y: Node, x: Node) -> Gradients:
    square = x * x + y * y
    scale = where(square.eq(0), 0, g / where(square.eq(0), 1, square))
    return x * scale, -y * scale


def sign(x: Node) -> Node:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


_erf = np.vectorize(math.erf, otypes=[np.float64])

CAST = Elementwise("cast", lambda x: x, lambda g, out, x: (cast(g, x.dtype),), "anything")
WHERE = Elementwise(
    "where", np.where, lambda g, out, c, a, b: (None, *_choice_gradient(c, g)), "anything"
)

NEG = Elementwise("neg", np.negative, lambda g, out, x: (-g,))
ABS = Elementwise("abs", np.abs, lambda g, out, x: (g * sign(x),))
ADD = Elementwise("add", np.add, lambda g, out, a, b: (g, g))
SUB = Elementwise("sub", np.subtract, lambda g, out, a, b: (g, -g))
MUL = Elementwise("mul", np.multiply, lambda g, out, a, b: (g * b, g * a))
DIV = Elementwise("div", np.divide, lambda g, out, a, b: (g / b, -g * out / b), "floats", cost=4)
FLOORDIV = Elementwise("floordiv", np.floor_divide, _flat, cost=2 * EXPENSIVE)
MOD = Elementwise("mod", np.mod, lambda g, out, a, b: (g, -g * (a // b)), cost=2 * EXPENSIVE)
POW = Elementwise("pow", _integer_power, _power_gradient, cost=4 * EXPENSIVE)
ATAN2 = Elementwise("atan2", np.arctan2, _atan2_gradient, "floats", cost=4 * EXPENSIVE)
# At a tie, the second argument gets the gradient.
MAXIMUM = Elementwise("maximum", np.maximum, lambda g, out, a, b: _choice_gradient(a > b, g))
MINIMUM = Elementwise("minimum", np.minimum, lambda g, out, a, b: _choice_gradient(a < b, g))

FLOOR = Elementwise("floor", np.floor, _flat, "floats")
CEIL = Elementwise("ceil", np.ceil, _flat, "floats")
TRUNC = Elementwise("trunc", np.trunc, _flat, "floats")
RINT = Elementwise("rint", np.rint, _flat, "floats")

SQRT = Elementwise("sqrt", np.sqrt, lambda g, y, x: (g / (2 * y),), "floats", cost=EXPENSIVE)
EXP = _smooth("exp", np.exp, lambda x, y: y)
EXPM1 = _smooth("expm1", np.expm1, lambda x, y: y + 1)
LOG = _smooth("log", np.log, lambda x, y: 1 / x)
LOG1P = _smooth("log1p", np.log1p, lambda x, y: 1 / (1 + x))
SIN = _smooth("sin", np.sin, lambda x, y: OPS["cos"](x))
COS = _smooth("cos", np.cos, lambda x, y: -SIN(x))
TAN = _smooth("tan", np.tan, lambda x, y: 1 + y * y)
ASIN = _smooth("asin", np.arcsin, lambda x, y: 1 / SQRT(1 - x * x))
ACOS = _smooth("acos", np.arccos, lambda x, y: -1 / SQRT(1 - x * x))
ATAN = _smooth("atan", np.arctan, lambda x, y: 1 / (1 + x * x))
SINH = _smooth("sinh", np.sinh, lambda x, y: OPS["cosh"](x))
COSH = _smooth("cosh", np.cosh, lambda x, y: SINH(x))
TANH = _smooth("tanh", np.tanh, lambda x, y: 1 - y * y)
ASINH = _smooth("asinh", np.arcsinh, lambda x, y: 1 / SQRT(x * x + 1))
ACOSH = _smooth("acosh", np.arccosh, lambda x, y: 1 / SQRT(x * x - 1))
ATANH = _smooth("atanh", np.arctanh, lambda x, y: 1 / (1 - x * x))
ERF = _smooth("erf", _erf, lambda x, y: EXP(-x * x) * (2 / math.sqrt(math.pi)))

INVERT = Elementwise("invert", np.invert, takes="integers")
AND = Elementwise("and", np.bitwise_and, takes="integers")
OR = Elementwise("or", np.bitwise_or, takes="integers")
XOR = Elementwise("xor", np.bitwise_xor, takes="integers")
SHL = Elementwise("shl", np.left_shift, takes="integers")
SHR = Elementwise("shr", np.right_shift, takes="integers")

LT = Elementwise("lt", np.less, takes="anything", compares=True)
LE = Elementwise("le", np.less_equal, takes="anything", compares=True)
EQ = Elementwise("eq", np.equal, takes="anything", compares=True)
NE = Elementwise("ne", np.not_equal, takes="anything", compares=True)

# Broadcasting is a reindex, whose gradient is element-wise.
from jitloom._engine.ir import reindex  # noqa: E402
