"""What the routines that build on tiles.h share: their sources, and their operands' layouts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.launch import CpuLibraryCall, calling, defines, vector_prelude
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.compiler.codegen.writer import short_name
from jitloom._engine.ir.algebra import coordinates, indices
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.expr import Index, product
from jitloom._engine.ir.graph import Order
from jitloom._engine.ir.node import ArrayType, Node
from jitloom._engine.ir.reindex import reindex


def lanes_of(dtype: DType) -> int:
    """The elements in a register, or the four that vector.h needs at least."""
    return max(instruction_set().lanes * 4 // dtype.itemsize, 4)


@cache
def tiled_source(
    file: str, function: str, dtype: DType, lanes: int, **constants: object
) -> KernelSource:
    name = short_name(dtype)
    types = defines(element=f"{name}_t", vec=name, vec_bits=f"i{8 * dtype.itemsize}", **constants)
    prelude = vector_prelude(lanes) + types + f"#define TYPED(op) op##_{name}\n"
    return calling(function, prelude + header("cpu/tiles.h", f"cpu/{file}"))


def around(axis: int, order: Order, extents: Sequence[Index]) -> tuple[Index, Index]:
    """The sizes of the axes that lie outside `axis` in memory, and of those inside it."""
    place = order.index(axis)
    outer, inner = order[:place], order[place + 1 :]
    return product(extents[n] for n in outer), product(extents[n] for n in inner)


def laid_out_call(call: CpuLibraryCall, args: list[Node], type: ArrayType, order: Order) -> Node:
    """The result of a call that writes the axes of `type` in `order`."""
    axes = indices(*type.extents)
    written = Node(call, tuple(args), ArrayType([type.extents[n] for n in order], type.dtype))
    return reindex(written, axes, coordinates([axes[n] for n in order]), in_bounds=True)
