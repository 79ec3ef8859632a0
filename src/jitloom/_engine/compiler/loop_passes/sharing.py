"""Kernels that differ only in their buffers, as a model's layers do, share one nest.

The later passes and the writer then work on it once.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from jitloom._engine.compiler.nest import Kernel, LoopProgram, Nest
from jitloom._engine.compiler.target import Target
from jitloom._engine.compiler.terms import Accumulator, Apply, Buffer, Load, Term


def share_nests(program: LoopProgram, target: Target) -> LoopProgram:
    """Safe wherever a schedule does not depend on where its buffers lie."""
    first: dict[Hashable, tuple[Nest, list[Buffer]]] = {}

    def shared(kernel: Kernel) -> Kernel:
        if kernel.nest is None:
            return kernel
        form, buffers = _form(kernel, kernel.nest)
        nest, theirs = first.setdefault(form, (kernel.nest, buffers))
        if nest is kernel.nest:
            return kernel
        return replace(kernel, nest=nest, renamed=dict(zip(theirs, buffers, strict=True)))

    return program._replace(kernels=list(map(shared, program.kernels)))


def _form(kernel: Kernel, nest: Nest) -> tuple[Hashable, list[Buffer]]:
    """The nest with numbers for its terms and its buffers, and those buffers in order."""
    buffers: dict[Buffer, int] = {}
    numbers = {term: number for number, term in enumerate(nest.terms)}

    def numbered(buffer: Buffer | None) -> int | None:
        return None if buffer is None else buffers.setdefault(buffer, len(buffers))

    def form_of(term: Term) -> Hashable:
        if isinstance(term, Apply | Accumulator):
            return term.op, term.dtype, *[numbers[arg] for arg in term.args]
        return (numbered(term.buffer), term.offset, term.mask) if isinstance(term, Load) else term

    form = (
        (nest.outer, nest.inner, nest.split, nest.vector),
        (numbered(nest.base), numbered(kernel.extern.buffer if kernel.extern else None)),
        tuple(map(form_of, nest.terms)),
        *[(numbered(x.buffer), x.offset, numbers[x.value], x.mask, x.combine) for x in nest.stores],
    )
    return (form, *[(each.dtype, each.size, each.is_aligned) for each in buffers]), list(buffers)
