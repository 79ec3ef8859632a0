"""The library call of quantized_gemm.h, and how a quantised product becomes one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import NamedTuple

from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cpu.host import instruction_set, thread_count
from jitloom._engine.backends.cpu.launch import (
    CpuLibraryCall,
    Launch,
    LaunchArgument,
    by_stride,
    calling,
    defines,
    microkernel_prelude,
    output_arguments,
    strided,
    vector_prelude,
)
from jitloom._engine.backends.cpu.microkernels import select_byte_microkernel
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.compiler.codegen.writer import Shifted, short_name
from jitloom._engine.compiler.graph_passes.contraction import Factor, extent_hint
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.quantized import QuantizedFactor, QuantizedProduct
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import ceildiv, coordinates, floordiv, indices, maximum, minimum
from jitloom._engine.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32, INT64, DType
from jitloom._engine.ir.elementwise import constant
from jitloom._engine.ir.expr import Axis, Index, axes_of, extents_of, hint, product, volume
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.reindex import reduce_last, reindex, reshape
from jitloom._engine.ir.sizes import as_size

MIN_N, MIN_K = 8, 16
MAX_K = 1 << 15
"""With a longer one, a panel might not fit in the scratch memory, and a sum could overflow."""
MIN_BLOCK_M, MAX_BLOCK_M = 192, 1024
MAX_ROW_BLOCK = 1 << 16
MIN_RUN_BYTES = 1 << 20
MAX_PANELS = 8
PANELS_BYTES = 1 << 18
"""Of a block, which stay in the second-level cache."""
MIN_BFLOAT16_ROWS = 128
"""From so many on, a decoded copy and `vdpbf16ps` may be quicker."""


@dataclass(frozen=True)
class Variant:
    """What quantized_gemm.h is compiled for. Its macros have these names."""

    is_integer: bool
    is_scaled: bool
    is_k_major: bool
    is_packed: bool
    has_signed_bytes: bool
    has_zero: bool
    has_minimum: bool
    code_offset: int
    group_words: int
    fields: int

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and the vectors that are summed in registers. Scaled sums take two for each."""
        if instruction_set().registers == 16:
            return 4, 2
        return 6, 2 if self.is_scaled else 4


class Matrices(NamedTuple):
    """Where an array of the rhs starts, and its strides."""

    start: Index
    batch: Index
    column: Index
    k: Index


@cache
def _source(
    function: str, variant: Variant, scales: DType, shifts: DType, rounded_to: DType | None
) -> KernelSource:
    lanes, (rows, vectors) = instruction_set().lanes, variant.tile
    macros: dict[str, object] = {name.upper(): int(x) for name, x in asdict(variant).items()}
    for name, dtype in ("SCALE", scales), ("SHIFT", shifts):
        macros |= {
            f"{name}_BYTES": dtype.itemsize,
            f"{name}_VALUE": f"value_of_{short_name(dtype)}",
        }
    low = rounded_to and short_name(rounded_to)
    macros["ROUNDED(x)"] = f"decode_{low}(encode_{low}(x))" if low else "(x)"
    is_short = variant.is_integer and 0 < variant.group_words * variant.fields <= 8
    own = defines(
        **macros,
        DOT=select_byte_microkernel().multiply_add,
        STRIP_ROWS=rows,
        PANEL_VECTORS=vectors,
        STEP_UNROLLING="UNROLLED" if is_short else "ROLLED",
    )
    shared = vector_prelude(lanes) + microkernel_prelude(FLOAT32)
    return calling(function, shared + own + header("cpu/quantized_gemm.h"))


@dataclass(frozen=True)
class QuantizedGemm(CpuLibraryCall):
    """It reads the lhs, its scales and sums, the rhs, its scales and shifts, and the fields."""

    variant: Variant
    rounded_to: DType | None
    space: tuple[Index, Index, Index]
    bytes: Index
    """Of a column of the rhs."""
    rhs: tuple[Matrices, ...]
    groups_per_scale: Index

    @property
    def epilogue_space(self) -> tuple[Index, ...]:
        return self.space

    @property
    def operations(self) -> Index:
        return 2 * product(self.space) * self.bytes * self.variant.fields

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        batch, m, n = self.space
        block_m, block_n = self._row_block() if m == 1 else self._block()
        arguments: list[LaunchArgument] = [*output_arguments(result, epilogue), m, n]
        arguments += block_m, block_n, self.bytes, *reads[:3]
        for buffer, (start, *strides) in zip(reads[3:6], self.rhs, strict=True):
            arguments += Shifted(buffer, start), *strides
        arguments += self.groups_per_scale, *reads[6:], *(epilogue.arguments if epilogue else ())
        function = "quantized_gemv" if m == 1 else "quantized_gemm"
        return Launch(
            _source(function, self.variant, reads[4].dtype, reads[5].dtype, self.rounded_to),
            arguments,
            tasks=batch * ceildiv(m, block_m) * ceildiv(n, block_n),
            work=batch * n * (m * self._steps + 2 * self.bytes),
        )

    def _row_block(self) -> tuple[int, Index]:
        """A thread reads memory fastest in one long run, and only a large rhs repays balancing."""
        (batch, _, n), lanes, threads = self.space, instruction_set().lanes, thread_count()
        runs = min(max(hint(batch * n * self.bytes) // (threads * MIN_RUN_BYTES), 1), 8)
        across = -(-runs * threads // hint(batch))
        return 1, minimum(ceildiv(n, across * lanes) * lanes, MAX_ROW_BLOCK)

    def _block(self) -> tuple[int, Index]:
        """Even blocks, as large as the caches allow while every thread still gets several."""
        (batch, m, n), (rows, vectors), threads = self.space, self.variant.tile, thread_count()
        tall = hint(m) if isinstance(m, int) else max(hint(m), MAX_BLOCK_M // 2)
        down = max(-(-tall // MAX_BLOCK_M), min(threads, tall // MIN_BLOCK_M))
        panel = vectors * instruction_set().lanes
        fitting = maximum(floordiv(PANELS_BYTES // (4 * panel), self._steps), 1)
        # Few rows are bound by memory, and are best multiplied while the next panel is fetched.
        widest = 1 if tall <= 4 * rows else min(hint(fitting), MAX_PANELS)
        panels, wanted = -(-hint(n) // panel), -(-4 * threads // (hint(batch) * down))
        across = min(max(-(-panels // widest), wanted), panels)
        return -(-tall // (down * rows)) * rows, minimum(-(-panels // across), fitting) * panel

    @property
    def _steps(self) -> Index:
        return ceildiv(self.bytes * self.variant.fields, 4 if self.variant.is_integer else 1)


def claim_quantized(found: QuantizedProduct, layouts: Layouts) -> Node | None:
    """The result, over `found.result_axes`, unless the kernel cannot read the rhs where it lies."""
    rhs, dtype = found.rhs, found.lhs.node.dtype
    strides, _ = layouts.strides(rhs.bytes.node, rhs.bytes.index)
    batch, n, k = (by_stride(axes, strides) for axes in (found.batch, found.n, found.k))
    size = volume(k) * found.field.extent
    if extent_hint(n) < MIN_N or hint(size) < MIN_K or as_size(size) > MAX_K:
        return None
    if dtype is not FLOAT32 and any(rhs.by_group):
        return None
    is_integer = dtype.is_integer or _has_integer_lhs(found, k)
    if is_integer and (found.quantized_lhs is None or dtype.itemsize > 4):
        return None
    if not is_integer and (dtype is not FLOAT32 or not _suits_float_lhs(found, strides)):
        return None

    lhs = found.quantized_lhs if is_integer else None
    scaled = _groups(k, rhs.by_group)
    groups = _groups(k, [*rhs.by_group, lhs.scale if lhs else None])
    within, repeats = as_size(volume(k[len(groups) :])), volume(groups[len(scaled) :])
    if not (is_integer and not groups and not rhs.fields) and within % 4 != 0:
        return None
    one = Factor(constant(1, FLOAT32), ())
    shift = rhs.zero or rhs.minimum or one
    shift = shift.cast(FLOAT32) if shift.node.dtype in (INT32, INT64) else shift
    parts = [(rhs.bytes, k), (rhs.scale or one, scaled), (shift, scaled)]
    placed = [_matrices(part, (batch, n, own), layouts) for part, own in parts]
    matrices = tuple(filter(None, placed))
    if len(matrices) < len(parts) or 1 not in (matrices[0].k, matrices[0].column):
        return None

    # The micro-kernel may take the other kind of byte, which adding or subtracting 128 makes.
    has_signed_bytes = select_byte_microkernel().rhs is INT8 if is_integer else rhs.is_signed
    variant = Variant(
        is_integer=is_integer,
        is_scaled=is_integer and dtype.is_float,
        is_k_major=matrices[0].k == 1,
        is_packed=bool(rhs.fields),
        has_signed_bytes=has_signed_bytes,
        has_zero=rhs.zero is not None,
        has_minimum=rhs.minimum is not None,
        code_offset=128 * (rhs.is_signed - has_signed_bytes),
        group_words=int(within) // 4 if groups else 0,
        fields=hint(found.field.extent),
    )
    rows = [*batch, *found.m, *groups]
    operands = _lhs_operands(found, variant, rows, [found.field, *k[len(groups) :]])
    operands += [stored(part.node, layouts.order(part.node)) for part, _ in parts]
    for field in rhs.fields:
        for number, default in zip(field, (0, 255, 0), strict=True):
            value = number.over([]).node if number else constant(default, INT64)
            operands.append(stored(value.cast(INT64), ()))
    space = volume(batch), volume(found.m), volume(n)
    call = QuantizedGemm(variant, rhs.rounded_to, space, volume(k), matrices, repeats)
    axes = [*batch, *found.m, *n]
    sums = ArrayType(extents_of(axes), FLOAT32 if dtype.is_float else INT32)
    result = Node(call, tuple(operands), sums).cast(dtype)
    return reindex(result, found.result_axes, axes, in_bounds=True)


def _groups(k: Sequence[Axis], parts: Sequence[Factor | None]) -> Sequence[Axis]:
    """The outer axes of K, as far as any of `parts` varies."""
    varying = axes_of(*(i for part in parts if part for i in part.index))
    return k[: max((n + 1 for n, axis in enumerate(k) if axis in varying), default=0)]


def _has_integer_lhs(found: QuantizedProduct, k: Sequence[Axis]) -> bool:
    """Whether a product of floats can be summed in integers, group by group."""
    lhs, rhs = found.quantized_lhs, found.rhs
    if lhs is None or rhs.rounded_to or (lhs.scale and found.field in lhs.scale.axes):
        return False
    groups = _groups(k, [*rhs.by_group, lhs.scale])
    return not groups or as_size(volume(k[len(groups) :])) % 4 == 0


def _suits_float_lhs(found: QuantizedProduct, strides: dict[Axis, Index]) -> bool:
    """Not where a nest reads the bytes in a better order, or a decoded copy is soon repaid."""
    m, n = extent_hint(found.m), extent_hint(found.n)
    if m == 1 and not found.rhs.fields and any(strides[axis] == 1 for axis in found.n):
        return False
    if found.lhs.is_windowed or (found.rhs.rounded_to is BFLOAT16 and m >= MIN_BFLOAT16_ROWS):
        return False
    return m < n or not axes_of(*found.output[-1:]).isdisjoint(found.n)


def _matrices(part: Factor, axes: Sequence[Sequence[Axis]], layouts: Layouts) -> Matrices | None:
    """None unless one stride serves each of the batch, N and K."""
    strides, start = layouts.strides(part.node, part.index)
    merged = [strided(each, strides) for each in axes]
    if any(len(each) > 1 or (each and hint(each[0][1]) < 0) for each in merged):
        return None
    return Matrices(start, *(each[0][1] if each else 0 for each in merged))


def _lhs_operands(
    found: QuantizedProduct, variant: Variant, groups: list[Axis], within: list[Axis]
) -> list[Node]:
    """The lhs in the kernel's order, and the scale and the sum of each of its groups."""
    unused = stored(constant(0, INT32), ())
    if not variant.is_integer:
        return [_dense(found.lhs.over(groups + within).node), unused, unused]
    lhs = found.quantized_lhs
    assert isinstance(lhs, QuantizedFactor)
    codes = reshape(lhs.bytes.over(groups + within).node, [*extents_of(groups), volume(within)])
    padded = indices(*extents_of(groups), ceildiv(volume(within), 4) * 4)
    codes = _dense(reindex(codes, padded, coordinates(padded)))
    scales = (lhs.scale or Factor(constant(1, FLOAT32), ())).cast(FLOAT32).over(groups).node
    sums = reduce_last("add", codes.cast(INT32))
    is_shifted = variant.has_zero or variant.has_minimum
    sums = sums if is_shifted else sums * -variant.code_offset
    return [
        codes,
        _dense(scales) if variant.is_scaled else unused,
        _dense(sums) if is_shifted or variant.code_offset else unused,
    ]


def _dense(node: Node) -> Node:
    return stored(node, row_major(node.type))
