"""Products of arrays: einsum, matmul, linear, tensordot and others.

Each is written as a sum of products, or a chain of those with two operands, which the compiler
recognises as contractions.
"""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations
from string import ascii_letters
from typing import NamedTuple

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import DType, promote
from jitloom._engine.ir.elementwise import as_node, broadcast_shapes, where
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, broadcast_to, reduce, reindex, reshape
from jitloom._engine.ops.checks import axes_of, axis_of, check_parameter
from jitloom._engine.ops.elementwise import in_working_precision, rounded_once
from jitloom._engine.ops.manipulation import roll
from jitloom._engine.ops.traits import SAME, low_precision, saves

Labels = tuple[str, ...]
"""Letters; the axes under an ellipsis are numbered from the last."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Operand(NamedTuple):
    x: Node
    labels: Labels


def _labels(equation: str, term: str, hidden: int) -> Labels:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ValueError(f"einsum cannot read {term!r} in {equation!r}; use letters and one '...'.")
    numbered = map(str, reversed(range(hidden if match[2] else 0)))
    return (*match[1], *numbered, *match[3])


def parse_equation(equation: str, shapes: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    """The labels of each operand's axes, and those of the result's."""
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ValueError(f"einsum got {len(shapes)} operands for the equation {equation!r}.")
    inputs, most_hidden = [], 0
    for term, shape in zip(terms, shapes, strict=True):
        hidden = len(shape) - len(_labels(equation, term, 0))
        if hidden < 0 or (hidden and "..." not in term and (term or shape != (1,))):
            raise ShapeError(f"einsum got shape {list(shape)} for {term!r} in {equation!r}.")
        inputs.append(_labels(equation, term, hidden))
        most_hidden = max(most_hidden, hidden if term else 0)
    uses = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(k for k, n in uses.items() if n == 1 and k.isalpha()))
    output = _labels(equation, right, most_hidden)
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise ValueError(f"The output of {equation!r} repeats a letter or has one of its own.")
    return inputs, output


def _extents(equation: str, factors: Sequence[_Operand]) -> dict[str, int]:
    """An extent of 1 broadcasts between operands, but not within one."""
    extents: dict[str, int] = {}
    for x, labels in factors:
        own: dict[str, int] = {}
        for label, extent in zip(labels, x.shape, strict=True):
            known = extents.get(label, 1)
            fits = known == 1 or extent == 1 or known == extent
            if own.setdefault(label, extent) != extent or not fits:
                shapes = ", ".join(str(list(factor.x.shape)) for factor in factors)
                raise ShapeError(f"einsum cannot match shapes {shapes} to {equation!r}.")
            extents[label] = extent if known == 1 else known
    return extents


def _contract(factors: Sequence[_Operand], kept: Labels, extents: dict[str, int]) -> _Operand:
    """The product of `factors`, summed over every label but those `kept`."""
    labels = list(dict.fromkeys([*kept, *(label for each in factors for label in each.labels)]))
    space = axes_over(*(extents[label] for label in labels))
    axis = dict(zip(labels, space, strict=True))
    spread = [reindex(x, space, [axis[k] for k in own], in_bounds=True) for x, own in factors]
    product = functools.reduce(Node.__mul__, spread)
    return _Operand(reduce("add", product, range(len(kept), len(labels))), kept)


def _needed(factors: Sequence[_Operand], chosen: Collection[int], output: Labels) -> Labels:
    """The labels of the `chosen` factors that the others or the output still use."""
    others = [label for n, each in enumerate(factors) if n not in chosen for label in each.labels]
    own = {label for n in chosen for label in factors[n].labels}
    return tuple(label for label in dict.fromkeys([*output, *others]) if label in own)


def einstein_sum(equation: str, operands: Sequence[Node]) -> Node:
    inputs, output = parse_equation(equation, [x.shape for x in operands])
    dtype = functools.reduce(promote, [x.dtype for x in operands])
    factors = [
        _Operand((x if labels else reshape(x, ())).cast(dtype).cast(dtype.working), labels)
        for x, labels in zip(operands, inputs, strict=True)
    ]
    extents = _extents(equation, factors)
    for n, factor in enumerate(factors):
        needed = _needed(factors, [n], output)
        if len(needed) < len(factor.labels):  # a sum or a diagonal that involves no other
            factors[n] = _contract([factor], needed, extents)

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(extents[k] for k in sorted({k for n in pair for k in factors[n].labels}))

    while len(factors) > 2:
        pair = min(combinations(range(len(factors)), 2), key=cost)
        joined = _contract([factors[n] for n in pair], _needed(factors, pair, output), extents)
        factors = [joined, *(each for n, each in enumerate(factors) if n not in pair)]
    return _contract(factors, output, extents).x.cast(dtype)


@saves(SAME, reshapes=True)
@low_precision()
@composite
def matmul(a: Node, b: Node) -> Node:
    """As in NumPy: leading axes broadcast, and a vector stands for a row or a column."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(
            f"matmul cannot multiply shapes {list(a.shape)} and {list(b.shape)}: "
            "the inner extents differ."
        )
    try:
        leading = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    except ShapeError:
        raise ShapeError(
            f"matmul cannot broadcast the leading axes of {list(a.shape)} and {list(b.shape)}."
        ) from None
    a, b, dtype = in_working_precision(a, b)
    columns = b.shape[-1:] if b.ndim > 1 else ()
    space = axes_over(*leading, *a.shape[-2:-1], *columns, a.shape[-1])
    batch, k = space[: len(leading)], space[-1]
    row, column = space[len(leading) :][: a.ndim > 1], space[-2:-1][: b.ndim > 1]
    left = reindex(a, space, (*batch, *row, k)[-a.ndim :], in_bounds=True)
    right = reindex(b, space, (*batch, k, *column)[-b.ndim :], in_bounds=True)
    return reduce("add", left * right, [len(space) - 1]).cast(dtype)


def add_bias(total: Node, bias: Node | None, dtype: DType) -> Node:
    """`total` is in working precision, so the bias may still bring it into the range of `dtype`."""
    if bias is not None and bias.dtype.category > dtype.category:
        raise DTypeError(f"A bias of {bias.dtype} cannot be added to a product of {dtype}.")
    return (total if bias is None else total + bias).cast(dtype)


@saves(SAME)
@composite
def addmm(
    addend: Node,
    a: Node,
    b: Node,
    beta: Node | None,
    alpha: Node | None,
    *,
    ignores_addend: bool,
    sums_batch: bool,
) -> Node:
    """`addend * beta + a @ b * alpha`, where an absent scale is 1."""
    a, b, dtype = in_working_precision(a, b)
    dtype = promote(dtype, addend.dtype)
    total = reduce("add", matmul(a, b), [0] if sums_batch else [])
    total, addend = total.cast(dtype.working), broadcast_to(addend.cast(dtype.working), total.shape)
    total = total if alpha is None else total * alpha.cast(total.dtype)
    if ignores_addend:  # its NaNs too, but it still gets a gradient, of zeros
        return where(as_node(True), total, addend).cast(dtype)
    return add_bias(total, addend if beta is None else addend * beta.cast(total.dtype), dtype)


@saves(SAME, reshapes=True, as_views=(1,))
@low_precision()
@composite
def linear(x: Node, weight: Node, bias: Node | None) -> Node:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear has a weight of shape {list(weight.shape)}, [outputs, inputs], "
            f"but the input has shape {list(x.shape)}."
        )
    check_parameter("linear", "bias", bias, weight.shape[:1])
    x, weight, dtype = in_working_precision(x, weight)
    *batch, feature, k = space = axes_over(*x.shape[:-1], *weight.shape)
    inputs = reindex(x, space, (*batch, k), in_bounds=True)
    weights = reindex(weight, space, (feature, k), in_bounds=True)
    y = reduce("add", inputs * weights, [len(space) - 1])
    return add_bias(y, bias, dtype)


@saves(SAME, reshapes=True, as_views=(0, 1))
@low_precision()
@composite
def einsum(*operands: Node, equation: str) -> Node:
    return einstein_sum(equation, operands)


@composite
def kron(a: Node, b: Node) -> Node:
    rank = max(a.ndim, b.ndim)
    outer, inner = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = reshape(a, [n for extent in outer for n in (extent, 1)])
    within = reshape(b, [n for extent in inner for n in (1, extent)])
    return reshape(blocks * within, [m * n for m, n in zip(outer, inner, strict=True)])


@saves(SAME, reshapes=True)
@low_precision()
@composite
def tensordot(a: Node, b: Node, *, axes: int | tuple[tuple[int, ...], tuple[int, ...]]) -> Node:
    """Sum over pairs of axes. A count pairs the last axes of `a` with the first of `b`."""
    shapes = f"shapes {list(a.shape)} and {list(b.shape)}"
    if isinstance(axes, int):
        if not 0 <= axes <= min(a.ndim, b.ndim):
            raise ShapeError(f"tensordot cannot sum over {axes} axes of {shapes}.")
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    first, second = axes_of("tensordot", a, axes[0]), axes_of("tensordot", b, axes[1])
    extents = [(a.shape[i], b.shape[j]) for i, j in zip(first, second, strict=False)]
    if len(first) != len(second) or any(m != n and 1 not in (m, n) for m, n in extents):
        raise ShapeError(
            f"tensordot cannot pair axes {list(first)} and {list(second)} of {shapes}."
        )
    left = ascii_letters[: a.ndim]
    summed = {j: left[i] for i, j in zip(first, second, strict=True)}
    right = "".join(summed.get(j, ascii_letters[a.ndim + j]) for j in range(b.ndim))
    kept = "".join(label for label in left + right if label not in summed.values())
    return einstein_sum(f"{left},{right}->{kept}", [a, b])


@saves(SAME, reshapes=True)
@low_precision(is_contraction=False)
@composite
def bilinear(x: Node, y: Node, weight: Node, bias: Node | None) -> Node:
    """out[..., o] = x[...] @ weight[o] @ y[...] + bias[o]."""
    if x.shape[:-1] != y.shape[:-1] or weight.shape[1:] != (*x.shape[-1:], *y.shape[-1:]):
        raise ShapeError(
            f"bilinear has a weight of shape {list(weight.shape)}, [outputs, inputs, inputs], "
            f"but the inputs have shapes {list(x.shape)} and {list(y.shape)}."
        )
    check_parameter("bilinear", "bias", bias, weight.shape[:1])
    x, weight, dtype = in_working_precision(x, weight)
    total = einstein_sum("...oj,...j->...o", [einstein_sum("...i,oij->...oj", [x, weight]), y])
    return add_bias(total, bias, promote(dtype, y.dtype))


@composite
@rounded_once
def cross(a: Node, b: Node, *, axis: int) -> Node:
    axis = axis_of("cross", a, axis)
    if a.ndim != b.ndim or a.shape[axis] != 3 or b.shape[axis] != 3:
        raise ShapeError(
            f"cross needs extent 3 on axis {axis}, but got {list(a.shape)} and {list(b.shape)}."
        )
    rolled = functools.partial(roll, axis=axis)
    return rolled(a, shift=2) * rolled(b, shift=1) - rolled(a, shift=1) * rolled(b, shift=2)
