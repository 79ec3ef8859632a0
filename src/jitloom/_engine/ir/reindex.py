"""The meta-operators that move data: `reindex`, its adjoint `reindex_reduce`, and `index`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir import elementwise
from jitloom._engine.ir.algebra import (
    NEVER,
    bounds_mask,
    coordinates,
    indices,
    mask_of,
    nonnegative,
    ravel,
    rewrite,
    substitute,
    unravel,
)
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, DType, Scalar
from jitloom._engine.ir.expr import (
    Atom,
    Axis,
    Function,
    Index,
    Lookup,
    Mask,
    as_index,
    atoms_in,
    extents_of,
    product,
)
from jitloom._engine.ir.node import (
    ArrayType,
    Batches,
    Gradients,
    Node,
    Operand,
    Primitive,
    batch_size,
    specialized_extents,
)
from jitloom._engine.ir.sizes import as_size
from jitloom._engine.purity import opaque


@opaque
@dataclass(frozen=True)
class IndexMap:
    """Takes each point of `space` to `index` in `target`, where `mask` holds.

    The mask includes whatever is needed to keep the index inside the target.
    """

    space: tuple[Index, ...]
    target: tuple[Index, ...]
    index: tuple[Index, ...]
    mask: Mask = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.space, self.target, self.index, self.mask))

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return indices(*self.space)

    @cached_property
    def is_identity(self) -> bool:
        return self.space == self.target and not self.mask and self.index == coordinates(self.axes)

    @cached_property
    def is_non_affine(self) -> bool:
        """Whether it divides or clamps coordinates, so that composing it multiplies their size."""
        atoms = (atom for index in self.index for atom in atoms_in(index))
        return any(isinstance(atom, Function) and atom.axes for atom in atoms)

    def at(self, point: Sequence[Index]) -> tuple[tuple[Index, ...], Mask]:
        """The index and the mask at `point`."""
        values = dict(zip(self.axes, point, strict=True))
        index = tuple([substitute(i, values) for i in self.index])
        return index, mask_of([substitute(condition, values) for condition in self.mask])

    def batched(self, size: Index, lookups: Batches, *, into_batch: bool) -> IndexMap:
        """With a first axis of `size` in its space and, if `into_batch`, in its target."""
        axes, exprs = _after_batch_axis(size, self.space, (*self.index, *self.mask), lookups)
        first, rank = axes[:1] if into_batch else (), len(self.index)
        target, at = (*extents_of(first), *self.target), (*first, *exprs[:rank])
        return index_map(axes, target, at, where=exprs[rank:], in_bounds=True)


def _after_batch_axis(
    size: Index, space: Sequence[Index], exprs: Iterable[Index], lookups: Batches
) -> tuple[tuple[Axis, ...], list[Index]]:
    """Axes with one more in front, and `exprs` in those. A batched lookup reads its own slice."""
    axes = indices(size, *space)
    batch, *others = coordinates(axes)
    renamed: dict[Atom, Index] = dict(zip(indices(*space), others, strict=True))

    def leaf(atom: Atom) -> Index:
        if not isinstance(atom, Lookup):
            return renamed.get(atom, atom)
        at = [rewrite(arg, leaf) for arg in atom.args]
        return Lookup(atom.operand, *(at if lookups[atom.operand] is None else [batch, *at]))

    return axes, [rewrite(expr, leaf) for expr in exprs]


def index_map(
    axes: Sequence[Axis],
    target: Sequence[Index],
    at: Iterable[Index],
    *,
    where: Iterable[Index] = (),
    in_bounds: bool = False,
) -> IndexMap:
    """The map from `axes`, in this order, to `at`. Each of `where` must be at least zero.

    `in_bounds` is the caller's promise that `at` stays inside `target` wherever `where` holds.
    """
    space = extents_of(axes)
    target = tuple(map(as_index, target))
    if 0 in space or 0 in target:
        return IndexMap(space, target, (0,) * len(target), NEVER)
    renamed = dict(zip(axes, coordinates(indices(*space)), strict=True))
    index = tuple([substitute(as_index(i), renamed) for i in at])
    conditions = [substitute(as_index(condition), renamed) for condition in where]
    if not in_bounds:
        conditions += bounds_mask(index, target)
    mask = mask_of(conditions)
    if mask == NEVER:
        return IndexMap(space, target, (0,) * len(target), NEVER)
    index = tuple([0 if extent == 1 else i for i, extent in zip(index, target, strict=True)])
    return IndexMap(space, target, index, mask)


REDUCTIONS = ("add", "mul", "maximum", "minimum", "and", "or", "xor")
"""The element-wise ops that can reduce. `reindex_reduce` also takes "set": the last write wins."""


def identity_of(op: str, dtype: DType) -> Scalar:
    least, greatest = dtype.limits
    all_bits = dtype.convert(-1)
    identities = {"mul": 1, "maximum": least, "minimum": greatest, "and": all_bits}
    return dtype.convert(identities.get(op, 0))


@dataclass(frozen=True)
class Reindex(Primitive):
    """out[i] = x[map(i)], or zero where the map's mask fails. Further args are index operands."""

    map: IndexMap

    def gradient(self, grad: Node, out: Node, *args: Node) -> Gradients:
        # An element that is read several times collects the gradient of every reader.
        return (_reduce("add", grad, self.map, args[1:]),)

    def tangent(self, tangents: Gradients, out: Node, *args: Node) -> Node | None:
        return None if tangents[0] is None else Node(self, (tangents[0], *args[1:]), out.type)

    def batched(self, batches: Batches, out: Node, *args: Node) -> Node:
        size = batch_size(batches)
        map = self.map.batched(size, batches[1:], into_batch=batches[0] is not None)
        return Node(type(self)(map), _batched_or_shared(batches, args), out.type.batched(size))


@dataclass(frozen=True)
class Reshape(Reindex):
    """A reindex that keeps row-major order, so its adjoint is a reshape too."""

    def gradient(self, grad: Node, out: Node, *args: Node) -> Gradients:
        return (reshape(grad, args[0].extents),)


@dataclass(frozen=True)
class Tf32Factor(Reindex):
    """A reindex whose products a GPU may take in TF32, as `cudnn_allow_tf32` says.

    The product's gradients multiply the same node, and so follow it.
    """


def as_tf32_factor(x: Node) -> Node:
    return Node(Tf32Factor(x.primitive.map), x.args, x.type) if type(x.primitive) is Reindex else x


@dataclass(frozen=True)
class ReindexReduce(Primitive):
    """out[map(i)] = op(out[map(i)], x[i]). Further args are index operands.

    The output starts as the identity of `op` or, with `onto`, as the last argument.
    """

    op: str
    map: IndexMap
    onto: bool = False

    def gradient(self, grad: Node, out: Node, *args: Node) -> Gradients:
        x, *lookups = args[:-1] if self.onto else args
        where, blank = elementwise.where, [None] * len(lookups)

        def gathered(y: Node) -> Node:
            return _gather(y, self.map, lookups)

        def scattered(op: str, y: Node, base: Node | None = None) -> Node:
            return _reduce(op, y, self.map, lookups, base)

        base = args[-1] if self.onto else elementwise.full_like(out, 1)
        if self.op == "add":
            return gathered(grad), *blank, grad
        if self.op == "set":
            return gathered(grad), *blank, scattered("set", elementwise.full_like(x, 0), grad)
        if self.op == "mul":
            # The product of the others, without dividing by a factor that is zero.
            is_zero = x.eq(0)
            zeros, factors = scattered("add", is_zero.cast(INT32)), where(is_zero, 1, x)
            rest = grad * scattered("mul", factors)
            alone = gathered(zeros).eq(is_zero.cast(INT32))
            others = where(alone, gathered(rest * base) / factors, 0)
            return others, *blank, where(zeros.eq(0), rest, 0)
        # Every element that ties for the extreme gets the whole gradient.
        return where(x.eq(gathered(out)), gathered(grad), 0), *blank, where(base.eq(out), grad, 0)

    def tangent(self, tangents: Gradients, out: Node, *args: Node) -> Node | None:
        if self.op not in ("add", "set"):
            return super().tangent(tangents, out, *args)
        x, *lookups = args[:-1] if self.onto else args
        tangent, total = tangents[0], tangents[-1] if self.onto else None
        if self.op == "set":
            written = elementwise.full_like(x, 0) if tangent is None else tangent
            return _reduce("set", written, self.map, lookups, total)
        for term in () if tangent is None else _product_terms(tangent):
            if lookups:
                total = _reduce("add", term, self.map, lookups, total)
            else:
                summed = _reduce("add", term, self.map)
                total = summed if total is None else total + summed
        return total

    def batched(self, batches: Batches, out: Node, *args: Node) -> Node:
        size, end = batch_size(batches), len(args) - self.onto
        x, *base = all_batched([batches[0], *batches[end:]], [args[0], *args[end:]], size)
        lookups = _batched_or_shared(batches[1:end], args[1:end])
        map = self.map.batched(size, batches[1:end], into_batch=True)
        batched = ReindexReduce(self.op, map, self.onto)
        return Node(batched, (x, *lookups, *base), out.type.batched(size))


def _product_terms(x: Node) -> tuple[Node, ...]:
    """The product rule's two terms, which are contractions only if they are summed apart."""
    is_sum = x.primitive is elementwise.ADD
    return x.args if is_sum and all(term.primitive is elementwise.MUL for term in x.args) else (x,)


@dataclass(frozen=True)
class Reduce(Primitive):
    """A reduction over the last `count` axes. Only the compiler makes these."""

    op: str
    count: int


def reduce_last(op: str, x: Node, count: int = 1, origin: int = -1) -> Node:
    return Node(Reduce(op, count), (x,), ArrayType(x.extents[: x.ndim - count], x.dtype), origin)


@dataclass(frozen=True)
class IndexValue(Primitive):
    """out[i] = expr(i). The args are index operands."""

    expr: Index

    def batched(self, batches: Batches, out: Node, *args: Node) -> Node:
        size = batch_size(batches)
        _, (expr,) = _after_batch_axis(size, out.extents, [self.expr], batches)
        return Node(IndexValue(expr), _batched_or_shared(batches, args), out.type.batched(size))


def repeated(x: Node, size: Index) -> Node:
    """A view of `x` in each of `size` slices."""
    axes = indices(size, *x.extents)
    return _gather(x, index_map(axes, x.extents, axes[1:], in_bounds=True))


def all_batched(batches: Batches, args: Sequence[Node], size: Index) -> tuple[Node, ...]:
    pairs = zip(batches, args, strict=True)
    return tuple([repeated(arg, size) if batch is None else batch for batch, arg in pairs])


def _batched_or_shared(batches: Batches, args: Sequence[Node]) -> tuple[Node, ...]:
    pairs = zip(batches, args, strict=True)
    return tuple([arg if batch is None else batch for batch, arg in pairs])


def along_leading_axes(self: Primitive, batches: Batches, out: Node, *args: Node) -> Node:
    """The batching rule of a primitive that treats the leading axes of all its arguments alike."""
    size = batch_size(batches)
    return Node(self, all_batched(batches, args, size), out.type.batched(size))


def axes_over(*shape: Index) -> tuple[Axis, ...]:
    """The coordinates of an array of this shape, for a body to write its indices in."""
    return indices(*specialized_extents(shape))


def _gather(x: Node, map: IndexMap, lookups: Sequence[Node] = ()) -> Node:
    if map.is_identity:
        return x
    return Node(Reindex(map), (x, *lookups), ArrayType(map.space, x.dtype, x.type.weak))


def _reduce(
    op: str, x: Node, map: IndexMap, lookups: Sequence[Node] = (), onto: Node | None = None
) -> Node:
    if op in ("and", "or", "xor") and x.dtype.is_float:
        raise DTypeError(f"A reduction by {op!r} needs integers or booleans, but got {x.type}.")
    if x.dtype is BOOL:
        op = elementwise.OPS[op].on_booleans if op != "set" else op
    if map.is_identity and onto is None:
        return x
    working = x.dtype if op == "set" else x.dtype.working
    base = () if onto is None else (onto.cast(working),)
    args = (x.cast(working), *lookups, *base)
    result = Node(ReindexReduce(op, map, onto is not None), args, ArrayType(map.target, working))
    return result.cast(x.dtype)


def _as_indices(lookups: Iterable[Node]) -> list[Node]:
    return [node if node.dtype.is_integer else node.cast(INT64) for node in lookups]


def _specialized_axes(axes: Sequence[Axis], *exprs: Index) -> tuple[tuple[Axis, ...], list[Index]]:
    fresh = axes_over(*extents_of(axes))
    renamed = dict(zip(axes, coordinates(fresh), strict=True))
    return fresh, [substitute(as_index(expr), renamed) for expr in exprs]


def reindex(
    x: Node,
    space: Sequence[Axis],
    at: Sequence[Index],
    *,
    fill: Operand | None = None,
    where: Sequence[Index] = (),
    lookups: Sequence[Node] = (),
    in_bounds: bool = False,
) -> Node:
    """out[space] = x[at]. Outside `x`, or where one of `where` is negative, it is `fill` or 0.

    `Lookup(n, ...)` in an index reads `lookups[n]`, and must stay inside it.
    """
    space, exprs = _specialized_axes(space, *at, *where)
    at, where = exprs[: len(at)], exprs[len(at) :]
    map = index_map(space, x.extents, at, where=where, in_bounds=in_bounds)
    lookups = _as_indices(lookups)
    gathered = _gather(x, map, lookups)
    if fill is None or not map.mask:
        return gathered
    inside = mask_holds(map.axes, map.mask, lookups)
    return elementwise.where(inside, gathered, elementwise.as_node(fill).cast(x.dtype))


def reindex_reduce(
    op: str,
    x: Node,
    shape: Sequence[Index],
    at: Sequence[Index],
    *,
    onto: Node | None = None,
    where: Sequence[Index] = (),
    lookups: Sequence[Node] = (),
    in_bounds: bool = False,
) -> Node:
    """Combine each element of `x` into out[at], where `at` is written in `axes_over(*x.shape)`."""
    map = index_map(
        indices(*x.extents), specialized_extents(shape), at, where=where, in_bounds=in_bounds
    )
    return _reduce(op, x, map, _as_indices(lookups), onto)


def index(
    space: Sequence[Axis], expr: Index, dtype: DType = INT64, *, lookups: Sequence[Node] = ()
) -> Node:
    """out[space] = expr."""
    space, (expr,) = _specialized_axes(space, expr)
    return Node(IndexValue(expr), tuple(_as_indices(lookups)), ArrayType(extents_of(space), dtype))


def mask_holds(space: Sequence[Axis], mask: Iterable[Index], lookups: Sequence[Node] = ()) -> Node:
    return index(space, product(map(nonnegative, mask)), BOOL, lookups=lookups)


def reshape(x: Node, shape: Sequence[Index]) -> Node:
    extents = specialized_extents(shape)
    if x.size != as_size(product(extents)):
        raise ShapeError(
            f"reshape cannot turn shape {list(x.shape)} into {[as_size(n) for n in extents]}: "
            "they hold different numbers of elements."
        )
    if extents == x.extents:
        return x
    axes = indices(*extents)
    at = () if x.type.size == 0 else unravel(ravel(coordinates(axes), extents), x.extents)
    map = index_map(axes, x.extents, at, in_bounds=True)
    return Node(Reshape(map), (x,), ArrayType(extents, x.dtype, x.type.weak))


def broadcast_to(x: Node, shape: Sequence[Index]) -> Node:
    """Repeat `x` along new leading axes and along those of extent 1."""
    if x.extents == shape:
        return x
    axes = axes_over(*shape)
    matched = axes[len(axes) - x.ndim :]
    if x.ndim > len(axes) or any(
        extent != 1 and extent != as_size(axis.extent)
        for extent, axis in zip(x.shape, matched, strict=True)
    ):
        wanted = [as_size(axis.extent) for axis in axes]
        raise ShapeError(f"Shape {list(x.shape)} cannot be broadcast to {wanted}.")
    return _gather(x, index_map(axes, x.extents, matched, in_bounds=True))


def reduce(op: str, x: Node, axes: Iterable[int], *, keepdims: bool = False) -> Node:
    """Reduce over `axes`, which are distinct and not negative."""
    reduced = set(axes)
    kept = [
        Axis("unit", 1) if number in reduced else axis
        for number, axis in enumerate(indices(*x.extents))
        if keepdims or number not in reduced
    ]
    return reindex_reduce(op, x, extents_of(kept), coordinates(kept), in_bounds=True)
