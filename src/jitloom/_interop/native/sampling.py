"""The sizes that each stage may meet. A library cannot plan later, so they are sought widely."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice, product
from typing import Any, TypeAlias

from jitloom._capture.program.numbers import FUNCTIONS
from jitloom._capture.serialize.graphs import size_classes
from jitloom._capture.serialize.stages import Stage
from jitloom._interop.exported_model import ExportedModel, Operand, walk

USUAL_BATCH, USUAL_LENGTH = 8, 128
"""Kernels for any size are tuned for these: the first for an axis 0, the second for others."""
EXTENTS = *range(1, 10), 12, 16, 17, 32, 33, 64, 65, 128, 129, 256, 512, 513, 1024, 4096, 1 << 16
MAX_STARTS, MAX_SWEPT = 1024, 400
MAX_ELEMENTS = 1 << 31
MAX_PATHS, ROUNDS = 64, 6
READ_INTS = 5, 40, 3, 2, 1, 0, -1, -2, -5
"""They stand for a size that is read from an array."""

Known: TypeAlias = dict[int, Any]
"""Numbers by variable. Those that depend on data are None or absent."""
Sizes: TypeAlias = dict[Stage, dict[tuple[int, ...], None]]


def stage_sizes(model: ExportedModel, starts: Iterable[Known]) -> Sizes:
    """In the order of `starts`."""
    paths = _Paths(model.block)
    for start in starts:
        paths.run(model.block, [dict(start)])
    return paths.met


def named_start(model: ExportedModel, given: Mapping[str, int]) -> Known:
    """An extent without a name is called after its input and axis, as `x_0` is."""
    variables = {
        f"{each.name}_{axis}" if name is None else name: variable
        for each in model.inputs
        for axis, (name, variable) in enumerate(
            zip(each.spec.named_shape, each.extents, strict=False)
        )
        if variable is not None
    }
    is_whole = isinstance(given, Mapping) and given.keys() == variables.keys()
    if not is_whole or any(type(size) is not int or size < 1 for size in given.values()):
        raise ValueError(
            f"export takes a list of dicts to specialize for, each with a positive int for every "
            f"one of {list(variables)}, but got {given!r}."
        )
    return {variables[name]: size for name, size in given.items()}


def all_starts(model: ExportedModel) -> list[Known]:
    """Values of the inputs' extents. The most usual come first, and those with a 1 last."""
    places = {
        variable: (axis, axis - len(each.extents))
        for each in model.inputs
        for axis, variable in enumerate(each.extents)
        if variable is not None
    }
    usual = {n: USUAL_LENGTH if axis else USUAL_BATCH for n, (axis, _) in places.items()}
    # Extents that must agree need not have one name, but mostly lie on the same axis.
    labelings = [*places], [0] * len(places), *zip(*places.values(), strict=True)
    groupings = {_groups(dict(zip(places, labels, strict=True))) for labels in labelings}
    landmarks = cache(partial(_landmarks, _Paths(model.block), usual))
    found = {
        tuple(sorted((n, size) for group, size in zip(groups, sizes, strict=True) for n in group))
        for groups in groupings
        for sizes in _combinations(list(map(landmarks, groups)))
    }

    def oddness(start: tuple[tuple[int, int], ...]) -> tuple[Any, ...]:
        distance = sum(abs(math.log(size / usual[n])) for n, size in start)
        return sum(size == 1 for _, size in start), distance, start

    return [x for x in map(dict, sorted(found, key=oddness)) if _is_possible(model, x)]


def _groups(labels: dict[int, int]) -> tuple[tuple[int, ...], ...]:
    return tuple(
        {x: tuple([n for n in labels if labels[n] == x]) for x in labels.values()}.values()
    )


def _landmarks(paths: _Paths, usual: Known, group: Sequence[int]) -> list[int]:
    """A value of these extents for each pattern of branches, and of sizes that are 0 or 1."""
    found: dict[Hashable, int] = {}
    for size in (usual[group[0]], *range(MAX_SWEPT, 0, -1)):
        paths.met.clear()
        paths.run(paths.block, [usual | dict.fromkeys(group, size)])
        pattern = {(stage, *size_classes(x)) for stage, met in paths.met.items() for x in met}
        found.setdefault(frozenset(pattern), size)
    return [*found.values()]


def _combinations(landmarks: list[list[int]]) -> Iterator[Sequence[int]]:
    """Of those, and then of other extents, at which a plan's guards may change."""
    rng, count = random.Random(0), len(landmarks)
    yield from islice(product(*landmarks), MAX_STARTS)
    if len(EXTENTS) ** count <= MAX_STARTS:
        yield from product(*[{*EXTENTS, *each} for each in landmarks])
    else:
        for _ in range(MAX_STARTS):
            few = 1, USUAL_BATCH, USUAL_LENGTH, *rng.sample(EXTENTS, 2)
            yield [rng.choice(rng.choice((few, each))) for each in landmarks]


def _is_possible(model: ExportedModel, start: Known) -> bool:
    for each in model.inputs:
        pairs = zip(each.spec.shape, each.extents, strict=False)
        if math.prod([(n or 0) if at is None else start[at] for n, at in pairs]) >= MAX_ELEMENTS:
            return False
    return True


class _Paths:
    """Runs the host's instructions, along every path that the known numbers leave open."""

    def __init__(self, block: Sequence[Any]) -> None:
        self.block = block
        self.met: Sizes = defaultdict(dict)
        self._rng = random.Random(0)
        self._sizing = {n for each in walk(block) if each[0] == "stage" for n in each[-1].sizes}
        """The variables that some size follows from."""
        flows = [(each[3], each[2]) for each in walk(block) if each[0] == "calculate"]
        flows += [(a, [b]) for each in walk(block) if each[0] == "move" for a, b in each[1]]
        edges = {(a, b) for a, operands in flows for how, b in operands if how != "value"}
        while more := {b for a, b in edges if a in self._sizing} - self._sizing:
            self._sizing |= more

    def run(self, block: Sequence[Any], paths: list[Known]) -> list[Known]:
        for instruction in block:
            if len(paths := self._after(instruction, paths)) > MAX_PATHS:
                paths = self._rng.sample(paths, MAX_PATHS)
        return paths

    def _after(self, instruction: Any, paths: list[Known]) -> list[Known]:
        match instruction:
            case "stage", *_, stage:
                found: Any = (tuple(map(known.get, stage.sizes)) for known in paths)
                self.met[stage].update((sizes, None) for sizes in found if None not in sizes)
            case "calculate", name, operands, target:
                return [known for known in paths if _calculate(name, operands, target, known)]
            case "read", _, target:
                values = READ_INTS if target in self._sizing else [None]
                return [known | {target: x} for known in _distinct(paths) for x in values]
            case "require", test, expected, _, _:
                return _where(paths, test, expected)
            case "move", moves:
                for known in paths:
                    known.update([(target, _value(source, known)) for target, source in moves])
            case "if", test, then, otherwise:
                taken = self.run(then, _where(paths, test, True))
                return _distinct(taken + self.run(otherwise, _where(paths, test, False)))
            case "loop", test, body, back_edge:
                ended = []
                for _ in range(ROUNDS):
                    last = self.run(body, paths)
                    ended += _where(last, test, False)
                    if not (paths := self.run(back_edge, _where(last, test, True))):
                        break
                return _distinct(ended + last if paths else ended)
        return paths


def _value(operand: Operand, known: Known) -> Any:
    how, content = operand
    return content if how == "value" else known.get(content)


def _calculate(name: str, operands: Sequence[Operand], target: int, known: Known) -> bool:
    """False if it fails."""
    is_open = name != "choose" and any(a != "value" and known.get(b) is None for a, b in operands)
    try:
        known[target] = None if is_open else FUNCTIONS[name](*[_value(x, known) for x in operands])
    except (ArithmeticError, LookupError, ValueError):
        return False
    return True


def _where(paths: list[Known], test: int, outcome: bool) -> list[Known]:
    return [x.copy() for x in paths if x.get(test) is None or bool(x[test]) == outcome]


def _distinct(paths: list[Known]) -> list[Known]:
    return [*{frozenset(each.items()): each for each in paths}.values()]
