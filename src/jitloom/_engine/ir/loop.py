"""The loop primitive: a body that runs `count` times, and is traced and planned once.

Its operands are the initial carries, then the arrays that each round gets a slice of, then the
invariants. Its results are the final carries, and any value of the body, stacked over the rounds.
Which values those are is no part of the loop. So a gradient can ask for residuals, and still
shares the loop with the forward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, cast

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.autodiff import Projection, WithGradient, backpropagate, value_inputs
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.elementwise import (
    ADD,
    CAST,
    MUL,
    NEG,
    SUB,
    Elementwise,
    constant,
    full_like,
)
from jitloom._engine.ir.expr import Index, as_index, hint
from jitloom._engine.ir.graph import Graph, GraphBuilder, Input, Order, row_major
from jitloom._engine.ir.node import (
    ArrayType,
    Batches,
    Constant,
    Gradients,
    Node,
    Parameter,
    Primitive,
    batch_size,
    topological,
)
from jitloom._engine.ir.reindex import (
    IndexValue,
    Reindex,
    ReindexReduce,
    axes_over,
    broadcast_to,
    index_map,
    reduce,
    reindex,
    repeated,
    reshape,
)
from jitloom._engine.ir.sizes import as_size, specialize_zero_one
from jitloom._engine.ir.transforms import Batcher, push_forward

Step: TypeAlias = Callable[[list[Node], list[Node]], tuple[Sequence[Node], Sequence[Node]]]
"""From the carries and the slices to the next carries and the outputs."""

EXPANSION = 4
"""An element-wise result that is this much larger than all it reads is never stored."""
MAX_HOISTED = 1 << 24
"""In elements. A loop over chunks may be there to save memory."""
_NO_ELEMENTS = ArrayType((), FLOAT32)
"""The type of a loop's own node: a float, so that gradients reach it."""


class LoopBody(NamedTuple):
    parameters: list[Node]
    """One for each operand of the loop."""
    nodes: list[Node]
    """The others, each after its arguments."""
    updates: list[Node]
    """The next value of each carry."""
    values: list[Node]
    """What can be stacked: the outputs, and then every node."""


@dataclass(frozen=True)
class FinalCarry(Projection):
    """A carry after the last round."""

    def tangent(self, tangents: Gradients, out: Node, *args: Node) -> Node | None:
        return None if tangents[0] is None else final_carry(tangents[0], self.position)

    def batched(self, batches: Batches, out: Node, *args: Node) -> Node:
        mapped: Any = batches[0]
        result = final_carry(mapped, self.position)
        size = _loop_of(mapped).body.values[0].extents[0]
        return result if result.ndim > out.ndim else repeated(result, size)


@dataclass(frozen=True)
class Stacked(Projection):
    """One of `LoopBody.values` from each round, at the position of that round's slices."""

    def tangent(self, tangents: Gradients, out: Node, *args: Node) -> Node | None:
        return None if tangents[0] is None else stacked(tangents[0], self.position)

    def batched(self, batches: Batches, out: Node, *args: Node) -> Node:
        mapped: Any = batches[0]
        return _swapped(stacked(mapped, self.position))


@dataclass(frozen=True, repr=False)
class Loop(Primitive):
    count: Index
    """At least 2."""
    reverse: bool
    """Whether the first round takes the last slices."""
    carries: int
    slices: int
    structure: tuple[Any, ...]
    """The body without its gradient rules, which is all that its values depend on."""
    body: LoopBody = field(compare=False)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.count, self.reverse, self.structure))

    def __repr__(self) -> str:
        return f"Loop(count={self.count}, reverse={self.reverse}, {len(self.body.nodes)} nodes)"

    def gradient(self, grad: Any, out: Node, *args: Node) -> Gradients:
        """`grad` has the gradient of each result that has one, by its projection."""
        return _loop_gradient(out, grad)

    def tangent(self, tangents: Gradients, out: Node, *args: Node) -> Node | None:
        """A loop whose results are the tangents of this one's. It carries the values along too."""
        parameters, nodes, updates, values = self.body
        primal, new = self._opened(args)
        for node in nodes:
            new[node] = _with_args(node, new)
        pairs = zip(parameters, tangents, strict=True)
        moving = self._reached(each for each, tangent in pairs if tangent is not None)
        frame, seeds = self._opened(list(map(_or_zeros, tangents, args)))
        seeds = {each: seeds[each] for each in parameters if each in moving and each.dtype.is_float}
        roots = [*updates, *values]
        found = list(map(_or_zeros, push_forward(seeds, roots, new), roots))
        both = _Frame(frame.carries | primal.carries, frame.slices | primal.slices)
        next_carries = [*found[: self.carries], *(new[each] for each in updates)]
        return both.close(next_carries, found[self.carries :], self.count, self.reverse)

    def batched(self, batches: Batches, out: Node, *args: Node) -> Node:
        """One loop on batches. Its values are all batched, and its carries where they must be."""
        parameters, nodes, updates, values = self.body
        batcher, pairs = Batcher(batch_size(batches)), zip(parameters, batches, strict=True)
        mapped = self._reached(each for each, batch in pairs if batch is not None)
        operands = list(args)
        for n, batch in enumerate(batches):
            if parameters[n] in mapped:
                whole = repeated(args[n], batcher.size) if batch is None else batch
                operands[n] = _swapped(whole) if 0 <= n - self.carries < self.slices else whole
        frame, new = self._opened(operands)
        new = {each: batcher.slice_of(x) if each in mapped else x for each, x in new.items()}
        for node in nodes:
            new[node] = _with_args(node, new)
        next_carries: list[Any] = [
            batcher.stack(new[update]) if carry in mapped else new[update]
            for carry, update in zip(parameters, updates, strict=False)
        ]
        outputs: list[Any] = batcher.stacked([new[each] for each in values])
        return frame.close(next_carries, outputs, self.count, self.reverse)

    def _opened(self, operands: Sequence[Node]) -> tuple[_Frame, dict[Node, Node]]:
        """Variables for a body like this one on `operands`, and what stands for each parameter."""
        moving = self.carries + self.slices
        frame = _Frame.of(operands[: self.carries], operands[self.carries : moving])
        given = [*frame.carries, *frame.slices, *operands[moving:]]
        return frame, dict(zip(self.body.parameters, given, strict=True))

    def _reached(self, sources: Iterable[Node]) -> set[Node]:
        """Some parameters, and all that depends on them in any later round."""
        parameters, nodes, updates, _ = self.body
        reached, more = set[Node](), set(sources)
        while more:
            reached = _dependents(nodes, reached | more)
            more = {
                x for x, new in zip(parameters, updates, strict=False) if new in reached
            } - reached
        return reached


def loop(
    step: Step, init: Sequence[Node], xs: Sequence[Node], count: int, *, reverse: bool = False
) -> tuple[list[Node], list[Node]]:
    """The final carries and the stacked outputs. `step` is called once, and may use any node."""
    rounds = specialize_zero_one(as_index(count))
    if any(x.shape[:1] != (count,) for x in xs):
        raise ShapeError(f"A loop of {count} rounds cannot slice {[x.type for x in xs]}.")
    init = [x.cast(x.dtype) for x in init]  # no longer weak
    frame = _Frame.of(init, xs)
    carries, slices = list(frame.carries), list(frame.slices)
    if rounds == 1:
        carries, slices = init, [reshape(x, x.extents[1:]) for x in xs]
    updates, outputs = ([x.cast(x.dtype) for x in part] for part in step(carries, slices))
    if [(x.dtype, x.shape) for x in updates] != [(x.dtype, x.shape) for x in init]:
        before, after = ([x.type for x in each] for each in (init, updates))
        raise ShapeError(f"A loop's round turns carries of {before} into {after}.")
    if rounds == 1:
        return updates, [reshape(y, (1, *y.extents)) for y in outputs]
    if rounds == 0:
        return init, [broadcast_to(constant(0, y.dtype), (0, *y.extents)) for y in outputs]
    frame = frame.with_products_hoisted([*updates, *outputs], rounds)
    node = frame.close(updates, outputs, rounds, reverse)
    finals = [final_carry(node, n) for n in range(len(init))]
    return finals, [stacked(node, n) for n in range(len(outputs))]


def final_carry(node: Node, position: int) -> Node:
    return Node(FinalCarry(position), (node,), node.args[position].type)


def stacked(node: Node, position: int) -> Node:
    op = _loop_of(node)
    value = op.body.values[position]
    return Node(Stacked(position), (node,), ArrayType((op.count, *value.extents), value.dtype))


def nested_nodes(nodes: Iterable[Node]) -> Iterable[Node]:
    """`nodes`, and those in the bodies of the loops among them."""
    for node in nodes:
        yield node
        if isinstance(node.primitive, Loop):
            yield from nested_nodes(node.primitive.body.nodes)


def _loop_of(node: Node) -> Loop:
    assert isinstance(node.primitive, Loop)
    return node.primitive


def _variable(type: ArrayType) -> Node:
    return Node(Parameter(-1), (), ArrayType(type.extents, type.dtype))


def _slice_variable(xs: Node) -> Node:
    return _variable(ArrayType(xs.extents[1:], xs.dtype))


def _or_zeros(node: Node | None, like: Node) -> Node:
    return full_like(like, 0) if node is None else node


def _swapped(x: Node) -> Node:
    """With its first two axes exchanged."""
    first, second, *others = axes_over(*x.extents)
    return reindex(x, (second, first, *others), (first, second, *others), in_bounds=True)


def _with_args(node: Node, new: Mapping[Node, Node]) -> Node:
    return Node(node.primitive, tuple([new.get(arg, arg) for arg in node.args]), node.type)


def _batches(roots: Sequence[Node], stacks: Mapping[Node, Node], count: Index) -> list[Node]:
    """`roots` for all rounds at once, given some nodes for all rounds."""
    batcher, new = Batcher(count), {}
    for node in topological(roots, lambda each: () if each in stacks else each.args):
        if node in stacks:
            new[node] = batcher.slice_of(stacks[node])
        elif any(arg in new for arg in node.args):
            new[node] = _with_args(node, new)
    return cast("list[Node]", batcher.stacked([new[root] for root in roots]))


def _dependents(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def _virtual(order: Iterable[Node]) -> set[Node]:
    """The nodes that are better recomputed than stored: views, constants and outer products."""
    footprints: dict[Node, int] = {}
    virtual = set()
    for node in order:
        op, size = node.primitive, hint(node.type.size)
        read = max([footprints[arg] for arg in value_inputs(node)], default=0)
        is_view = isinstance(op, Reindex) and len(node.args) == 1
        is_expanded = (
            isinstance(op, Elementwise | Reindex | WithGradient) and EXPANSION * read < size
        )
        if is_view or is_expanded or isinstance(op, Constant | IndexValue) or _is_number(node):
            virtual.add(node)
            size = min(read, size)
        footprints[node] = size
    return virtual


def _is_number(node: Node) -> bool:
    return node.primitive is CAST and node.args[0].type.weak


def _is_sum(node: Node) -> bool:
    op = node.primitive
    return isinstance(op, ReindexReduce) and op.op == "add" and not op.onto


class _Frame(NamedTuple):
    """The variables of a body that is being built, each with the operand that it comes from."""

    carries: dict[Node, Node]
    slices: dict[Node, Node]

    @classmethod
    def of(cls, init: Sequence[Node], xs: Sequence[Node]) -> _Frame:
        return cls({_variable(x.type): x for x in init}, {_slice_variable(x): x for x in xs})

    def with_products_hoisted(self, roots: Sequence[Node], count: Index) -> _Frame:
        """A slice times an invariant matrix needs no carry, so all rounds make one large GEMM."""
        order = topological(roots)
        virtual = _virtual(order)
        carried, varying = _dependents(order, self.carries), _dependents(order, self.slices)
        sizes = ((node, hint(count * node.type.size)) for node in varying - carried)
        blocked = carried | _dependents(
            order, (n for n, size in sizes if size > MAX_HOISTED and n not in virtual)
        )

        def is_projection(node: Node) -> bool:
            if not (_is_sum(node) and node.args[0].primitive is MUL):
                return False
            factors = node.args[0].args
            is_shared = sum(factor in varying for factor in factors) == 1
            return is_shared and all(isinstance(factor.primitive, Reindex) for factor in factors)

        products = [node for node in order if node not in blocked and is_projection(node)]
        if not products:
            return self
        batches = _batches(products, self.slices, count)
        return _Frame(self.carries, self.slices | dict(zip(products, batches, strict=True)))

    def close(
        self, updates: Sequence[Node], outputs: Sequence[Node], count: Index, reverse: bool
    ) -> Node:
        """The loop's node. What no round changes is computed before it, and becomes an operand."""
        roots, variables = [*updates, *outputs], self.carries | self.slices
        everything = topological(roots)
        inside = _dependents(everything, variables) | _virtual(everything)
        inside.difference_update(variables)
        order = topological(roots, lambda node: node.args if node in inside else ())
        slices = [node for node in order if node in self.slices]
        invariants = [node for node in order if node not in inside and node not in variables]
        operands = [*self.carries, *slices, *invariants]
        new = {old: Node(Parameter(n), (), old.type) for n, old in enumerate(operands)}
        for node in order:
            if node in inside:
                new[node] = _with_args(node, new)
        nodes, numbers = list(new.values()), {node: n for n, node in enumerate(new.values())}
        results = [new[root] for root in roots]
        structure = (
            tuple([(_without_rule(n), n.type, *map(numbers.get, n.args)) for n in nodes]),
            tuple(map(numbers.get, results)),
        )
        cut, carries = len(operands), len(updates)
        body = LoopBody(nodes[:cut], nodes[cut:], results[:carries], results[carries:] + nodes)
        op = Loop(count, reverse, carries, len(slices), structure, body)
        return Node(op, tuple([variables.get(node, node) for node in operands]), _NO_ELEMENTS)


def _without_rule(node: Node) -> Primitive:
    return WithGradient() if isinstance(node.primitive, WithGradient) else node.primitive


def _replayed(node: Node) -> tuple[dict[Node, Node], dict[Node, Node]]:
    """For a later loop over the same rounds: each value of the body, and the slices that they are.

    Only those that the later loop reads are ever stacked.
    """
    op = _loop_of(node)
    parameters, nodes, _, values = op.body
    positions = {value: n for n, value in enumerate(values)}
    new: dict[Node, Node] = {}
    slices: dict[Node, Node] = {}

    def slice_of(xs: Node) -> Node:
        slices[variable := _slice_variable(xs)] = xs
        return variable

    for n, (parameter, operand) in enumerate(zip(parameters, node.args, strict=True)):
        operand = stacked(node, positions[parameter]) if n < op.carries else operand
        new[parameter] = slice_of(operand) if n < op.carries + op.slices else operand
    virtual = _virtual(parameters + nodes)
    for each in nodes:
        is_recomputed = each in virtual or isinstance(each.primitive, Loop)
        new[each] = (
            _with_args(each, new) if is_recomputed else slice_of(stacked(node, positions[each]))
        )
    return new, slices


def _loop_gradient(node: Node, seeds: Mapping[Projection, Node]) -> Gradients:
    """A loop in the other direction, which carries the carries' gradients."""
    op = _loop_of(node)
    parameters, _, updates, values = op.body
    saved, slices = _replayed(node)
    pairs: list[tuple[Node, Node]] = []
    for result, seed in seeds.items():
        if isinstance(result, Stacked):
            slices[variable := _slice_variable(seed)] = seed
            pairs.append((values[result.position], variable))
    targets = [each for each in parameters if each.dtype.is_float and not each.type.weak]

    # A carry that leads to no seed gets no gradient: zeros could meet an infinite slope.
    carried: dict[int, Node] = {}
    reached = [result.position for result in seeds if isinstance(result, FinalCarry)]
    while True:
        carried |= {n: _variable(parameters[n].type) for n in reached}
        seeded = pairs + [(updates[n], variable) for n, variable in carried.items()]
        grads = dict(zip(targets, backpropagate(seeded, targets, saved), strict=True))
        with_gradient = (n for n in range(op.carries) if grads.get(parameters[n]) is not None)
        if not (reached := [n for n in with_gradient if n not in carried]):
            break

    carries = {x: _or_zeros(seeds.get(FinalCarry(n)), x) for n, x in carried.items()}
    backward = [_or_zeros(grads[parameters[n]], x) for n, x in carried.items()]
    found = {n: g for n, each in enumerate(parameters) if (g := grads.get(each)) is not None}
    outputs = {n: grad for n, grad in found.items() if n >= op.carries}
    frame = _Frame(carries, slices)
    rounds = _Rounds(frame, backward, list(outputs.values()), op.count, not op.reverse)
    results = {n: final_carry(rounds.node, position) for position, n in enumerate(carried)}
    for n, grad in outputs.items():
        results[n] = rounds.stack(grad) if n < op.carries + op.slices else rounds.sum(grad)
    return [results.get(n) for n in range(len(parameters))]


class _Rounds:
    """A loop, and the stacks and the sums over its rounds of anything that `roots` depend on."""

    def __init__(
        self, frame: _Frame, updates: list[Node], roots: list[Node], count: Index, reverse: bool
    ) -> None:
        order = topological([*updates, *roots])
        self._count = count
        self._varying = _dependents(order, frame.carries | frame.slices)
        self._virtual = _virtual(order)
        self._recurrent = set(topological(updates))
        outputs = [n for n in order if n in self._varying and n not in frame.slices]
        self.node = frame.close(updates, outputs, count, reverse)
        self._stacks = frame.slices | {x: stacked(self.node, n) for n, x in enumerate(outputs)}

    def stack(self, node: Node) -> Node:
        if node not in self._varying:
            return broadcast_to(node, (self._count, *node.extents))
        return self._batched(node) if node in self._virtual else self._stacks[node]

    def _batched(self, node: Node) -> Node:
        """The same op on the stacks of its arguments, after the loop."""
        stacks = {x: self.stack(x) for x in node.args if x in self._varying}
        return _batches([node], stacks, self._count)[0]

    def sum(self, node: Node) -> Node:
        """The rounds become one more axis of a reduction, so a weight's gradient is one GEMM."""
        op = node.primitive
        if node not in self._varying:
            return node * as_size(self._count)
        if node not in self._recurrent:
            if op is CAST:
                return self.sum(node.args[0]).cast(node.dtype)
            if self._commutes_with_sum(node):
                return Node(op, tuple(map(self.sum, node.args)), node.type)
            if _is_sum(node):
                return self._joint_sum(node)
        return reduce("add", self._terms(node), [0])

    def _commutes_with_sum(self, node: Node) -> bool:
        if node.primitive in (ADD, SUB, NEG):
            return True
        if len(node.args) != 1:
            return False
        (arg,) = node.args
        is_outer_sum = _is_sum(node) and arg not in self._recurrent and arg.primitive is not MUL
        return isinstance(node.primitive, Reindex) or is_outer_sum

    def _terms(self, node: Node) -> Node:
        is_product = node.primitive is MUL and node in self._varying - self._recurrent
        return self._batched(node) if is_product else self.stack(node)

    def _joint_sum(self, node: Node) -> Node:
        source, *lookups = node.args
        stacks = {each: self.stack(each) for each in lookups if each in self._varying}
        (by_round,) = _batches([node], stacks | {source: self._terms(source)}, self._count)
        assert isinstance(by_round.primitive, ReindexReduce)
        old = by_round.primitive.map
        map = index_map(old.axes, old.target[1:], old.index[1:], where=old.mask, in_bounds=True)
        return Node(ReindexReduce("add", map), by_round.args, node.type)


class RoundGraph(NamedTuple):
    """The part of a body that some results need, as a device runs it."""

    graph: Graph
    """From the carries, the slices and the invariants to the next carries and the values."""
    operands: list[Node]
    """For each input."""
    carries: int
    slices: int
    outputs: dict[Primitive, int]
    """For each result."""


def round_graph(
    node: Node, results: Iterable[Primitive], order_of: Callable[[Node], Order]
) -> RoundGraph:
    """`order_of` gives an invariant's layout. All else is row-major."""
    op, builder = _loop_of(node), GraphBuilder()
    parameters, nodes, updates, values = op.body
    new = {each: builder.add(each.primitive, (), each.type, -1) for each in parameters}
    for each in nodes:
        args = tuple([new[arg] for arg in value_inputs(each)])
        new[each] = builder.add(each.primitive, args, each.type, node.origin)
    update_of = {new[each]: new[update] for each, update in zip(parameters, updates, strict=False)}
    roots = {
        result: new[(parameters if isinstance(result, FinalCarry) else values)[result.position]]
        for result in results
        if isinstance(result, Projection)
    }
    live = set(topological(roots.values(), lambda x: [update_of[x]] if x in update_of else x.args))

    kept = [n for n, each in enumerate(parameters) if new[each] in live]
    carries = [n for n in kept if n < op.carries]
    first_invariant = op.carries + op.slices
    inputs = [
        Input(x, row_major(x.type), is_invariant=False)
        if n < first_invariant
        else Input(x, order_of(node.args[n]), is_invariant=True)
        for n, x in ((n, new[parameters[n]]) for n in kept)
    ]
    outputs = [new[updates[n]] for n in carries]
    places: dict[Primitive, int] = {}
    for result, root in roots.items():
        if isinstance(result, FinalCarry):
            places[result] = carries.index(result.position)
            continue
        if root not in outputs:
            outputs.append(root)
        places[result] = outputs.index(root)
    slices = sum(op.carries <= n < first_invariant for n in kept)
    graph = builder.finish(tuple(inputs), tuple(outputs))
    return RoundGraph(graph, [node.args[n] for n in kept], len(carries), slices, places)


def results_of_loops(nodes: Iterable[Node]) -> dict[Node, list[Primitive]]:
    found: dict[Node, list[Primitive]] = {}
    for node in nodes:
        if isinstance(node.primitive, FinalCarry | Stacked):
            found.setdefault(node.args[0], []).append(node.primitive)
    return found
