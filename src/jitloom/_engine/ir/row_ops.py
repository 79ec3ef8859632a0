"""Prefix reductions and sorts along the last axis, which the meta-operators cannot express."""

from __future__ import annotations

from dataclasses import dataclass

from jitloom._engine.ir.algebra import indices
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ir.node import ArrayType, Gradients, Node, Primitive
from jitloom._engine.ir.reindex import along_leading_axes, reindex


@dataclass(frozen=True)
class PrefixReduce(Primitive):
    """The inclusive scan by "add", "mul", "maximum" or "minimum" along the last axis."""

    op: str

    def gradient(self, grad: Node, out: Node, *args: Node) -> Gradients:
        if self.op != "add":
            raise NotImplementedError("This scan's gradient is declared by its composite.")
        return (_reversed(prefix_reduce("add", _reversed(grad))),)

    def tangent(self, tangents: Gradients, out: Node, *args: Node) -> Node | None:
        if self.op != "add" or tangents[0] is None:
            return super().tangent(tangents, out, *args)
        return prefix_reduce("add", tangents[0])

    batched = along_leading_axes


@dataclass(frozen=True)
class ArgSort(Primitive):
    """The positions that sort the last axis. Ties keep their order, and NaN is the greatest."""

    descending: bool

    batched = along_leading_axes


def _reversed(x: Node) -> Node:
    *rows, last = space = indices(*x.extents)
    return reindex(x, space, (*rows, last.extent - 1 - last), in_bounds=True)


def prefix_reduce(op: str, x: Node) -> Node:
    working = x.cast(x.dtype.working)
    return Node(PrefixReduce(op), (working,), working.type).cast(x.dtype)


def argsort(x: Node, *, descending: bool = False) -> Node:
    return Node(ArgSort(descending), (x.cast(x.dtype.working),), ArrayType(x.extents, INT64))
