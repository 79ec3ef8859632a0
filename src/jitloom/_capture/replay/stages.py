"""Stages: the steps between two points at which the host must look, each run as one plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jitloom._capture.program.instructions import (
    Array,
    Assume,
    Block,
    Calculate,
    If,
    Loop,
    Moves,
    Step,
    Variable,
    Warn,
    reads,
    variables_in,
    walk,
    writes,
)
from jitloom._capture.program.numbers import Number
from jitloom._capture.replay.expanding import SizeOf, differentiable
from jitloom._engine.ir.composite import Composite
from jitloom._engine.tensor.records import GradNode


@dataclass(eq=False)
class Stage:
    steps: list[Step]
    outputs: list[Array] = field(default_factory=list)
    spent: list[Array] = field(default_factory=list)
    """The inputs that nothing later reads."""

    def __post_init__(self) -> None:
        made = {each for step in self.steps for each in step.outputs}
        operands = dict.fromkeys(x for step in self.steps for x in variables_in(*step.operands))
        self.arrays = [x for x in operands if type(x) is Array and x not in made]
        self.numbers = [x for x in operands if type(x) is Number]
        self.sizes = list(dict.fromkeys(size for step in self.steps for size in step.sizes()))
        self.collectives = [step for step in self.steps if step.call.start is not None]
        self.inputs: list[Variable] = [*self.arrays, *self.numbers]
        self.reads = [*self.inputs, *self.sizes]
        self.leaves: dict[Array | None, type[GradNode]] = {
            step.outputs[0]: type(step.records[0]) for step in self.steps if step.starts_history
        }
        """The kind of record that each array gets which starts a history."""
        self.op = Composite(partial(differentiable, self), ("sizes",), "to_static")
        """It takes the `inputs`, with the values of `sizes` as an attribute."""

    def learn_what_outlives_it(self, live: set[Variable]) -> None:
        made = [array for step in self.steps for array in step.outputs]
        # Other ranks need each collective, and being outputs also keeps them in order.
        forced = [step for step in self.steps if step.is_always_run]
        wanted = live.union(*[step.outputs for step in (*self.collectives, *forced)])
        self.outputs = [array for array in made if array is not None and array in wanted]
        self.spent = [array for array in self.arrays if array not in live]

    def size_of(self, sizes: Sequence[int]) -> SizeOf:
        return dict(zip(self.sizes, sizes, strict=True)).__getitem__


def _is_on_host(instruction: Any) -> bool:
    """Whether it reads no array, and so may go ahead of the steps that are waiting."""
    return all(
        type(each) in (Calculate, Assume, If, Loop, Moves, Warn)
        and not any(type(variable) is Array for variable in reads(each))
        for each in walk([instruction])
    )


def staged(block: Block, needed: set[Variable]) -> tuple[Block, dict[Any, list[Array]]]:
    """The block with stages for steps; and for each `Moves`, the arrays that it reads last."""
    block = _grouped(block)
    spent: dict[Any, list[Array]] = {}
    _live_before(block, set(needed), spent)
    return block, spent


def _grouped(block: Block) -> Block:
    grouped: Block = []
    waiting: list[Step] = []
    for each in block:
        if type(each) is Step:
            waiting.append(each)
            continue
        if waiting and not _is_on_host(each):
            grouped.append(Stage(waiting))
            waiting = []
        if type(each) is If:
            each = If(each.condition, _grouped(each.then), _grouped(each.otherwise))
        elif type(each) is Loop:
            each = Loop(_grouped(each.body), each.again, _grouped(each.carry))
        grouped.append(each)
    return grouped + ([Stage(waiting)] if waiting else [])


def _live_before(block: Block, live: set[Variable], spent: dict[Any, list[Array]]) -> set[Variable]:
    """The variables that are read from here on. On the way it fills in `spent`, and the stages."""
    live = set(live)
    for each in reversed(block):
        if type(each) is If:
            live = _live_before(each.then, live, spent) | _live_before(each.otherwise, live, spent)
        elif type(each) is Loop:
            live = _live_at_head(each, live, spent)
            continue
        elif type(each) is Stage:
            each.learn_what_outlives_it(live)
        elif type(each) is Moves:
            spent[each] = [x for x in reads(each) if type(x) is Array and x not in live]
        live.difference_update(writes(each))
        live.update(reads(each))
    return live


def _live_at_head(loop: Loop, after: set[Variable], spent: dict[Any, list[Array]]) -> set[Variable]:
    head: set[Variable] = set()
    while True:
        end = after | {loop.again} | _live_before(loop.carry, head, spent)
        if (found := _live_before(loop.body, end, spent)) <= head:
            return head
        head |= found
