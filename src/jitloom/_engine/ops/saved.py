"""Composites declare here which tensors an eager framework saves for their gradient.

That decides what a later write to one of those does to the backward pass of `jitloom.torch`.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from jitloom._engine.ops.autocast import Op, OpT
from jitloom._engine.purity import opaque

Saved = Enum("Saved", "NO SAME OTHER")
NO, SAME, OTHER = Saved
"""It is not saved; it is, for the same formula as the composite's gradient; or for another."""


@opaque
class Saves(NamedTuple):
    operands: tuple[Saved, ...] = (OTHER,)
    """The last stands for the rest too."""
    output: Saved = NO
    """Of the first output. Any other is saved if it holds indices."""
    reshapes: bool = False
    """Whether it saves reshaped operands, which may be copies, where there is a batch axis."""
    as_views: tuple[int, ...] = ()
    """The operands of which it always saves a view."""
    nothing_if_linear: bool = False
    """Not even a number, so that any number of backward passes may cross it."""


SAVES: dict[Op, Saves] = {}


def saves(*operands: Saved, **others: Any) -> Callable[[OpT], OpT]:
    """A composite that declares nothing has `OTHER` for each operand that its gradient needs."""

    def declare(op: OpT) -> OpT:
        SAVES[op] = Saves(operands or (NO,), **others)
        return op

    return declare


saves_nothing = saves(OTHER, nothing_if_linear=True)
"""For a linear op, which at most saves its indices."""
