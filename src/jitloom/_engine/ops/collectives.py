"""Exchanging arrays with the other ranks of a job.

`exchange` is recorded by itself, never inside another composite: a gradient may run a body a
second time, and a collective must not be repeated.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import accumulate

from jitloom._engine.backends.world import RankInfo
from jitloom._engine.errors import GradientError
from jitloom._engine.ir.collective import Collective, Start, Wait
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import BOOL, INT32, DType
from jitloom._engine.ir.elementwise import NE, full_like, where
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ir.reindex import reshape
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.manipulation import stack
from jitloom._engine.ops.shapes import fusible_copy


def _wire_dtype(dtype: DType, collective: Collective) -> DType:
    """MPI and NCCL do not both reduce 16-bit types or bools."""
    if not collective.reduces or (dtype.itemsize != 2 and dtype is not BOOL):
        return dtype
    return dtype.working if dtype.is_float else INT32


@composite
def exchange(*arrays: Node, collective: Collective, place: RankInfo) -> Node:
    """The collective's result for `arrays`, which have one dtype and are laid end to end.

    A gather gives those of each rank in turn. A reduction to a root gives zeros elsewhere. Of a
    reduce-scatter's result, only this rank's share may be read.
    """
    dtype = _wire_dtype(arrays[0].dtype, collective)
    parts = [x.cast(dtype) for x in arrays if x.size != 0]
    if not (parts and dtype.is_float and collective.op in ("maximum", "minimum")):
        return _exchanged(parts, dtype, collective, place)
    # MPI and NCCL keep or drop a NaN by the order of the operands, so each element has a flag.
    raised = 1 if collective.op == "maximum" else -1
    flagged = [stack(x, NE(x, x).cast(dtype) * raised, axis=x.ndim) for x in parts]
    flat = _exchanged(flagged, dtype, collective, place)
    count = sum(x.size for x in parts)
    pairs = reshape(flat, (count, 2))
    values, flags = (reshape(narrow(pairs, 1, n, 1), (count,)) for n in range(2))
    return where(NE(flags, 0), math.nan, values)


def _exchanged(arrays: list[Node], dtype: DType, collective: Collective, place: RankInfo) -> Node:
    parts = [stored(x, range(x.ndim)) for x in arrays]
    # Even with nothing to send, the other ranks must find that this one agrees.
    length = sum(x.size for x in parts) if parts else place.size
    type = ArrayType([length * (place.size if collective.kind == "all_gather" else 1)], dtype)
    started = Node(Start(collective, dtype, len(parts)), tuple(parts), type)
    return Node(Wait(collective.can_wait), (started,), type)


_ADJOINTS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_reduce",
    "reduce": "broadcast",
    "broadcast": "reduce",
}


@exchange.gradient
def _(grad: Node, out: Node, *arrays: Node, collective: Collective, place: RankInfo) -> list[Node]:
    """That of the sum of all ranks' losses."""
    if collective.op != "add":
        raise GradientError(f"Only a sum or a mean over ranks has a gradient, not {collective}.")
    subject = f"the gradient of {collective.subject or collective.kind}"
    adjoint = replace(collective, kind=_ADJOINTS[collective.kind], subject=subject)  # type: ignore[arg-type]
    flat = exchange(grad, collective=adjoint, place=place)
    sizes = [x.size for x in arrays]
    first = place.rank * sum(sizes) if collective.kind == "all_gather" else 0
    return [
        unpack(flat, x, offset=offset) if x.size != 0 else full_like(x, 0)
        for x, offset in zip(arrays, accumulate(sizes, initial=first), strict=False)
    ]


@composite(sizes=("offset",))
def unpack(flat: Node, like: Node, *, offset: int, divisor: int = 1) -> Node:
    """One array's part of the result of `exchange`. Dividing makes a float of an integer."""
    part = reshape(narrow(flat, 0, offset, like.size), like.shape)
    if divisor == 1:
        return fusible_copy(part.cast(like.dtype))
    return (part / divisor).cast(like.dtype) if like.dtype.is_float else part / divisor


@composite
def stacked(flat: Node, like: Node, *, ranks: int) -> Node:
    """The result of gathering one array, with a first axis for the ranks."""
    return reshape(narrow(flat, 0, 0, ranks * like.size), (ranks, *like.shape))
