"""The sizes that each segment may meet, found by running only the host's instructions."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import Any

from jitloom._capture.program import instructions as ir
from jitloom._capture.program.instructions import Block
from jitloom._capture.program.numbers import FUNCTIONS, Number
from jitloom._capture.replay.segments import Segment

MAX_STARTS = 81
MAX_PATHS = 24
ITERATIONS = 5
LONG = 600, 1100, 2500
"""Attention changes its method at such lengths."""
_READ_INTS = 5, 2, 1, 0

Known = dict[Number, Any]
"""The numbers on one path. Those that depend on data are None or absent."""


def sample_sizes(
    block: Block, extents: Mapping[Number, int]
) -> dict[Segment, list[tuple[int, ...]]]:
    """`extents` has the user's examples. The most general come first, and so cover most others."""
    rng = random.Random(0)
    met: dict[Segment, dict[tuple[int, ...], None]] = defaultdict(dict)
    hints = [int(each.hint) for each in extents]
    has_loop = any(type(each) is ir.Loop for each in ir.walk(block))  # each start would cost much
    starts = [*_starts(hints, rng), *(() if has_loop else _shrinking(hints))]
    for start in dict.fromkeys([*starts, tuple(extents.values())]):
        _Paths(met, rng).run(block, [dict(zip(extents, start, strict=True))])
    return {segment: sorted(found, key=_smallness) for segment, found in met.items()}


def _groups(hints: list[int]) -> Iterator[tuple[int, list[bool]]]:
    """Extents to change together, with their hint: those that are alike, and each on its own."""
    yield from ((hint, [each == hint for each in hints]) for hint in dict.fromkeys(hints))
    yield from ((hint, [n == m for m in range(len(hints))]) for n, hint in enumerate(hints))


def _shrinking(hints: list[int]) -> Iterator[tuple[int, ...]]:
    """So that each stride or window in turn leaves an extent of 1, also in a batch of 1."""
    for size, group in _groups(hints):
        while (size := size * 3 // 4 if size > 16 else size - 1) > 2:
            start = [size if moves else own for moves, own in zip(group, hints, strict=True)]
            yield from (tuple(start), (1, *start[1:]))


def _starts(hints: list[int], rng: random.Random) -> Iterator[tuple[int, ...]]:
    """Extents that must agree are common, and so are those that must stay as they are."""
    yield tuple(hints)
    for hint, group in _groups(hints):
        for size in (hint + 1, 2 * hint, 3, 2, 1, *LONG):
            yield tuple([size if moves else own for moves, own in zip(group, hints, strict=True)])
    for sizes in islice(product(*[(hint, 2, 1) for hint in dict.fromkeys(hints)]), MAX_STARTS):
        yield tuple(map(dict(zip(dict.fromkeys(hints), sizes, strict=True)).__getitem__, hints))
    yield from islice(product(*[dict.fromkeys((hint, 2, 1)) for hint in hints]), MAX_STARTS)
    top = max(hints, default=0)
    for _ in range(MAX_STARTS if hints else 0):
        few = [rng.choice([1, top, 2 * top, *rng.sample(range(2, top + 9), 2)])]
        few += [rng.randint(2, 9), rng.randint(2, 2 * top)]
        yield tuple([rng.choice([*few, *few, hint]) for hint in hints])


def _smallness(sizes: tuple[int, ...]) -> int:
    return sum(abs(size) < 2 for size in sizes)


class _Paths:
    def __init__(self, met: dict[Segment, dict[tuple[int, ...], None]], rng: random.Random):
        self.met, self.rng = met, rng

    def run(self, block: Block, paths: list[Known]) -> list[Known]:
        for each in block:
            if not paths:
                break
            paths = self._after(each, paths)
            if len(paths) > MAX_PATHS:
                paths = self.rng.sample(paths, MAX_PATHS)
        return paths

    def _after(self, instruction: Any, paths: list[Known]) -> list[Known]:
        match instruction:
            case Segment():
                for known in paths:
                    sizes: Any = tuple(map(known.get, instruction.sizes))
                    if None not in sizes:
                        self.met[instruction][sizes] = None
            case ir.HostOp() | ir.Item():
                return [found for known in paths for found in _with_result(instruction, known)]
            case ir.Assume():
                return _where(paths, instruction.condition, instruction.expected)
            case ir.Moves():
                moves = [(a, b) for a, b in instruction.moves if type(a) is Number]
                for known in paths:
                    known.update([(a, _value(known, b)) for a, b in moves])
            case ir.If(condition=condition):
                taken = self.run(instruction.then, _where(paths, condition, True))
                return taken + self.run(instruction.otherwise, _where(paths, condition, False))
            case ir.Loop(condition=condition):
                ended: list[Known] = []
                for _ in range(ITERATIONS):
                    paths = self.run(instruction.body, paths)
                    ended += map(dict, paths)
                    paths = self.run(instruction.back_edge, _where(paths, condition, True))
                return ended
        return paths


def _value(known: Known, operand: Any) -> Any:
    return known.get(operand) if type(operand) is Number else operand


def _where(paths: list[Known], condition: Number, outcome: bool) -> list[Known]:
    fitting = [known for known in paths if known.get(condition) in (None, outcome)]
    return [known | {condition: outcome} for known in fitting]


def _with_result(instruction: ir.HostOp | ir.Item, known: Known) -> list[Known]:
    target = instruction.target
    known[target] = None
    if isinstance(instruction, ir.HostOp):
        given = [known.get(each) for each in instruction.operands if type(each) is Number]
        if None not in given or instruction.function == "choose":
            try:
                operands = [_value(known, each) for each in instruction.operands]
                known[target] = FUNCTIONS[instruction.function](*operands)
            except (ArithmeticError, LookupError, ValueError):
                return []
    if known[target] is None and type(target.hint) is int:
        return [known | {target: value} for value in _READ_INTS]
    return [known]
