"""Which arrays need a gradient grad_fn in a replay. In a training step, none does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jitloom._capture.program.instructions import Array, Edge, Gradient, Moves, Op, walk
from jitloom._capture.program.program import Program
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.records import GradNode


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
            raise Uncapturable("its result's gradient needs a hook or a Function, which are Python")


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
            return [
                _Link(x, output) for _, output, _ in _taped_outputs(instruction) for x in parents
            ]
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
    seen, waiting = set(starts), list(starts)
    while waiting:
        for each in following[waiting.pop()]:
            if each not in seen:
                seen.add(each)
                waiting.append(each)
    return seen
