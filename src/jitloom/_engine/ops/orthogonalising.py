"""Bringing a matrix's singular values near 1, with products alone."""

from __future__ import annotations

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import MAXIMUM, SQRT
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import reduce
from jitloom._engine.ops.products import matmul
from jitloom._engine.ops.shapes import permute


@composite
def orthogonalised(x: Node, a: Node, b: Node, c: Node, eps: Node, *, steps: int) -> Node:
    """Newton and Schulz's iteration, which maps each singular value s to a s + b s^3 + c s^5."""
    if x.shape[0] > x.shape[1]:
        wide = orthogonalised(permute(x, axes=(1, 0)), a, b, c, eps, steps=steps)
        return permute(wide, axes=(1, 0))
    x = x / MAXIMUM(SQRT(reduce("add", x * x, [0, 1])), eps.cast(x.dtype))
    for _ in range(steps):
        gram = matmul(x, permute(x, axes=(1, 0)))
        x = x * a + matmul(gram * b + matmul(gram, gram) * c, x)
    return x
