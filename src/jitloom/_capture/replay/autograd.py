"""Autograd in replays: which arrays need a node, and segments whose outputs are on the tape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from jitloom._capture.program.instructions import Array, Edge, Gradient, Moves, Op, Unread, walk
from jitloom._capture.program.numbers import Number, with_sizes
from jitloom._capture.program.program import Program
from jitloom._capture.replay.intrinsics import zeros
from jitloom._capture.replay.segments import MAX_BINDINGS, Segment, SegmentRunner, verified_call
from jitloom._engine.backends.base import Device
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.node import topological
from jitloom._engine.ops.shapes import identity
from jitloom._engine.runtime.call_sites import Site
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import Value, is_virtual, number
from jitloom._engine.tensor.saved import Pinned
from jitloom._engine.tensor.tape import STOPPED, GradNode, taped


class _Link(NamedTuple):
    """A gradient may flow back from `child` to `parent`."""

    parent: Array
    child: Array


class Activity:
    """Activity analysis: which arrays need an autograd node. In a training step, none does."""

    def __init__(self, program: Program) -> None:
        instructions = list(walk(program.block))
        passes = [each for each in instructions if type(each) is Gradient]
        taped = [x for each in instructions if type(each) is Op for x in _taped_outputs(each)]
        links = [link for each in instructions for link in _links_of(each)]
        freed = set() if passes else {array for _, array, grad_fn in taped if _is_freed(grad_fn)}
        inputs = {edge.array for edge in program.arrays.values() if edge.requires_grad}
        escaping = {edge.array for edge in program.escaping() if edge.requires_grad} - freed
        targets = {edge.array for each in passes for edge in each.targets}
        seeds = {e.array for each in passes for pair in each.seeds for e in pair if e.requires_grad}

        self.runs_backward = bool(passes)
        """Whether the replay itself differentiates."""
        self.visible = escaping | targets
        """The arrays that a gradient may be asked for, besides the inputs."""
        whole = [link for link in links if link.child not in freed]
        moved = [move.target for each in instructions if type(each) is Moves for move in each.moves]
        undecided = {each for each in moved if type(each) is Array and each.may_be_stopped}
        crossed = _between(inputs | self.visible | undecided, escaping | seeds, whole)
        self.results = {link.child for link in crossed}
        """The arrays whose nodes have parents."""
        self.arrays = inputs | targets | self.results | (undecided & escaping)
        """All that have a node."""
        self.arrays |= {link.parent for link in crossed}
        self.arrays.update(*[each.results for each in passes if each.differentiable])
        self.freed = _reached(freed, links) - self.results
        """A backward pass has freed their graph, so another must be refused."""

        in_python = {x for op, x, grad_fn in taped if op.has_python_gradient or grad_fn.hook}
        if not in_python.isdisjoint(self.results | escaping | seeds):
            raise GraphBreak("its result's gradient needs a hook or a Function, which are Python")


def _taped_outputs(op: Op) -> Iterator[tuple[Op, Array, GradNode]]:
    for output, grad_fn in zip(op.outputs, op.grad_fns, strict=False):
        if output is not None and not grad_fn.stopped:
            yield op, output, grad_fn


def _links_of(instruction: object) -> list[_Link]:
    match instruction:
        case Moves(moves=moves):
            return [
                _Link(origin.array, target)
                for target, origin in moves
                if type(target) is Array and type(origin) is Edge and origin.requires_grad
            ]
        case Op(operands=operands):
            parents = [each.array for each in operands if type(each) is Edge and each.requires_grad]
            return [_Link(x, y) for _, y, _ in _taped_outputs(instruction) for x in parents]
        case Gradient(differentiable=True, seeds=seeds, results=results):
            return [_Link(root.array, result) for root, _ in seeds for result in results]
    return []


def _is_freed(node: GradNode) -> bool:
    return node.inputs is None or (type(node.step) is int and node.parents[0].inputs is None)


def _between(starts: set[Array], ends: set[Array], links: list[_Link]) -> list[_Link]:
    """The links that lie on a path from one of `starts` to one of `ends`."""
    after = _reached(starts, links)
    before = _reached(ends, [(child, parent) for parent, child in links])
    return [link for link in links if link.parent in after and link.child in before]


def _reached(starts: set[Array], links: Iterable[tuple[Array, Array]]) -> set[Array]:
    following = defaultdict(list)
    for a, b in links:
        following[a].append(b)
    return set(topological(starts, following.__getitem__))


class _TapeOp(NamedTuple):
    """Operands and parents are slots in one list of values, to which each op appends."""

    call: Call
    site: Site | None
    operands: list[int]
    parents: list[int | None] | None
    """None if the outputs are not taped."""
    leaf: type[GradNode] | None
    may_be_stopped: bool = False


def active_operands(op: Op, activity: Activity) -> list[Edge]:
    if activity.results.isdisjoint(op.outputs):
        return []
    edges = [each for each in op.operands if type(each) is Edge]
    return [edge for edge in edges if edge.requires_grad and edge.array in activity.arrays]


class OpByOp:
    """Records a segment at certain sizes, and so makes the tape that lazy execution would.

    Its slots hold the inputs, the constants, and each op's outputs.
    """

    def __init__(
        self, segment: Segment, activity: Activity, device: Device, sizes: tuple[int, ...]
    ) -> None:
        self._segment, self._activity, self._device = segment, activity, device
        self._size_of = segment.size_of(sizes)
        self._slots: dict[Any, int] = {each: n for n, each in enumerate(segment.inputs)}
        """By variable or, for a constant, by its op and its position among the operands."""
        self._constants: list[Value | None] = []
        for op in segment.ops:
            for position, operand in enumerate(op.operands):
                if type(operand) not in (Edge, Number):
                    self._slots[op, position] = len(self._slots)
                    self._constants.append(self._constant(operand))
        outputs = [array for op in segment.ops for array in op.outputs]
        self._slots |= {array: slot for slot, array in enumerate(outputs, len(self._slots))}
        self._tape_ops = list(map(self._tape_op, segment.ops))
        self._outputs = [self._slots[array] for array in segment.outputs]
        self._saves = {
            self._slots[array]: [
                (who, self._slots[x]) for who, x in array.saves if x in self._slots
            ]
            for array in outputs
            if array is not None and array.saves
        }

    def _constant(self, operand: Any) -> Value | None:
        if type(operand) is Unread:
            return zeros(with_sizes(operand.type, self._size_of), self._device)
        return None if operand is None else number(operand, self._device)

    def _tape_op(self, op: Op) -> _TapeOp:
        call, active = verified_call(op, self._size_of), active_operands(op, self._activity)
        keys = [
            x.array if type(x) is Edge else x if type(x) is Number else (op, position)
            for position, x in enumerate(op.operands)
        ]
        slots = [self._slots[key] for key in keys]
        if not active and self._activity.arrays.isdisjoint(op.outputs):
            return _TapeOp(call, op.site, slots, None, None)
        if not active and len(op.outputs) == 1:
            leaf = self._segment.leaves.get(op.outputs[0], GradNode)
            return _TapeOp(call, op.site, slots, None, leaf)
        pairs = zip(slots, op.operands, strict=True)
        parents = [slot if type(x) is Edge and x in active else None for slot, x in pairs]
        return _TapeOp(call, op.site, slots, parents, None, op.may_be_stopped)

    def run(
        self, nodes: list[GradNode], values: list[Any], numbers: list[Any]
    ) -> tuple[list[Value], list[GradNode]]:
        """The outputs. It empties `values`, so that a flush finds no holder of the rest."""
        device = self._device
        values += [*[number(each, device) for each in numbers], *self._constants]
        nodes += [STOPPED] * (len(values) - len(nodes))
        for call, site, operands, parents, leaf, may_be_stopped in self._tape_ops:
            inputs = [values[n] for n in operands]
            values += (made := record(call, inputs, device, site))
            if parents is None:
                nodes += [leaf()] if leaf else [STOPPED] * len(made)
            else:
                parent_nodes = [STOPPED if n is None else nodes[n] for n in parents]
                if may_be_stopped and all(each.stopped for each in parent_nodes):
                    nodes += [STOPPED] * len(made)
                else:
                    nodes += taped(call, parent_nodes, inputs, made)
        for slot, saves in self._saves.items():
            if nodes[slot].step is not None:
                nodes[slot].storages = [Pinned(who, values[n]) for who, n in saves]
        outputs = [values[n] for n in self._outputs]
        values.clear()
        return outputs, [nodes[n] for n in self._outputs]


@dataclass(slots=True)
class _ProbeCalls:
    left: int | None
    """How many more calls run op by op to see whether a backward pass comes. None is all."""


class _BackwardProbe(Composite[..., Any]):
    """The same as `op`, but it switches to op by op for good once a backward pass crosses it."""

    def __init__(self, op: Composite[..., Any], probes: _ProbeCalls) -> None:
        super().__init__(op.function, tuple(op.sizes), op.name)
        self._probes = probes

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[bool, ...]) -> Composite[..., Any]:
        self._probes.left = None
        return super().derivative(wanted, seeded)


class AutogradRunner:
    """Runs a segment whose outputs may be differentiated later.

    Op by op, a backward pass shares its flush and its activations with the forward pass. As long
    as no backward pass comes, the segment runs as one plan instead, and leaves one autograd node
    whose gradient would recompute it.
    """

    def __init__(
        self, runner: SegmentRunner, activity: Activity, probes: int | None, is_read: bool
    ) -> None:
        self.runner, self.activity, self.is_read = runner, activity, is_read
        self.segment = segment = runner.segment
        made = {array for op in segment.ops for array in op.outputs}
        active = {edge.array for op in segment.ops for edge in active_operands(op, activity)}
        # One node for the segment would hide an inner target or a stop, and repeat collectives
        # and users' own code.
        may_stop = any(each.may_be_stopped for each in segment.outputs)
        runs_once = segment.collectives or any(op.call.op.runs_once for op in segment.ops)
        needs_every_op = runs_once or may_stop or active & made & activity.visible
        self._probes = _ProbeCalls(None if needs_every_op else probes)
        self._identity = _BackwardProbe(identity, self._probes)
        self._whole = _BackwardProbe(segment.composite, self._probes)
        self._calls: BoundedCache[tuple[int, ...], Call] = BoundedCache(MAX_BINDINGS)
        self._recorders: BoundedCache[tuple[int, ...], OpByOp] = BoundedCache(MAX_BINDINGS)
        self._leaves = [
            None if array in activity.results else segment.leaves.get(array, GradNode)
            for array in segment.outputs
        ]
        """For each output that is a leaf, the class of its autograd node."""

    def run(
        self, nodes: list[GradNode], values: list[Value], numbers: list[Any], sizes: tuple[int, ...]
    ) -> list[Any]:
        """The outputs' values, and then their autograd nodes."""
        if self._probes.left != 0:
            return self._op_by_op(nodes, values, numbers, sizes)
        outputs = self.runner.run(values, numbers, sizes, [])
        if numbers:
            values += map(number, numbers, repeat(self.runner.device))
            nodes += [STOPPED] * len(numbers)
        call = self._calls.get(sizes) or self._whole_call(sizes)
        if len(outputs) == 1:
            return [outputs[0], GradNode(call, nodes, values, outputs)]
        found: list[Any] = outputs.copy()
        for position, leaf in enumerate(self._leaves):
            # Each output has a node of its own, so that freeing one leaves the others whole.
            node = leaf() if leaf else GradNode(call, nodes, values, outputs)
            found.append(node if leaf else GradNode(position, (node,)))
        return found

    def _whole_call(self, sizes: tuple[int, ...]) -> Call:
        types = tuple(self.segment.input_types(sizes))
        return self._calls.put(sizes, call_for(self._whole, types, (("sizes", sizes),)))

    def _op_by_op(
        self, nodes: list[GradNode], values: list[Value], numbers: list[Any], sizes: tuple[int, ...]
    ) -> list[Any]:
        if (recorder := self._recorders.get(sizes)) is None:
            with self.runner.tracing_at(sizes):
                recorder = OpByOp(self.segment, self.activity, self.runner.device, sizes)
            self._recorders.put(sizes, recorder)
        outputs, grad_fns = recorder.run(nodes, values, numbers)
        if self.is_read:  # all at once, or each later read would compute the segment again
            flush([value for value in outputs if not is_virtual(value)])
        if self._probes.left is not None:
            self._probes.left -= 1
            for n, leaf in enumerate(self._leaves):
                grad_fns[n] = grad_fns[n] if leaf else self._probed(outputs[n], grad_fns[n])
        return [*outputs, *grad_fns]

    def _probed(self, value: Value, grad_fn: GradNode) -> GradNode:
        return taped(call_for(self._identity, (value.type,), ()), [grad_fn], [value], [value])[0]
