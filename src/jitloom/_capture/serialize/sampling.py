"""The sizes that each segment may meet, found by running only the host's part of a program."""

from __future__ import annotations

import itertools
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jitloom._capture.program.instructions import Assume, Block, HostOp, If, Item, Loop, Moves
from jitloom._capture.program.numbers import FUNCTIONS, Number
from jitloom._capture.replay.segments import Segment

MAX_STARTS = 81
MAX_PATHS = 24
ITERATIONS = 5
_READ_INTS = 5, 2, 1, 0

Known = dict[Number, Any]
"""The numbers on one path. Those that depend on data are None or absent."""


def sample_sizes(block: Block, extents: Sequence[Number]) -> dict[Segment, list[tuple[int, ...]]]:
    """The most general sizes come first, so that their graphs cover most of the others."""
    rng = random.Random(0)
    hint = max([int(each.hint) for each in extents], default=0)
    starts = list(
        itertools.islice(itertools.product((hint, 2, 1), repeat=len(extents)), MAX_STARTS)
    )
    for _ in range(MAX_STARTS if extents else 0):
        # Extents that must agree are common, so each start draws from only three sizes.
        sizes = [rng.choice([1, hint, 2 * hint, *rng.sample(range(2, hint + 9), 2)])]
        sizes += [rng.randint(2, 9), rng.randint(2, 2 * hint)]
        starts.append(tuple(rng.choices(sizes, k=len(extents))))
    met: dict[Segment, dict[tuple[int, ...], None]] = defaultdict(dict)
    for start in dict.fromkeys(starts):
        _Paths(met, rng).run(block, [dict(zip(extents, start, strict=True))])
    return {segment: sorted(found, key=_generality, reverse=True) for segment, found in met.items()}


def _generality(sizes: tuple[int, ...]) -> tuple[int, int]:
    return -sum(abs(size) < 8 for size in sizes), len({size for size in sizes if abs(size) > 1})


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
            case HostOp() | Item():
                return [found for known in paths for found in _with_result(instruction, known)]
            case Assume():
                return _where(paths, instruction.condition, instruction.expected)
            case Moves():
                moves = [(a, b) for a, b in instruction.moves if type(a) is Number]
                for known in paths:
                    known.update([(a, _value(known, b)) for a, b in moves])
            case If(condition=condition):
                taken = self.run(instruction.then, _where(paths, condition, True))
                return taken + self.run(instruction.otherwise, _where(paths, condition, False))
            case Loop(condition=condition):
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


def _with_result(instruction: HostOp | Item, known: Known) -> list[Known]:
    target = instruction.target
    known[target] = None
    if isinstance(instruction, HostOp):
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
