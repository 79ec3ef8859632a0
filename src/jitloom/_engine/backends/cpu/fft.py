"""The launch of the Fourier transforms in fft.h."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from jitloom._engine.backends.cpu.launch import CpuLibraryCall, Launch
from jitloom._engine.backends.cpu.tiles import around, laid_out_call, lanes_of, tiled_source
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.ir.algebra import ceildiv
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.fourier import Fourier, roots_of_unity
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import axes_over

_HALVES = None, "output", "input"


@dataclass(frozen=True)
class Fft(CpuLibraryCall):
    """Along the middle axis of [parts, outer, length, inner]. The second operand has the roots."""

    transform: Fourier
    parts: Index
    outer: Index
    inner: Index

    @property
    def operations(self) -> Index:
        length = self.transform.length
        count = 5 * length * (length - 1).bit_length() // (2 if self.transform.half else 1)
        return self.outer * self.inner * count

    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        dft, outer, inner, lanes = self.transform, self.outer, self.inner, lanes_of(result.dtype)
        (scale,) = struct.unpack("q", struct.pack("d", dft.scale))
        settings = dft.length, self.parts, _HALVES.index(dft.half), dft.sign, scale
        tasks = ceildiv(outer, lanes) if inner == 1 else outer * ceildiv(inner, lanes)
        source = tiled_source("fft.h", "fft", result.dtype, lanes)
        return Launch(source, [*reads, result, outer, inner, *settings], tasks, result.size * 8)


def claim_fourier(node: Node, transform: Fourier, layouts: Layouts) -> Node:
    """The signals stay in their layout, with the real parts before the imaginary ones."""
    z, axis, part = node.args[1], node.ndim - 2, node.ndim - 1
    order = tuple([n for n in layouts.order(z) if n != part])
    k, _ = space = axes_over(transform.length, 2)
    roots = roots_of_unity(space, -k, transform.length, z.dtype)
    call = Fft(transform, z.extents[part], *around(axis, order, z.extents))
    args = [stored(z, (part, *order)), stored(roots, row_major(roots.type))]
    return laid_out_call(call, args, node.type, (part, *order))
