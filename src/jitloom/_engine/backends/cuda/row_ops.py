"""Prefix reductions and sorts, as calls of the kernels in row_ops.cuh.

A block takes a short row. A long one is cut into chunks, so that even one row fills the GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jitloom._engine.backends.cuda.steps import KernelStep, prelude
from jitloom._engine.backends.kernel_cache import NAME, KernelSource
from jitloom._engine.compiler.codegen.simt import combiner, signature
from jitloom._engine.compiler.codegen.writer import c_literal, short_name
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.loop_passes.simt_schedule import fits_int32
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import ceildiv
from jitloom._engine.ir.dtypes import FLOAT64, INT64, UINT32, UINT64
from jitloom._engine.ir.elementwise import constant
from jitloom._engine.ir.expr import Index, hint, product
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType, LibraryCall, Node, stored
from jitloom._engine.ir.reindex import axes_over, identity_of, reduce_last, reindex
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce
from jitloom._engine.ir.sizes import as_size

MAX_BLOCK_SCAN, SCAN_CHUNK = 16384, 4096
MIN_SCAN_BLOCKS = 256
"""So many rows fill the GPU, however long they are."""
MAX_BLOCK_SORT, SORT_CHUNK = 4096, 1024
DIGITS, WARP = 256, 32


@dataclass(frozen=True)
class RowKernel(LibraryCall):
    """Calls `function` with the `constants`, the operands, the result and the `sizes`."""

    function: str
    threads: int
    blocks: Index
    sizes: tuple[Index, ...]
    constants: tuple[str, ...] = ()

    def step(self, operands: Sequence[Buffer], result: Buffer) -> KernelStep:
        kinds = [f"const {short_name(each.dtype)}_t *" for each in operands]
        kinds += [f"{short_name(result.dtype)}_t *", *["i64 "] * len(self.sizes)]
        names = [f"p{n}" for n in range(len(kinds))]
        opening = signature(NAME, self.threads, ", ".join(map(str.__add__, kinds, names)))
        text = f"{opening} {{\n    {self.function}({', '.join([*self.constants, *names])});\n}}\n"
        source = KernelSource(text, prelude("cuda/row_ops.cuh"))
        return KernelStep(source, [*operands, result, *self.sizes], self.blocks, self.threads)


class Scan(RowKernel):
    """Its name is the one that profiles show."""


class Sort(RowKernel):
    """Its name is the one that profiles show."""


def claim_row_op(node: Node, layouts: Layouts) -> Node | None:
    match node.primitive:
        case PrefixReduce(op=op):
            return _scan(op, _in_rows(node.args[0]))
        case ArgSort(descending=descending):
            return _argsort(_in_rows(node.args[0]), str(descending).lower())
    return None


def _in_rows(x: Node) -> Node:
    return stored(x, row_major(x.type))


def _threads_for(length: Index) -> int:
    return 64 if hint(length) <= 256 else 256 if hint(length) <= 4096 else 1024


def _scan(op: str, x: Node) -> Node:
    """A chunk starts from the scanned totals of the chunks before it."""
    *rows, length = x.extents
    dtype = FLOAT64 if x.dtype.is_float else x.dtype
    identity, kind = identity_of(op, dtype), short_name(dtype)
    constants = c_literal(identity, dtype), combiner(op, dtype)
    if hint(product(rows)) >= MIN_SCAN_BLOCKS or as_size(length) <= MAX_BLOCK_SCAN:
        threads = _threads_for(length)
        call = Scan(f"scan_rows<{threads}, {kind}>", threads, product(rows), (length,), constants)
        return Node(call, (x,), x.type)
    chunks, threads = ceildiv(length, SCAN_CHUNK), _threads_for(SCAN_CHUNK)
    *row, chunk, offset = space = axes_over(*rows, chunks, SCAN_CHUNK)
    at = (*row, chunk * SCAN_CHUNK + offset)
    padded = reindex(x.cast(dtype), space, at, fill=constant(identity, dtype))
    carries = _scan(op, _in_rows(reduce_last(op, padded)))
    function = f"scan_chunks<{threads}, {SCAN_CHUNK}, {kind}>"
    call = Scan(function, threads, product(rows) * chunks, (length,), constants)
    return Node(call, (x, carries), x.type)


def _argsort(x: Node, descending: str) -> Node:
    """Long rows get a radix sort, with a pass for each byte from the lowest up."""
    *rows, length = x.extents
    positions = ArrayType(x.extents, INT64)
    if as_size(length) <= MAX_BLOCK_SORT:
        threads = _threads_for(length)
        call = Sort(f"sort_rows<{threads}, {descending}>", threads, product(rows), (length,))
        return Node(call, (x,), positions)
    word = UINT32 if x.dtype.itemsize <= 4 and fits_int32(length) else UINT64
    chunks, passes = ceildiv(length, SORT_CHUNK), x.dtype.itemsize
    for number in range(passes):
        is_last = number == passes - 1
        geometry = WARP, product(rows) * chunks, (length, 8 * number)
        reader = f"Items<{short_name(word)}, {descending}, {str(not number).lower()}>"
        count = Sort(f"count_digits<{SORT_CHUNK}, {reader}>", *geometry)
        ends = _scan("add", Node(count, (x,), ArrayType((*rows, DIGITS * chunks), word)))
        move = Sort(f"move_by_digit<{SORT_CHUNK}, {reader}, {str(is_last).lower()}>", *geometry)
        x = Node(move, (x, ends), positions if is_last else ArrayType((*rows, length, 2), word))
    return x
