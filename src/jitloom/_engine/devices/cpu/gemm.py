"""Contractions on the CPU: which are claimed, and how they map onto the routines in gemm.h."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from jitloom._engine.compiler.contraction import Contraction, Factor, extent_hint
from jitloom._engine.compiler.layout import Layouts
from jitloom._engine.compiler.phases import by_phase
from jitloom._engine.compiler.target import Routine
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.devices.building import NAME, Source
from jitloom._engine.devices.c_writer import header, short_name
from jitloom._engine.devices.compiled import Shifted
from jitloom._engine.devices.cpu.host import instruction_set, thread_count
from jitloom._engine.devices.cpu.launch import Launch, LaunchArgument
from jitloom._engine.ir.algebra import bounds_mask, ceildiv, coordinates, indices
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.expr import Axis, Index, affine, axes_of, hint, product, stride_along
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.ranges import bounds
from jitloom._engine.ir.reindex import reindex

TILE_ROWS = 6
BLOCK_ROWS = 192
BLOCK_COLUMNS = 128
BLOCK_DEPTH = 256
PACK_COLUMNS = 64
PACK_DEPTH = 256
FEW_ROWS = 16
LEAST_EXTENT = 3
"""With fewer rows, columns or steps of depth there is too little reuse to pay for packing."""

Strided = tuple[tuple[Index, Index], ...]
"""An extent and a stride for each axis, outermost first."""


def _tile_vectors() -> int:
    return 2 if instruction_set().registers == 16 else 4


def _tile_columns(dtype: DType) -> int:
    return _tile_vectors() * instruction_set().lanes * 4 // dtype.itemsize


@cache
def _source(dtype: DType, call: str) -> Source:
    name = short_name(dtype)
    constants = {
        "TILE_ROWS": TILE_ROWS, "TILE_VECTORS": _tile_vectors(), "BLOCK_ROWS": BLOCK_ROWS,
        "BLOCK_DEPTH": BLOCK_DEPTH, "PACK_COLUMNS": PACK_COLUMNS, "PACK_DEPTH": PACK_DEPTH,
        "real": f"{name}_t", "lane": f"native_{name}", "FMA": f"FMA_{name}",
    }  # fmt: skip
    defines = "".join(f"#define {key} {value}\n" for key, value in constants.items())
    signature = f"void {NAME}(const index_t *args, index_t begin, index_t end, void *scratch)"
    prelude = header("cpu/base.h", "index.h") + defines + header("cpu/gemm.h")
    return Source(f"{signature} {{\n    {call};\n}}\n", prelude)


def _size(axes: Strided) -> Index:
    return product(extent for extent, _ in axes)


def _flattened(*groups: Strided) -> list[LaunchArgument]:
    return [n for axes in groups for n in (len(axes), *(each for pair in axes for each in pair))]


@dataclass(frozen=True)
class Pack(Routine):
    """The right operand, rearranged into the panels that `Multiply` streams through."""

    start: Index
    batch: Strided
    columns: Strided
    depth: Strided

    def launch(self, source: Buffer, packed: Buffer) -> Launch:
        across = ceildiv(_size(self.columns), PACK_COLUMNS)
        tasks = _size(self.batch) * across * ceildiv(_size(self.depth), PACK_DEPTH)
        arguments: list[LaunchArgument] = [Shifted(source, self.start), packed]
        return Launch(
            _source(packed.dtype, "pack_right(args, begin, end)"),
            [*arguments, *_flattened(self.batch, self.columns, self.depth)],
            tasks,
            work=packed.size * 4,
        )


@dataclass(frozen=True)
class Multiply(Routine):
    start: Index
    batch: Strided
    rows: Strided
    depth: Strided
    columns: Index

    @property
    def tile_space(self) -> tuple[Index, ...]:
        return _size(self.batch), _size(self.rows), self.columns

    @property
    def operations(self) -> Index:
        return product(self.tile_space) * _size(self.depth) * 2

    def launch(self, left: Buffer, packed: Buffer, result: Buffer | Launch) -> Launch:
        """`result` is where the product goes, or the epilogue that takes it."""
        batch, rows, columns = self.tile_space
        block_rows, block_columns = self._block(_tile_columns(left.dtype))
        gathers = hint(self.depth[-1][1]) > 4 if self.depth else False
        fused = isinstance(result, Launch)
        arguments: list[LaunchArgument] = [Shifted(left, self.start), packed]
        arguments += [0, result.source] if isinstance(result, Launch) else [result, 0]
        arguments += [columns, block_rows, block_columns, int(gathers)]
        arguments += _flattened(self.batch, self.rows, self.depth)
        return Launch(
            _source(left.dtype, "multiply(args, begin, end, scratch)"),
            arguments + (result.arguments if isinstance(result, Launch) else []),
            tasks=batch * ceildiv(rows, block_rows) * ceildiv(columns, block_columns),
            work=batch * rows * columns * (_size(self.depth) + 4 * fused),
        )

    def _block(self, tile_columns: int) -> tuple[int, int]:
        """Even blocks, as large as the caches allow while every thread still gets several."""
        batch, rows, columns = self.tile_space
        tall = hint(rows) if isinstance(rows, int) else max(hint(rows), BLOCK_ROWS)
        wide = hint(columns) if isinstance(columns, int) else max(hint(columns), BLOCK_COLUMNS)
        down, across = -(-tall // BLOCK_ROWS), -(-wide // BLOCK_COLUMNS)
        threads = thread_count()
        while threads > 1 and (tasks := hint(batch) * down * across) < 8 * threads:
            if tasks >= 2 * threads and tasks % threads == 0:
                break
            if tall // down > 8 * TILE_ROWS:
                down += 1
            elif wide // across > 2 * tile_columns:
                across += 1
            else:
                break
        return (
            -(-tall // (down * TILE_ROWS)) * TILE_ROWS,
            -(-wide // (across * tile_columns)) * tile_columns,
        )


def claim(contraction: Contraction, layouts: Layouts) -> Node | None:
    taps = tuple(window.tap for window in contraction.windows)
    for axes in (contraction.rows, contraction.columns, contraction.depth + taps):
        if all(isinstance(axis.extent, int) for axis in axes) and extent_hint(axes) < LEAST_EXTENT:
            return None
    if contraction.windows:
        return by_phase(contraction, partial(_contract, layouts=layouts))
    if _is_better_transposed(contraction, layouts):
        swapped = contraction.transposed()
        at = coordinates(swapped.result_axes)
        return reindex(_contract(swapped, layouts), contraction.result_axes, at, in_bounds=True)
    return _contract(contraction, layouts)


def _is_better_transposed(contraction: Contraction, layouts: Layouts) -> bool:
    """With few rows, packing the right factor costs more than the product does."""
    left, right = contraction.left, contraction.right
    rows = product(axis.extent for axis in contraction.rows)
    if left.slides or not isinstance(rows, int) or rows > FEW_ROWS:
        return False
    offset = layouts.offset(right.node, right.index)
    reads_along_depth = any(stride_along(offset, axis) == 1 for axis in contraction.depth)
    return reads_along_depth and extent_hint(contraction.columns) >= 16 * FEW_ROWS


def _contract(contraction: Contraction, layouts: Layouts) -> Node:
    dtype = contraction.dtype
    left, left_strides, left_start = _in_memory(contraction.left.cast(dtype), layouts)
    right, right_strides, right_start = _in_memory(contraction.right.cast(dtype), layouts)

    def by_stride(axes: Sequence[Axis], strides: dict[Axis, Index]) -> list[Axis]:
        return sorted(
            (a for a in axes if a.extent != 1), key=lambda a: -abs(hint(strides.get(a, 0)))
        )

    batch, depth = (
        by_stride(axes, left_strides) for axes in (contraction.batch, contraction.depth)
    )
    rows = by_stride(contraction.rows, left_strides)
    columns = by_stride(contraction.columns, right_strides)

    width = product(axis.extent for axis in columns)
    tile = _tile_columns(left.dtype)
    pack = Pack(right_start, *(_strided(axes, right_strides) for axes in (batch, columns, depth)))
    panels = (_size(pack.batch), ceildiv(width, tile), _size(pack.depth), tile)
    packed = Node(pack, (right,), ArrayType([product(panels)], right.dtype))
    batches, lines, steps = (_strided(axes, left_strides) for axes in (batch, rows, depth))
    multiply = Multiply(left_start, batches, lines, steps, width)
    axes = batch + rows + columns
    result = Node(multiply, (left, packed), ArrayType([a.extent for a in axes], left.dtype))
    return reindex(result, contraction.result_axes, axes, in_bounds=True)


def _strided(axes: Sequence[Axis], strides: dict[Axis, Index]) -> Strided:
    """Neighbours that run on in memory become one axis."""
    merged: list[tuple[Index, Index]] = []
    for axis in axes:
        extent, stride = axis.extent, strides.get(axis, 0)
        if merged and merged[-1][1] == extent * stride:
            extent *= merged.pop()[0]
        merged.append((extent, stride))
    return tuple(merged)


def _in_memory(factor: Factor, layouts: Layouts) -> tuple[Node, dict[Axis, Index], Index]:
    """A stored node that `factor` can be read from with no mask, its strides, and its start."""
    node, index = factor.node, factor.index
    order = None
    if factor.mask:
        node, index = _padded(factor)
        # A copy is made anyway, so put the channels last: a run of taps is then a run of memory.
        order = layouts.order(node)
        channels = [n for n in order if len(axes_of(index[n])) == 1 and not _is_padded(factor, n)]
        order = tuple(sorted(order, key=lambda n: n in channels[-1:]))
    node = stored(node, layouts.order(node) if order is None else order)
    form = affine(layouts.offset(node, index))
    assert form is not None
    return node, *form


def _is_padded(factor: Factor, number: int) -> bool:
    edges = bounds_mask([factor.index[number]], [factor.node.extents[number]])
    return not set(edges).isdisjoint(factor.mask)


def _padded(factor: Factor) -> tuple[Node, tuple[Index, ...]]:
    """A copy that reaches as far as the index does, and the index into it."""
    ranges = []
    for number, (index, extent) in enumerate(zip(factor.index, factor.node.extents, strict=True)):
        low, high = bounds(index) if _is_padded(factor, number) else (0, extent - 1)
        assert low is not None
        assert high is not None
        ranges.append((low, high - low + 1))
    space = indices(*(extent for _, extent in ranges))
    at = [axis + low for axis, (low, _) in zip(coordinates(space), ranges, strict=True)]
    shifted = tuple([i - low for i, (low, _) in zip(factor.index, ranges, strict=True)])
    return reindex(factor.node, space, at), shifted
