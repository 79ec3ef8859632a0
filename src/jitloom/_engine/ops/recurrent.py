"""Recurrent cells: one step of each kind, and a loop of them over time.

Both take the input's projection, which a layer computes for all times in one product.
"""

from __future__ import annotations

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import TANH, common_dtype, where
from jitloom._engine.ir.loop import loop
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, index
from jitloom._engine.ops.activations import relu, sigmoid
from jitloom._engine.ops.elementwise import as_float, like
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.products import linear
from jitloom._engine.ops.shapes import along, unsqueeze


def _gates(x: Node, count: int) -> list[Node]:
    width = x.shape[-1] // count
    return [narrow(x, x.ndim - 1, n * width, width) for n in range(count)]


def _elman(total: Node, nonlinearity: str) -> Node:
    return TANH(total) if nonlinearity == "tanh" else relu(total)


def _lstm(total: Node, c: Node) -> tuple[Node, Node]:
    """The gates are in the order input, forget, candidate, output."""
    i, f, g, o = _gates(total, 4)
    c = sigmoid(f) * c + sigmoid(i) * TANH(g)
    return sigmoid(o) * TANH(c), c


def _gru(from_input: Node, from_state: Node, h: Node) -> Node:
    """The gates are in the order reset, update, candidate."""
    ours, theirs = _gates(from_input, 3), _gates(from_state, 3)
    reset, update = sigmoid(ours[0] + theirs[0]), sigmoid(ours[1] + theirs[1])
    candidate = TANH(ours[2] + reset * theirs[2])
    return candidate + update * (h - candidate)


@composite
def elman_step(
    projected: Node, h: Node, weight: Node, bias: Node | None, *, nonlinearity: str
) -> Node:
    total = as_float(projected) + linear(as_float(h), weight, bias)
    return like(_elman(total, nonlinearity), projected)


@composite
def lstm_step(
    projected: Node, h: Node, c: Node, weight: Node, bias: Node | None
) -> tuple[Node, Node]:
    h, c = _lstm(as_float(projected) + linear(as_float(h), weight, bias), c)
    return like(h, projected), like(c, projected)


@composite
def gru_step(projected: Node, h: Node, weight: Node, bias: Node | None) -> Node:
    return like(_gru(as_float(projected), linear(as_float(h), weight, bias), h), projected)


@composite
def recurrence(
    projected: Node,
    h: Node,
    c: Node | None,
    weight: Node,
    bias: Node | None,
    projection: Node | None,
    lengths: Node | None,
    *,
    cell: str,
    reverse: bool,
) -> tuple[Node, Node, Node | None]:
    """Each `h` over the times on the first axis of `projected`, then the last `h` and `c`.

    `cell` is "tanh", "relu", "gru" or "lstm". An LSTM's `h` may pass through a `projection`. A
    sample's state stands still at the times past its entry of `lengths`.
    """
    xs, times = [as_float(projected)], projected.shape[0]
    if bias is not None and cell != "gru":
        xs, bias = [xs[0] + bias], None
    if lengths is not None:
        (t,) = axes_over(times)
        xs.append(along(index((t,), t), 0, projected.ndim) < unsqueeze(lengths, axis=-1))

    def step(state: list[Node], slices: list[Node]) -> tuple[list[Node], list[Node]]:
        x, *is_running = slices
        product = linear(state[0], weight, bias)
        if cell == "lstm":
            new = list(_lstm(x + product, state[1]))
            new[0] = new[0] if projection is None else linear(new[0], projection, None)
        else:
            new = [_gru(x, product, state[0]) if cell == "gru" else _elman(x + product, cell)]
        if is_running:
            new = [where(is_running[0], *pair) for pair in zip(new, state, strict=True)]
        return new, new[:1]

    given = [each for each in (h, c) if each is not None]
    others = [each for each in (weight, bias, projection) if each is not None]
    dtype = common_dtype([xs[0], *given, *others])
    init = [each.cast(dtype) for each in given]
    last, (every_h,) = loop(step, init, xs, times, reverse=reverse)
    last_c = None if c is None else like(last[1], projected)
    return like(every_h, projected), like(last[0], projected), last_c
