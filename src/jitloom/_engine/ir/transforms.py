"""Batching and forward-mode differentiation of composites, by the rules of their primitives.

Each gives another composite, so the result is again one cached call that can be transformed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

from jitloom._engine.ir.autodiff import WithGradient, backpropagate, detach
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.elementwise import full_like
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.node import ArrayType, Gradients, Node, Primitive, topological
from jitloom._engine.ir.reindex import reduce, repeated

Op = Composite[..., Any]


def _derived(op: Op, name: str, body: Any, mask: tuple[bool, ...]) -> Op:
    found = op._derivatives.get((body, mask))
    if found is None:
        made = Composite(partial(body, op, mask), tuple(op.sizes), name)
        found = op._derivatives.setdefault((body, mask), made)
    return found


# Batching


def batched_op(op: Op, mask: tuple[bool, ...]) -> Op:
    """`op` for each slice along the first axis of the operands in `mask`, and of every output."""
    return _derived(op, op.name, _batched_body, mask)


def _batched_body(op: Op, mask: tuple[bool, ...], /, *operands: Any, **attributes: Any) -> Any:
    batcher = Batcher(next(compress(operands, mask)).extents[0])
    slices = [batcher.slice_of(x) if m else x for x, m in zip(operands, mask, strict=True)]
    result = op(*slices, **attributes)
    return tuple(batcher.stacked(result)) if isinstance(result, tuple) else batcher.stack(result)


@dataclass(frozen=True)
class _Slice(Primitive):
    """Stands for any one slice of an array, while a function of that slice is traced."""


class Batcher:
    """Turns the nodes that are built on slices into nodes with a first axis of `size`."""

    def __init__(self, size: Index) -> None:
        self.size = size
        self._batches: dict[Node, Node | None] = {}
        """None for a node that is the same in all slices."""
        self._oldest = 0

    def slice_of(self, batch: Node) -> Node:
        node = Node(_Slice(), (), ArrayType(batch.extents[1:], batch.dtype, batch.type.weak))
        self._oldest = self._oldest or node.serial
        self._batches[node] = batch
        return node

    def batch_of(self, root: Node) -> Node | None:
        """None if `root` depends on no slice."""
        known = self._batches
        for node in topological([root], self._unvisited_args):
            if node not in known:
                batches = [known.get(arg) for arg in node.args]
                known[node] = self._apply(node, batches) if _any_node(batches) else None
        return known[root]

    def stack(self, node: Node | None) -> Node | None:
        """Its batch, which is a broadcast if it depends on no slice."""
        if node is None:
            return None
        batch = self.batch_of(node)
        return repeated(node, self.size) if batch is None else batch

    def stacked(self, nodes: Sequence[Node | None]) -> list[Node | None]:
        return [*map(self.stack, nodes)]

    def _unvisited_args(self, node: Node) -> tuple[Node, ...]:
        return () if node.serial < self._oldest or node in self._batches else node.args

    def _apply(self, node: Node, batches: list[Node | None]) -> Node:
        primitive = node.primitive
        if not isinstance(primitive, WithGradient):
            return primitive.batched(batches, node, *node.args)
        value: Any = self.stack(node.args[0])
        if primitive.rule is None:
            return detach(value)
        pairs = zip(node.args[1:], batches[1:], strict=True)
        args = [arg if batch is None else batch for arg, batch in pairs]
        mask = [batch is not None for batch in batches[1:]]
        rule = partial(self._gradient, primitive.rule, mask)
        return Node(WithGradient(rule), (value, *args), value.type)

    def _gradient(
        self, rule: Any, mask: list[bool], grad: Node, out: Node, *args: Node
    ) -> Gradients:
        """A declared gradient for each slice. An argument that the slices share gets their sum."""
        slices = [self.slice_of(x) if m else x for x, m in zip(args, mask, strict=True)]
        grads = self.stacked(rule(self.slice_of(grad), self.slice_of(out), *slices))
        pairs = zip(grads, mask, strict=False)
        return [each if each is None or m else reduce("add", each, [0]) for each, m in pairs]


def _any_node(nodes: Sequence[Node | None]) -> bool:
    return any(node is not None for node in nodes)


# Forward mode


def tangent_op(op: Op, mask: tuple[bool, ...]) -> Op:
    """The composite that computes the tangent of each output of `op`, or None if it has none.

    It takes the operands of `op`, its outputs, and a tangent for each operand in `mask`.
    """
    return _derived(op, f"{op.name}.jvp", _tangent_body, mask)


def _tangent_body(op: Op, mask: tuple[bool, ...], /, *args: Any, **attributes: Any) -> Any:
    first_seed = len(args) - sum(mask)
    operands, given, seeds = args[: len(mask)], args[len(mask) : first_seed], args[first_seed:]
    result = op(*operands, **attributes)
    outputs = result if isinstance(result, tuple) else (result,)
    tangents = push_forward(
        dict(zip(compress(operands, mask), seeds, strict=True)),
        outputs,
        {out: saved for out, saved in zip(outputs, given, strict=True) if out is not None},
    )
    return tangents[0] if len(tangents) == 1 else tuple(tangents)


def push_forward(
    seeds: Mapping[Node, Node], outputs: Sequence[Node | None], saved: Mapping[Node, Node]
) -> list[Node | None]:
    """The tangent of each output, given those of some nodes. `saved` is as for `backpropagate`."""

    def differentiable_args(node: Node) -> tuple[Node, ...]:
        if node in seeds or not node.dtype.is_float:
            return ()
        return node.args[1:] if isinstance(node.primitive, WithGradient) else node.args

    tangents: dict[Node | None, Node] = dict(seeds.items())
    for node in topological([x for x in outputs if x is not None], differentiable_args):
        if any(arg in tangents for arg in differentiable_args(node)):
            given = [tangents.get(arg) for arg in node.args]
            values = [saved.get(each, each) for each in (node, *node.args)]
            tangent = node.primitive.tangent(given, *values)
            if tangent is NotImplemented:
                tangent = _transposed_gradient(node.primitive, given, *values)
            if tangent is not None:
                tangents[node] = tangent.cast(node.dtype)
    return [*map(tangents.get, outputs)]


def _transposed_gradient(
    primitive: Primitive, tangents: Gradients, out: Node, *args: Node
) -> Node | None:
    """A reverse rule is linear in its gradient, so its own reverse rule is the forward rule."""
    probe = detach(full_like(out, 0))
    pairs = zip(primitive.gradient(probe, out, *args), tangents, strict=False)
    seeds = [(grad, tangent) for grad, tangent in pairs if grad is not None and tangent is not None]
    return backpropagate(seeds, [probe], {})[0]
