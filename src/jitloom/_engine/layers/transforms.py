"""The drivers of `vmap` and of Jacobians, on flat lists of either front end's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.errors import AxisError, JitloomError, ShapeError
from jitloom._engine.ir.algebra import ravel
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.dtypes import INT64, DType
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, index
from jitloom._engine.ops import creation, manipulation, shapes
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.batched import UnmappableError
from jitloom._engine.tensor.base import TensorBase, apply
from jitloom._engine.tensor.forward import Tangents
from jitloom._engine.tensor.function import tensor_for
from jitloom._engine.tensor.tape import STOPPED, GradNode, ancestry
from jitloom._engine.tensor.vmap import RANDOMNESS, Level

Kind: TypeAlias = Any
Axes: TypeAlias = Sequence["int | None"]

ELEMENTS_PER_PASS = 1 << 27
"""Of all the activations of the rows of a Jacobian that are computed together, unless told."""


@composite(sizes=("start", "count"))
def _rows(x: Node, *, axis: int, start: int, count: int) -> Node:
    return narrow(x, axis, start, count)


@composite(sizes=("shape", "count", "first"))
def _unit_vectors(*, shape: Shape, count: int, first: int, dtype: DType) -> Node:
    """`count` arrays of `shape`, of which those from `first` on have a 1 at each place in turn."""
    row, *place = space = axes_over(count, *shape)
    return index(space, row - ravel(place, shape) - first, INT64).eq(0).cast(dtype)


def parts_of(x: Any) -> Sequence[Any]:
    return getattr(x, "_parts", None) or (x,)


def _from_parts(kind: Kind, parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else kind._from_parts(*parts)


@intrinsic
def _linear(kind: Kind, op: Composite[..., Any], *operands: Any, **attributes: Any) -> Any:
    columns = zip(*map(parts_of, operands), strict=True)
    return _from_parts(kind, [apply(kind, op, x, tuple(attributes.items())) for x in columns])


def _shape(x: Any) -> Shape:
    shape: Shape = x._stored.type.shape
    return shape


def _checked_axis(name: str, axis: Any, rank: int) -> int:
    if type(axis) is not int:
        raise TypeError(f"vmap takes ints or None in {name}, but got {axis!r}.")
    if not -rank <= axis < rank:
        raise AxisError(f"vmap got {axis} in {name} for a tensor with {rank} axes.")
    return axis % rank


def _moved(kind: Kind, x: Any, source: int, target: int) -> Any:
    order = [axis for axis in range(len(_shape(x))) if axis != source]
    return _linear(kind, shapes.permute, x, axes=(*order[:target], source, *order[target:]))


@intrinsic
def batch(kind: Kind, level: Level, x: Any, axis: int) -> Any:
    """The tensor that stands for each slice of `x` along `axis`."""
    whole = _moved(kind, x, axis, 0)
    if kind._has_no_0d and len(_shape(x)) == 1:
        whole = _linear(kind, shapes.unsqueeze, whole, axis=1)
    return _from_parts(kind, [kind._of(*level.batch(part._tracked())) for part in parts_of(whole)])


@intrinsic
def is_batched(level: Level, x: Any) -> bool:
    is_tensor = isinstance(x, TensorBase)
    return is_tensor and any(level.batches(part._storage.value) for part in parts_of(x))


@intrinsic
def unbatch(kind: Kind, level: Level, x: Any) -> Any:
    """All its slices, along a new first axis."""
    parts = [tensor_for(kind, level.unbatch(part._tracked())) for part in parts_of(x)]
    return _from_parts(kind, parts)


@intrinsic
def _was_written(x: Any) -> bool:
    return any(part._storage.version or part._storage.touched_at for part in parts_of(x))


def check_options(randomness: str, chunk_size: int | None) -> None:
    if randomness not in RANDOMNESS:
        raise JitloomError(f"randomness is 'error', 'different' or 'same', not {randomness!r}.")
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ValueError(f"chunk_size must be None or an int above 0, but got {chunk_size!r}.")


def vmap_leaves(
    kind: Kind,
    function: Callable[[list[Any]], tuple[Sequence[Any], Axes]],
    leaves: Sequence[Any],
    in_axes: Axes,
    randomness: str,
    chunk_size: int | None,
    write: Callable[[Any, Any], object] | None = None,
) -> list[Any]:
    """Map `function`, which gives its results and their `out_dims`. It runs once for each chunk.

    `write(x, new)` repeats on a mapped tensor what the function has written to its slices.
    """
    mapped: dict[int, int] = {}
    for n, axis in enumerate(in_axes):
        if axis is not None:
            if not isinstance(leaves[n], TensorBase):
                raise ValueError(
                    f"vmap cannot map over a {type(leaves[n]).__name__}. Give it None in in_dims."
                )
            mapped[n] = _checked_axis("in_dims", axis, len(_shape(leaves[n])))
    sizes = [_shape(leaves[n])[axis] for n, axis in mapped.items()]
    if not sizes or any(size != sizes[0] for size in sizes):
        raise ShapeError(f"vmap needs one extent to map over, but got {sizes}.")

    size, draws = sizes[0], _Draws()
    is_whole = chunk_size is None or chunk_size >= size
    chunks: list[list[Any]] = []
    written: dict[int, list[Any]] = {}
    for start in [0] if is_whole else range(0, size, chunk_size or 1):
        count = size if is_whole else min(chunk_size or 1, size - start)
        with draws.level(count, randomness) as level:
            given = list(leaves)
            for n, axis in mapped.items():
                x = leaves[n]
                x = x if is_whole else _linear(kind, _rows, x, axis=axis, start=start, count=count)
                given[n] = batch(kind, level, x, axis)
            results, out_axes = function(list(given))
            pairs = zip(results, out_axes, strict=True)
            chunks.append([_collected(kind, level, y, axis) for y, axis in pairs])
            for n in mapped:
                if _was_written(given[n]):
                    written.setdefault(n, []).append(unbatch(kind, level, given[n]))

    for n, pieces in written.items():
        if write is not None:
            new = _moved(kind, _joined(kind, pieces), 0, mapped[n])
            write(leaves[n], _linear(kind, shapes.reshape, new, shape=_shape(leaves[n])))
    outputs = []
    for n, axis in enumerate(out_axes):
        y = chunks[0][n] if axis is None else _joined(kind, [chunk[n] for chunk in chunks])
        if axis is not None and (axis := _checked_axis("out_dims", axis, len(_shape(y)))):
            y = _moved(kind, y, 0, axis)
        outputs.append(y)
    return outputs


@opaque
@intrinsic
class _Draws:
    """The random numbers that the chunks of one call share."""

    def __init__(self) -> None:
        self._shared: list[Any] = []

    def level(self, size: int, randomness: str) -> Level:
        return Level(size, randomness, self._shared)


def _collected(kind: Kind, level: Level, y: Any, axis: int | None) -> Any:
    if axis is None:
        if is_batched(level, y):
            raise ValueError("vmap got None in out_dims for a result that differs between slices.")
        return y
    if not isinstance(y, TensorBase):
        raise ValueError(
            f"vmap cannot stack a result that is a {type(y).__name__}. Give it None in out_dims."
        )
    return unbatch(kind, level, y)


def _joined(kind: Kind, pieces: Sequence[Any]) -> Any:
    return pieces[0] if len(pieces) == 1 else _linear(kind, manipulation.concat, *pieces, axis=0)


# Derivatives


@intrinsic
def tangents_from(inputs: Sequence[Any], vectors: Sequence[Any]) -> Tangents:
    """Each of `vectors` has the type of its input."""
    pairs = zip(inputs, vectors, strict=True)
    parts = [pair for x, v in pairs for pair in zip(parts_of(x), parts_of(v), strict=True)]
    return Tangents([(x._grad_node(), v._tracked()) for x, v in parts])


@intrinsic
def tangents_of(
    kind: Kind, tangents: Tangents, outputs: Sequence[Any], *, differentiable: bool
) -> list[Any]:
    """One for each output, or None if no tangent reaches it."""
    nodes = [part._grad_node() for y in outputs for part in parts_of(y)]
    found, results = iter(tangents.of(nodes, differentiable=differentiable)), []
    for y in outputs:
        own = [next(found) for _ in parts_of(y)]
        parts = [
            apply(kind, creation.zeros_like, [part])
            if each is None
            else tensor_for(kind, each if differentiable else (each[0], STOPPED))
            for part, each in zip(parts_of(y), own, strict=True)
            if any(own)
        ]
        results.append(_from_parts(kind, parts) if parts else None)
    return results


@intrinsic
def unreached(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[int]:
    """The positions of the inputs that no output depends on."""
    nodes = [[part._grad_node() for part in parts_of(x)] for x in inputs]
    oldest = min(node.serial for each in nodes for node in each)
    reached = set(ancestry([part._grad_node() for y in outputs for part in parts_of(y)], oldest))
    return [n for n, each in enumerate(nodes) if reached.isdisjoint(each)]


@opaque
class TapeSummary(NamedTuple):
    has_hooks: bool
    """They expect to see one gradient at a time."""
    has_python: bool
    elements: int
    """Of all results that are no views."""


@intrinsic
def summarize_tape(outputs: Sequence[Any], inputs: Sequence[Any]) -> TapeSummary:
    """Of the nodes that lead to `outputs` and are no older than `inputs`."""
    start = min(part._grad_node().serial for x in inputs for part in parts_of(x))
    roots = [part._grad_node() for y in outputs for part in parts_of(y)]
    nodes: list[GradNode] = [node for node in ancestry(roots, start) if node.serial >= start]
    sizes = [x.type.size for node in nodes if _stores(node) for x in node.outputs if x]
    return TapeSummary(
        any(node.hook is not None for node in nodes),
        any(callable(node.step) for node in nodes),
        sum([size for size in sizes if type(size) is int]),
    )


def rows_per_pass(tape: TapeSummary, chunk_size: int | None) -> int:
    if tape.has_hooks:
        return 1
    return chunk_size or max(ELEMENTS_PER_PASS // max(tape.elements, 1), 1)


def _stores(node: GradNode) -> bool:
    return not isinstance(node.step, Call) or node.step.kind != "view"


def along_basis(
    kind: Kind,
    product: Callable[[list[Any]], Sequence[Any]],
    likes: Sequence[Any],
    *,
    is_forward: bool,
    chunk_size: int | None,
    randomness: str = "same",
) -> list[list[Any]]:
    """The blocks of a Jacobian: for each result of `product`, one for each of `likes`.

    `product` takes a vector for each of `likes`, and gets all the unit vectors at once. It gets
    them one by one if `chunk_size` is 1, or if it has code that cannot be mapped. The axes of
    `likes` come last in forward mode, and first in reverse mode.
    """
    counts = [math.prod(_shape(x)) for x in likes]
    total, firsts = sum(counts), [sum(counts[:n]) for n in range(len(counts))]
    basis = [_basis(kind, x, total, first) for x, first in zip(likes, firsts, strict=True)]

    def function(vectors: list[Any]) -> tuple[Sequence[Any], Axes]:
        results = product(vectors)
        return results, [0] * len(results)

    stacked = None
    if total == 0 or not (chunk_size == 1 or (total == 1 and not is_forward)):
        try:
            stacked = vmap_leaves(kind, function, basis, [0] * len(basis), randomness, chunk_size)
        except UnmappableError:
            stacked = None
    if stacked is None:
        stacked = _one_by_one(kind, product, basis, total, randomness)

    def block(rows: Any, like: Any, first: int, count: int) -> Any:
        shape = _shape(rows)[1:]
        if len(likes) > 1:
            rows = _linear(kind, _rows, rows, axis=0, start=first, count=count)
        if is_forward:
            rows = _moved(kind, rows, 0, len(shape))
        shape = (*shape, *_shape(like)) if is_forward else (*_shape(like), *shape)
        return _linear(kind, shapes.reshape, rows, shape=shape)

    places = list(zip(likes, firsts, counts, strict=True))
    return [[block(rows, *place) for place in places] for rows in stacked]


def _basis(kind: Kind, like: Any, count: int, first: int) -> Any:
    settings = ("shape", _shape(like)), ("count", count), ("first", first)
    real = apply(kind, _unit_vectors, [], (*settings, ("dtype", like._stored.type.dtype)))
    zeros = [apply(kind, creation.zeros_like, [real]) for _ in parts_of(like)[1:]]
    return _from_parts(kind, [real, *zeros])


def _one_by_one(
    kind: Kind, product: Callable[[list[Any]], Any], basis: list[Any], total: int, randomness: str
) -> list[Any]:
    rows, draws = [], _Draws()
    for row in range(total):
        vectors = [_linear(kind, _rows, x, axis=0, start=row, count=1) for x in basis]
        vectors = [_linear(kind, shapes.squeeze, x, axis=0) for x in vectors]
        if randomness == "different" or total == 1:
            rows.append(product(vectors))
        else:
            with draws.level(1, randomness):
                rows.append(product(vectors))
    return [_linear(kind, manipulation.stack, *each, axis=0) for each in zip(*rows, strict=True)]
