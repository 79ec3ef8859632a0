"""A whole flush as one graph of primitives: what a device is asked to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

from numpy.typing import NDArray

from jitloom._engine.ir.autodiff import WithGradient, value_inputs
from jitloom._engine.ir.collective import Start
from jitloom._engine.ir.composite import Body
from jitloom._engine.ir.node import ArrayType, Node, Parameter, Primitive, topological

Order: TypeAlias = tuple[int, ...]
"""A dense layout: the axes of extent other than 1, from outermost in memory to innermost."""


@lru_cache(maxsize=4096)
def row_major(type: ArrayType) -> Order:
    return tuple([axis for axis, extent in enumerate(type.extents) if extent != 1])


@dataclass(frozen=True)
class Input:
    node: Node
    order: Order
    donated: bool = False
    """Nothing reaches this buffer after the flush, so an output may be written over it."""
    is_invariant: bool | None = None
    """In a loop's body: whether every round gets the same array."""

    @property
    def is_lasting(self) -> bool:
        """Whether it outlives the run, as a weight does in inference."""
        return not self.donated and self.is_invariant is None


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Input, ...]
    nodes: list[Node]
    """Each after its arguments, and otherwise in the order of recording."""
    outputs: tuple[Node, ...]

    def readers(self) -> dict[Node, list[Node]]:
        """Each node's readers, once for each use. An output counts as a reader of itself."""
        readers = {output: [output] for output in self.outputs}
        for node in self.nodes:
            for arg in node.args:
                readers.setdefault(arg, []).append(node)
        return readers

    def rewritten(self, rule: Callable[[Node, Node], Node]) -> Graph:
        """Replace each node by `rule(node with its arguments replaced, node as it was)`.

        Equal nodes become one, and those that no output needs are dropped.
        """
        builder = GraphBuilder()
        new: dict[Node, Node] = {}
        for old in self.nodes:
            node = builder.add(old.primitive, tuple([new[a] for a in old.args]), old.type, old)
            result = rule(node, old)
            new[old] = node if result is node else builder.adopt(result, old.origin)
        inputs = tuple([replace(i, node=new.get(i.node, i.node)) for i in self.inputs])
        return builder.finish(inputs, tuple([new[output] for output in self.outputs]))

    def replaced(self, replacements: Mapping[Node, Node]) -> Graph:
        """With other nodes in place of some. These may be built on any that do not need them."""

        def inputs(node: Node) -> Sequence[Node]:
            return (replacements[node],) if node in replacements else node.args

        live, builder = set(topological(self.outputs, inputs)), GraphBuilder()
        new: dict[Node, Node] = {}
        for root in (node for node in self.nodes if node in live):
            for node in topological([root], lambda n: () if n in new else inputs(n)):
                if node in replacements:
                    new[node] = new[replacements[node]]
                elif node not in new:
                    node.origin = root.origin if node.origin < 0 and node.args else node.origin
                    args = tuple([new[arg] for arg in node.args])
                    new[node] = builder.add(node.primitive, args, node.type, node)
        return builder.finish(self.inputs, tuple([new[output] for output in self.outputs]))


class GraphBuilder:
    """Collects nodes in order, and gives back the earlier one when a node comes twice."""

    def __init__(self) -> None:
        self._known: dict[tuple[Primitive, tuple[Node, ...], ArrayType], Node] = {}
        self._members: set[Node] = set()
        self._last_start: tuple[Node, ...] = ()

    def add(
        self, primitive: Primitive, args: tuple[Node, ...], type: ArrayType, like: Node | int
    ) -> Node:
        """`like` is the origin, or a node that has it and can be reused if its args still fit."""
        if isinstance(primitive, WithGradient):
            return args[0]
        if isinstance(like, int):
            node = Node(primitive, args, type, like)
        else:
            node = like if like.args == args else Node(primitive, args, type, like.origin)
        node = self._known.setdefault((primitive, args, type), node)
        self._members.add(node)
        return node

    def adopt(self, root: Node, origin: int) -> Node:
        """Add nodes that were built outside, on top of members."""
        new: dict[Node, Node] = {}
        for node in topological([root], lambda n: () if n in self._members else n.args):
            if node not in self._members:
                args = tuple([new.get(arg, arg) for arg in node.args])
                node.origin = origin
                new[node] = self.add(node.primitive, args, node.type, node)
        return new.get(root, root)

    def inline(self, body: Body, operands: Mapping[int, Node], origin: int) -> list[Node | None]:
        new: dict[Node, Node] = {}
        for node in body.nodes:
            if isinstance(node.primitive, Parameter):
                new[node] = operands[node.primitive.position]
                continue
            args = tuple([new[arg] for arg in value_inputs(node)])
            if isinstance(node.primitive, Start):  # a chain keeps collectives apart and in order
                new[node] = self.add(node.primitive, args + self._last_start, node.type, origin)
                self._last_start = (new[node],)
            else:
                new[node] = self.add(node.primitive, args, node.type, origin)
        return [None if output is None else new[output] for output in body.outputs]

    def finish(self, inputs: tuple[Input, ...], outputs: tuple[Node, ...]) -> Graph:
        live = set(outputs)
        for node in reversed(self._known.values()):
            if node in live:
                live.update(node.args)
        return Graph(inputs, [node for node in self._known.values() if node in live], outputs)


def logical_view(flat: NDArray[Any], shape: Sequence[int], order: Order) -> NDArray[Any]:
    """The array of `shape` whose elements lie in `flat` as `order` says."""
    physical = flat.reshape([shape[axis] for axis in order])
    return physical.transpose(sorted(range(len(order)), key=order.__getitem__)).reshape(shape)
