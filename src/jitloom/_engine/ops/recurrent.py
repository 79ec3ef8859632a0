"""Recurrent cells: one step of each kind, and a run of steps over time.

Both take the input's projection, which a layer computes for all times in one product.
"""

from __future__ import annotations

from jitloom._engine.ir.autodiff import WithGradient
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import TANH, full_like, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, reduce, reindex
from jitloom._engine.ops.activations import relu, sigmoid
from jitloom._engine.ops.elementwise import as_float, like
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.manipulation import stack
from jitloom._engine.ops.products import linear, matmul
from jitloom._engine.ops.shapes import crop_or_pad, unsqueeze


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


class _StateProduct:
    """`addends[t] + h @ weight.T` at each time `t`.

    Step by step, the weight's gradient would be a long sum of thin products. The gradient of
    `addends` holds that of every step's result, so one product with all the states gives it.
    """

    def __init__(self, addends: Node, weight: Node) -> None:
        self._weight = weight
        self._states: dict[int, Node] = {}
        self._addends = Node(WithGradient(self._gradient), (addends, addends, weight), addends.type)

    def __call__(self, t: int, h: Node) -> Node:
        self._states[t] = h
        product = linear(h, self._weight, None)
        rule = WithGradient(lambda grad, out, h, weight: [matmul(grad, weight)])
        return _at(self._addends, t) + Node(rule, (product, h, self._weight), product.type)

    def _gradient(self, grad: Node, out: Node, addends: Node, weight: Node) -> list[Node]:
        states = stack(*[h for _, h in sorted(self._states.items())], axis=0)
        *samples, row, column = space = axes_over(*states.shape[:-1], *weight.shape)
        left = reindex(grad, space, (*samples, row), in_bounds=True)
        right = reindex(states, space, (*samples, column), in_bounds=True)
        return [grad, reduce("add", left * right, range(len(samples)))]


def _at(x: Node, t: int) -> Node:
    space = axes_over(*x.shape[1:])
    return reindex(x, space, (t, *space), in_bounds=True)


@composite
def unrolled(
    projected: Node,
    h: Node,
    c: Node | None,
    weight: Node,
    bias: Node | None,
    projection: Node | None,
    lengths: Node | None,
    *,
    cell: str,
    steps: int,
    reverse: bool,
) -> tuple[Node, Node, Node | None]:
    """Each `h` over the times on the first axis of `projected`, then the last `h` and `c`.

    `cell` is "tanh", "relu", "gru" or "lstm". An LSTM's `h` may pass through a `projection`. A
    sample's state stands still at the times past its entry of `lengths`. The graph has
    `steps` steps; given `lengths`, those may be more than the times, which can then vary.
    """
    inputs = crop_or_pad(as_float(projected), steps, *projected.shape[1:])
    h, c = as_float(h), None if c is None else as_float(c)
    addends = full_like(inputs, 0) if cell == "gru" else inputs
    product = _StateProduct(addends if bias is None else addends + bias, weight)
    outputs = {}
    for t in reversed(range(steps)) if reverse else range(steps):
        if c is not None:
            new_h, new_c = _lstm(product(t, h), c)
            new_h = new_h if projection is None else linear(new_h, projection, None)
            c = _masked_update(t, lengths, new_c, c)
        elif cell == "gru":
            new_h = _gru(_at(inputs, t), product(t, h), h)
        else:
            new_h = _elman(product(t, h), cell)
        outputs[t] = h = _masked_update(t, lengths, new_h, h)
    every_h = stack(*[outputs[t] for t in range(steps)], axis=0)
    every_h = crop_or_pad(every_h, projected.shape[0], *every_h.shape[1:])
    return like(every_h, projected), like(h, projected), None if c is None else like(c, projected)


def _masked_update(t: int, lengths: Node | None, new: Node, old: Node) -> Node:
    return new if lengths is None else where(unsqueeze(lengths, axis=-1) > t, new, old)
