"""One step of each kind of recurrent cell.

A step takes the input's projection, which a layer computes for all times in one product.
"""

from __future__ import annotations

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import TANH
from jitloom._engine.ir.node import Node
from jitloom._engine.maths.activations import relu, sigmoid
from jitloom._engine.maths.indexing import narrow
from jitloom._engine.maths.products import linear
from jitloom._engine.maths.reductions import as_float, like


def _gates(x: Node, count: int) -> list[Node]:
    width = x.shape[-1] // count
    return [narrow(x, x.ndim - 1, n * width, width) for n in range(count)]


@composite
def elman_step(
    projected: Node, h: Node, weight: Node, bias: Node | None, *, nonlinearity: str
) -> Node:
    total = as_float(projected) + linear(as_float(h), weight, bias)
    return like(TANH(total) if nonlinearity == "tanh" else relu(total), projected)


@composite
def lstm_step(
    projected: Node, h: Node, c: Node, weight: Node, bias: Node | None
) -> tuple[Node, Node]:
    """The gates are in the order input, forget, candidate, output."""
    i, f, g, o = _gates(as_float(projected) + linear(as_float(h), weight, bias), 4)
    c = sigmoid(f) * c + sigmoid(i) * TANH(g)
    return like(sigmoid(o) * TANH(c), projected), like(c, projected)


@composite
def gru_step(projected: Node, h: Node, weight: Node, bias: Node | None) -> Node:
    """The gates are in the order reset, update, candidate."""
    ours, theirs = _gates(as_float(projected), 3), _gates(linear(as_float(h), weight, bias), 3)
    reset, update = sigmoid(ours[0] + theirs[0]), sigmoid(ours[1] + theirs[1])
    candidate = TANH(ours[2] + reset * theirs[2])
    return like(candidate + update * (h - candidate), projected)
