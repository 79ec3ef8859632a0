"""Reverse-mode differentiation of a traced body. It knows no op: each primitive has its rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jitloom._engine.ir.node import Gradients, Node, Primitive, topological


@dataclass(frozen=True)
class WithGradient(Primitive):
    """Its first argument, but differentiated by `rule`, which sees the other arguments.

    Without a rule, no gradient passes.
    """

    rule: Callable[..., Gradients] | None = None

    def gradient(self, grad: Node, out: Node, *args: Node) -> Gradients:
        return (None, *self.rule(grad, out, *args[1:])) if self.rule else ()


@dataclass(frozen=True)
class Projection(Primitive):
    """One of its argument's several results.

    That primitive's `gradient` is called once, with the `ResultGradients`.
    """

    position: int


class ResultGradients(dict[Projection, Node]):
    """The gradients of a node's several results, by projection."""

    def __init__(self, node: Node, saved: Mapping[Node, Node]) -> None:
        self._node, self._saved = node, saved

    def saved_results(self) -> dict[Primitive, Node]:
        """Those that are already computed, by projection."""
        return {x.primitive: y for x, y in self._saved.items() if x.args == (self._node,)}


def detach(x: Node) -> Node:
    return Node(WithGradient(), (x,), x.type)


def value_inputs(node: Node) -> tuple[Node, ...]:
    """The arguments that a node's value depends on."""
    return node.args[:1] if isinstance(node.primitive, WithGradient) else node.args


def backpropagate(
    seeds: Sequence[tuple[Node, Node]], targets: Sequence[Node], saved: Mapping[Node, Node]
) -> list[Node | None]:
    """The gradient of each target, given pairs of an output and its gradient.

    `saved` names nodes that are already computed, so that the rules need not compute them again.
    """
    order = topological(output for output, _ in seeds)
    active = set(targets)
    for node in order:
        if node.dtype.is_float and any(arg in active for arg in node.args):
            active.add(node)

    grads: dict[Node, Any] = {}

    def accumulate(node: Node, grad: Node | None) -> None:
        if grad is not None and node in active:
            grad = grad.cast(node.dtype)
            grads[node] = grads[node] + grad if node in grads else grad

    for output, seed in seeds:
        accumulate(output, seed)
    for node in reversed(order):
        if node not in grads:
            continue
        if isinstance(op := node.primitive, Projection):
            parts = grads.setdefault(node.args[0], ResultGradients(node.args[0], saved))
            parts[op] = parts[op] + grads[node] if op in parts else grads[node]
        else:
            values = [saved.get(each, each) for each in (node, *node.args)]
            contributions = node.primitive.gradient(grads[node], *values)
            for arg, grad in zip(node.args, contributions, strict=False):
                accumulate(arg, grad)
    return [grads.get(target) for target in targets]
