"""Pattern matching of quantised products: sums of products in which a factor is decoded from bytes.

Such a factor is `(cast(code) - zero) * scale`, where the zero and the scale are optional and may
vary by group. A code is a byte, or a bit field of one. The views that lead there do not matter: the
factor is followed at one symbolic position of the product, once for each field of a byte.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitloom._engine.compiler.graph_passes.contraction import Factor, extent_hint, is_widening
from jitloom._engine.ir.algebra import coordinates, divide_exactly, indices, split_axes, substitute
from jitloom._engine.ir.dtypes import FLOAT32, INT8, INT32, INT64, UINT8, DType
from jitloom._engine.ir.elementwise import ADD, AND, CAST, MUL, SHR, SUB, WHERE, Elementwise
from jitloom._engine.ir.expr import Axis, Index, affine, axes_of
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Node, Parameter
from jitloom._engine.ir.reindex import IndexMap, IndexValue, Reindex, ReindexReduce

BYTES = INT8, UINT8
PACKINGS = [(fields, run) for fields in (2, 4) for run in (16, 1, 4, 8, 32, 64, 128)]
"""The fields in a byte, and how many consecutive elements of K lie in the same field."""
MAX_STEPS = 2


class Field(NamedTuple):
    """A code is `(byte >> shift & mask) - bias`, which wraps around in 8 bits.

    Each is one number, which may be known only at run time. None leaves its step out.
    """

    shift: Factor | None = None
    mask: Factor | None = None
    bias: Factor | None = None


@dataclass(frozen=True)
class QuantizedFactor:
    bytes: Factor
    is_signed: bool
    """Whether the codes are."""
    fields: tuple[Field, ...] = ()
    """None at all if each byte is a code."""
    zero: Factor | None = None
    scale: Factor | None = None
    minimum: Factor | None = None
    """What is added after the scale."""
    rounded_to: DType | None = None
    """A 16-bit type that the result of each step is rounded to."""

    @property
    def by_group(self) -> tuple[Factor | None, ...]:
        return self.scale, self.zero, self.minimum

    @property
    def is_stored(self) -> bool:
        return isinstance(self.bytes.node.primitive, Parameter)


@dataclass(frozen=True)
class QuantizedProduct:
    """result[batch, m, n] = the sum over k and `field` of lhs * rhs."""

    lhs: Factor
    quantized_lhs: QuantizedFactor | None
    """The same values, if they are signed bytes with at most a scale."""
    rhs: QuantizedFactor
    batch: tuple[Axis, ...]
    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    k: tuple[Axis, ...]
    field: Axis
    output: tuple[Index, ...]
    """The place of each of its elements in the sum that it stands for."""

    @property
    def result_axes(self) -> tuple[Axis, ...]:
        return self.batch + self.m + self.n


def decoded_nodes(graph: Graph) -> set[Node]:
    """The arrays of bytes, and all that is computed from them element by element."""
    found: set[Node] = set()
    for node in graph.nodes:
        primitive = node.primitive
        is_join = isinstance(primitive, ReindexReduce) and primitive.op == "set"
        keeps = is_join or isinstance(primitive, Elementwise | Reindex)
        if node.dtype in BYTES or (keeps and found and not found.isdisjoint(node.args)):
            found.add(node)
    return found


def match_quantized(product: Node, map: IndexMap, decoded: set[Node]) -> list[QuantizedProduct]:
    """The ways to see the sum of `product` along `map` as a quantised product, the best first."""
    if product.primitive is not MUL or map.mask:
        return []
    a, b = product.args
    found = [_match(lhs, rhs, map) for lhs, rhs in ((a, b), (b, a)) if rhs in decoded]

    def merit(each: QuantizedProduct) -> tuple[bool, ...]:
        is_wide = extent_hint(each.n) > 4 * extent_hint(each.m)
        has_n_last = not axes_of(*each.output[-1:]).isdisjoint(each.n)
        return bool(each.rhs.fields), each.rhs.is_stored, is_wide, has_n_last

    return sorted(filter(None, found), key=merit, reverse=True)


def _match(lhs: Node, rhs: Node, map: IndexMap) -> QuantizedProduct | None:
    summed = [axis for axis in map.axes if axis.extent != 1 and axis not in axes_of(*map.index)]
    if not summed:
        return None
    whole = _with_packing(lhs, rhs, map, summed[-1], 1, 1)
    if whole is not None and not _may_be_unpacked(whole.rhs.bytes.node):
        return whole
    packed = (_with_packing(lhs, rhs, map, summed[-1], *each) for each in PACKINGS)
    return next(filter(None, packed), whole)


def _may_be_unpacked(codes: Node) -> bool:
    return bool(codes.args) and not codes.args[-1].dtype.is_float


def _with_packing(
    lhs: Node, rhs: Node, map: IndexMap, k: Axis, count: int, run: int
) -> QuantizedProduct | None:
    axes, field, point = list(map.axes), Axis("field", count), list(coordinates(map.axes))
    if count > 1:
        if (runs := divide_exactly(k.extent, count * run)) is None:
            return None
        outer, inner = Axis("outer", runs), Axis("inner", run)
        digits, position = coordinates((outer, inner)), axes.index(k)
        point[position] = (digits[0] * count + field) * run + digits[1]
        axes[position : position + 1] = outer, inner
    if (decoded := _decode_fields(rhs, point, field)) is None:
        return None
    quantized_lhs = _decode(Factor(lhs, tuple(point)), is_packed=False)
    parts = [decoded.bytes, *decoded.by_group, quantized_lhs and quantized_lhs.scale]
    finer, values = split_axes(axes, [i for part in parts if part for i in part.index])
    point = [substitute(i, values) for i in point]
    if values:
        decoded = _decode_fields(rhs, point, field)
    output = tuple([substitute(i, values) for i in map.index])
    return _classify(Factor(lhs, tuple(point)), decoded, finer, field, output) if decoded else None


def _classify(
    lhs: Factor, rhs: QuantizedFactor, axes: Sequence[Axis], field: Axis, output: tuple[Index, ...]
) -> QuantizedProduct | None:
    lhs, own = _beneath(lhs, keeps_dtype=True), rhs.bytes.axes
    indices = (i for part in (rhs.bytes, *rhs.by_group) if part for i in part.index)
    if not all(affine(i) for i in (*indices, *output)):
        return None
    live = [axis for axis in axes if axis.extent != 1]
    kept = [axis for i in output for axis in live if axis in axes_of(i)]
    k = tuple([axis for axis in live if axis not in kept])
    if len(set(kept)) < len(kept) or not set(k) <= own & lhs.axes:
        return None
    if any(part and not part.axes <= own for part in rhs.by_group):
        return None
    quantized = _decode(lhs, is_packed=False)
    is_plain = quantized and not (quantized.zero or quantized.minimum or quantized.rounded_to)
    return QuantizedProduct(
        lhs,
        quantized if quantized and is_plain and quantized.is_signed else None,
        rhs,
        batch=tuple([axis for axis in kept if axis in own and axis in lhs.axes]),
        m=tuple([axis for axis in kept if axis not in own]),
        n=tuple([axis for axis in kept if axis in own and axis not in lhs.axes]),
        k=k,
        field=field,
        output=output,
    )


def _decode_fields(node: Node, point: Sequence[Index], field: Axis) -> QuantizedFactor | None:
    """The factor, if its fields differ in nothing but the way from the byte to the code."""
    assert isinstance(field.extent, int)
    found: list[QuantizedFactor] = []
    for number in range(field.extent):
        at = Factor(node, tuple([substitute(i, {field: number}) for i in point]))
        each = _decode(at, is_packed=field.extent > 1)
        if each is None or (found and replace(each, fields=found[0].fields) != found[0]):
            return None
        found.append(each)
    return replace(found[0], fields=tuple([field for each in found for field in each.fields]))


def _decode(factor: Factor, is_packed: bool, steps: int = MAX_STEPS) -> QuantizedFactor | None:
    """`factor` as the steps that make it of a byte, each of which may be absent."""
    factor, rounded_to = _beneath(factor), None
    if factor.node.primitive is CAST and factor.node.dtype.working is FLOAT32:
        rounded_to = None if factor.node.dtype is FLOAT32 else factor.node.dtype
        factor = _beneath(_argument(factor, 0))
    op, dtype = factor.node.primitive, factor.node.dtype
    if dtype in BYTES or (is_packed and op in (AND, SHR)):
        return _code(factor, is_packed)
    dtypes = (FLOAT32, INT32, INT64) if op is SUB else (FLOAT32,)
    if not steps or op not in (ADD, MUL, SUB) or dtype not in dtypes:
        return None
    for side in (0,) if op is SUB else (0, 1):
        inner = _decode(_argument(factor, side), is_packed, steps - 1)
        # A zero comes before the scale, and a minimum after it. No factor has both.
        if inner is None or inner.minimum or (inner.scale is None) is (op is ADD):
            continue
        is_rounded_alike = inner.rounded_to is rounded_to or not any(inner.by_group)
        if not is_rounded_alike or (inner.zero and op is not MUL):
            continue
        inner, other = replace(inner, rounded_to=rounded_to), _beneath(_argument(factor, 1 - side))
        if op is SUB:
            return replace(inner, zero=other)
        return replace(inner, scale=other) if op is MUL else replace(inner, minimum=other)
    return None


def _code(factor: Factor, is_packed: bool) -> QuantizedFactor | None:
    """Only the last steps may be in int8, since a shift or a wider mask would see its sign."""
    is_signed = factor.node.dtype is INT8
    if not is_packed:
        return QuantizedFactor(factor, is_signed)
    numbers: dict[Elementwise, Factor | None] = dict.fromkeys([SUB, AND, SHR])
    for op in numbers:
        if factor.node.primitive is op and (factor.node.dtype is not INT8 or op is SUB):
            numbers[op] = _beneath(_argument(factor, 1))
            factor = _beneath(_argument(factor, 0))
        if op is SUB and factor.node.primitive is CAST and factor.node.args[0].dtype is UINT8:
            factor = _beneath(_argument(factor, 0))
    if factor.node.dtype is not UINT8 or any(each and each.axes for each in numbers.values()):
        return None
    return QuantizedFactor(factor, is_signed, (Field(numbers[SHR], numbers[AND], numbers[SUB]),))


def _argument(factor: Factor, position: int) -> Factor:
    return Factor(factor.node.args[position], factor.index)


def _beneath(factor: Factor, *, keeps_dtype: bool = False) -> Factor:
    """The same values, from beneath views, exact casts, and the choices that the index decides."""
    while True:
        node, primitive = factor.node, factor.node.primitive
        if primitive is CAST and not keeps_dtype and _is_exact(node.args[0].dtype, node.dtype):
            factor = _argument(factor, 0)
        elif primitive is WHERE and isinstance(holds := _known(_argument(factor, 0)), int):
            factor = _argument(factor, 1 if holds else 2)
        elif isinstance(primitive, Reindex) and len(node.args) == 1:
            index, mask = primitive.map.at(factor.index)
            if mask:
                return factor
            factor = Factor(node.args[0], index)
        else:
            return factor


def _known(factor: Factor) -> Index | None:
    """Its value, if that is a function of the position."""
    node = factor.node
    if not isinstance(node.primitive, IndexValue) or node.args:
        return None
    point = dict(zip(indices(*node.extents), factor.index, strict=True))
    return substitute(node.primitive.expr, point)


def _is_exact(source: DType, target: DType) -> bool:
    if source in BYTES:
        return target.itemsize > 1 and (target.kind != "uint" or source is UINT8)
    return is_widening(source, target)
