"""Composites declare here which tensors an eager framework saves for their gradient.

That decides what a later write to one of those does to the backward pass of `jitloom.torch`.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from jitloom._engine.ops.autocast import Op, OpT

Saved = Enum("Saved", "NO SAME OTHER")
NO, SAME, OTHER = Saved
"""It is not saved; it is, for the same formula as the composite's gradient; or for another."""


class Saves(NamedTuple):
    operands: tuple[Saved, ...] = (OTHER,)
    """The last stands for the rest too."""
    output: Saved = NO
    reshapes: bool = False
    """Whether it saves views of operands that have a batch axis, which may be copies."""
    as_views: tuple[int, ...] = ()
    """The operands of which it always saves a view."""


SAVES: dict[Op, Saves] = {}


def saves(
    *operands: Saved, output: Saved = NO, reshapes: bool = False, as_views: tuple[int, ...] = ()
) -> Callable[[OpT], OpT]:
    """A composite that declares nothing has `OTHER` for each operand that its gradient needs."""

    def declare(op: OpT) -> OpT:
        SAVES[op] = Saves(operands or (NO,), output, reshapes, as_views)
        return op

    return declare
