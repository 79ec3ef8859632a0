"""All that one capture has found."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from jitloom._capture.program.guards import Guards, Source
from jitloom._capture.program.instructions import Block, Edge, Variable, variables_in
from jitloom._capture.program.numbers import Number
from jitloom._capture.program.results import NewTensor, Rebind, Recipe, Write, all_parts

SeenKeys: TypeAlias = Literal["absence", "order"]


@dataclass
class Program:
    guards: Guards
    arrays: dict[Source, Edge]
    numbers: dict[Source, Number]
    """With `arrays`, the variables that the guards set."""
    examples: dict[Source, Any]
    """The arrays of the captured call, if the program is to be saved."""
    seen_keys: dict[tuple[Hashable, ...], SeenKeys | None]
    """By the path of a dict: whether the function missed a key in it, or went through them all."""
    modes: set[bool]
    """Whether the modules whose mode the function has read were training."""
    compares_arrays: bool
    """Whether it would show if two of its arrays were one, even if neither is written."""
    has_backward_pass: bool
    block: Block
    result: Recipe
    effects: list[Write | Rebind]

    def parts(self) -> list[Recipe]:
        return list(all_parts([*self.effects, self.result]))

    def escaping(self) -> list[Edge]:
        """The arrays whose autograd nodes the caller gets."""
        return [
            part.edge
            for part in self.parts()
            if type(part) is NewTensor or (type(part) is Rebind and part.has_new_grad_fn)
        ]

    def live_out(self) -> set[Variable]:
        """The variables that the result and the effects are made of."""
        return set(variables_in(*[getattr(part, "edge", part) for part in self.parts()]))
