"""Weights that are stored as integers, with a scale for each group of 32 along a row.

`codes` is int8, or uint8 with two codes in a byte; docs/quantization.md has the format. All of this
is ordinary array code, in which the compiler finds the factors `cast(code) * scale`.
"""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.call import as_view
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BFLOAT16, FLOAT32, INT8, UINT8
from jitloom._engine.ir.elementwise import MAXIMUM, MINIMUM, RINT, where
from jitloom._engine.ir.node import Gradients, Node
from jitloom._engine.ir.reindex import axes_over, index, reduce, reindex, reshape
from jitloom._engine.ops.products import linear
from jitloom._engine.ops.traits import SAME, low_precision, saves

GROUP = 32
HALF = GROUP // 2
CANDIDATES = 16
"""The scales that are tried for each group."""
SMALLEST = 2.0**-126
"""The scale of a group of zeros."""


def _with_width(x: Node, width: int) -> Node:
    """Its last axis cut short, or padded with zeros."""
    if x.shape[-1] == width:
        return x
    space = axes_over(*x.shape[:-1], width)
    return reindex(x, space, space)


def _in_groups(x: Node, groups: int | None = None) -> Node:
    """Given their number, a width that varies is still known to be a multiple of a group."""
    groups = (x.shape[-1] + GROUP - 1) // GROUP if groups is None else groups
    return reshape(_with_width(x, groups * GROUP), (*x.shape[:-1], groups, GROUP))


def _in_rows(groups: Node) -> Node:
    return reshape(groups, (*groups.shape[:-2], groups.shape[-2] * groups.shape[-1]))


def _over_last(op: str, x: Node) -> Node:
    return reduce(op, x, [x.ndim - 1], keepdims=True)


def _codes(x: Node, scales: Node, bits: int) -> Node:
    limit = 1 << bits - 1
    return MINIMUM(MAXIMUM(RINT(x / where(scales.eq(0), 1, scales)), -limit), limit - 1)


def _best_scales(groups: Node, bits: int) -> Node:
    """Of the scales that take a group's extreme to about the lowest code, that of least error."""
    greatest, least = _over_last("maximum", groups), _over_last("minimum", groups)
    extreme = where(greatest > -least, greatest, least)
    row, group, candidate, element = space = axes_over(*groups.shape[:2], CANDIDATES, GROUP)
    steps = index(space[:3], candidate, FLOAT32) / CANDIDATES
    # With few codes it may pay to clip the extreme. With many, each scale just rounds differently.
    lowest = -(6.75 + 2 * steps) if bits == 4 else -(128 - 8 * steps)
    scales = (extreme / lowest).cast(BFLOAT16).cast(FLOAT32)
    tried = reindex(scales, space, (row, group, candidate))
    x = reindex(groups, space, (row, group, element))
    unit = MAXIMUM(abs(reindex(extreme, space, (row, group, 0))), SMALLEST)
    error = (_codes(x, tried, bits) * tried - x) / unit
    errors = reduce("add", error * error, [3])
    # A group that is not finite has NaNs for errors, and so gets one for a scale.
    excess = errors - _over_last("minimum", errors)
    size = _over_last("maximum", where(excess > 0, 0, abs(scales) + excess))
    return where(extreme > 0, -size, size)


@composite
def quantize(weight: Node, *, bits: int) -> tuple[Node, Node]:
    """The codes and the scales of a matrix."""
    groups = _in_groups(weight.cast(FLOAT32))
    scales = _best_scales(groups, bits)
    codes = _codes(groups, scales, bits)
    codes = where(codes.eq(codes), codes, 0)
    if bits == 8:
        packed = codes.cast(INT8)
    else:
        *group, byte = space = axes_over(*groups.shape[:2], HALF)
        low, high = (reindex(codes, space, (*group, byte + start)) + 8 for start in (0, HALF))
        packed = (low + 16 * high).cast(UINT8)
    return _in_rows(packed), _in_rows(scales).cast(BFLOAT16)


def _decoded(codes: Node, scales: Node) -> Node:
    """The float32 matrix, with the zeros that fill its last groups."""
    rows, groups = scales.shape
    width = HALF if codes.dtype is UINT8 else GROUP
    if codes.dtype not in (INT8, UINT8) or codes.shape != (rows, groups * width):
        raise ShapeError(f"Codes of {codes.type} do not go with scales of {scales.type}.")
    row, group, half, byte = space = axes_over(rows, groups, GROUP // width, width)
    values = reindex(codes, space, (row, group * width + byte), in_bounds=True)
    if codes.dtype is UINT8:
        shifts = reindex(index(axes_over(2), axes_over(2)[0] * 4, UINT8), space, [half])
        values = (values >> shifts & 15).cast(INT8) - 8
    scaled = values.cast(FLOAT32) * reindex(scales, space, (row, group)).cast(FLOAT32)
    return reshape(scaled, (rows, groups * GROUP))


@as_view
@composite(sizes=("shape",))
def dequantize(
    codes: Node, scales: Node, like: Node | None, *, shape: tuple[int, ...], is_transposed: bool
) -> Node:
    """The array of `shape` whose rows they hold, or the matrix whose columns they hold."""
    matrix = _decoded(codes, scales).cast(FLOAT32 if like is None else like.dtype)
    if not is_transposed:
        return reshape(_with_width(matrix, shape[-1]), shape)
    space = axes_over(*shape)
    return reindex(_with_width(matrix, shape[0]), space, space[::-1], in_bounds=True)


@composite
def _rounded_groups(groups: Node) -> Node:
    """Each at the nearest of 255 levels. One that is not finite becomes NaNs."""
    scales = MAXIMUM(_over_last("maximum", abs(groups)) / 127, SMALLEST)
    return RINT(groups / scales).cast(INT8).cast(groups.dtype) * scales


@_rounded_groups.gradient
def _(grad: Node, out: Node, groups: Node) -> Gradients:
    return (grad,)  # the straight-through estimator


def _rounded(x: Node, codes: Node, scales: Node) -> Node:
    """Padded like the weight. Beside int8 codes this is the larger error, so its groups are 16."""
    groups = _in_groups(x, scales.shape[1])
    if codes.dtype is INT8:
        groups = reshape(groups, (*x.shape[:-1], 2 * scales.shape[1], HALF))
    return _in_rows(_rounded_groups(groups))


@composite
def rounded_input(x: Node, codes: Node, scales: Node) -> Node:
    """What `quantized_linear` makes of `x`. In 16 bits it would be rounded again, so it stays."""
    if x.dtype is not FLOAT32 or not x.ndim or x.shape[-1] > scales.shape[1] * GROUP:
        return x
    return _with_width(_rounded(x, codes, scales), x.shape[-1])


@saves(SAME)
@low_precision(1)
@composite(sizes=("width",))
def quantized_linear(x: Node, codes: Node, scales: Node, bias: Node | None, *, width: int) -> Node:
    """`linear` in integers: each group of the input is rounded to int8 first."""
    if x.shape[-1:] != (width,) or not x.dtype.is_float:
        raise ShapeError(f"A quantised layer takes {width} floats in each row, but got {x.type}.")
    rounded = _rounded(x.cast(x.dtype.working), codes, scales)
    return linear(rounded, _decoded(codes, scales), bias).cast(x.dtype)
