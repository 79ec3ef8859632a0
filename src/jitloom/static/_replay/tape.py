"""Which arrays need a gradient record in a replay. In a training step, none does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from jitloom._engine.handles.records import Record
from jitloom._engine.ir.capture import Uncapturable
from jitloom.static._program.instructions import Array, Edge, Gradient, Moves, Step, walk
from jitloom.static._program.program import Program


def _is_freed(record: Record) -> bool:
    return record.inputs is None or (type(record.step) is int and record.parents[0].inputs is None)


def _closure(start: Iterable[Array], links: Iterable[tuple[Array, Array]]) -> set[Array]:
    following = defaultdict(list)
    for a, b in links:
        following[a].append(b)
    found = list(seen := set(start))
    for array in found:
        found += [each for each in following[array] if each not in seen]
        seen.update(following[array])
    return seen


class Tape:
    def __init__(self, program: Program) -> None:
        instructions = list(walk(program.block))
        passes = [each for each in instructions if type(each) is Gradient]
        self.is_walked = bool(passes)
        """Whether the replay itself differentiates."""
        links: list[tuple[Array, Array]] = []
        freed: set[Array] = set()
        in_python: set[Array] = set()
        for each in instructions:
            if type(each) is Moves:
                moves: list[Any] = each.moves
                links += [(b.array, a) for a, b in moves if type(b) is Edge and b.flows]
            elif type(each) is Step:
                for output, record in zip(each.outputs, each.records, strict=False):
                    if output is not None and not record.stopped:
                        edges = [x for x in each.operands if type(x) is Edge and x.flows]
                        links += [(edge.array, output) for edge in edges]
                        freed.update([output] if _is_freed(record) and not passes else ())
                        is_hooked = each.has_python_gradient or record.hook is not None
                        in_python.update([output] if is_hooked else ())
            elif type(each) is Gradient and each.differentiable:
                links += [(root.array, result) for root, _ in each.seeds for result in each.results]

        ends = {edge.array for edge in program.escaping() if edge.flows} - freed
        self.visible = ends | {target.array for each in passes for target in each.targets}
        """The arrays that a gradient may be asked for, besides the inputs."""
        ends |= {e.array for each in passes for seed in each.seeds for e in seed if e.flows}
        inputs = {edge.array for edge in program.arrays.values() if edge.flows}
        whole = [(a, b) for a, b in links if b not in freed]
        after = _closure(inputs | self.visible, whole)
        before = _closure(ends, [(b, a) for a, b in whole])
        self.arrays = {x for a, b in whole if a in after and b in before for x in (a, b)}
        self.arrays |= {edge.array for each in passes for edge in each.targets}
        self.arrays |= {array for each in passes if each.differentiable for array in each.results}
        self.results = {b for a, b in whole if a in after and b in before}
        self.arrays |= inputs
        self.freed = _closure(freed, links) - self.results
        """A backward pass has freed their history, so another must be refused."""
        if not in_python.isdisjoint(self.results | ends):
            raise Uncapturable("its result's gradient needs a hook or a Function, which are Python")
