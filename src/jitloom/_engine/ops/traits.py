"""What a composite declares about itself: its autocast policy, and the tensors that it saves.

Autocast's casts are inside the recorded op, so they fuse, and a gradient has its operand's dtype.
Normalisations have no policy: they take their statistics in float32 whatever their input is.

The saved tensors are those that an eager framework keeps for the gradient. They decide what a
later write to one of them does to the backward pass of `jitloom.torch`.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.dtypes import FLOAT32, DType
from jitloom._engine.ir.node import Node
from jitloom._engine.purity import intrinsic, opaque

Op: TypeAlias = Composite[..., Any]
OpT = TypeVar("OpT", bound=Op)


@opaque
class _Policy(NamedTuple):
    is_low: bool
    """Whether the operands become 16-bit, or else float32."""
    operands: int | None = None
    """How many of them, from the first. None is all."""


_POLICIES: dict[Op, _Policy] = {}
_CONTRACTIONS: dict[Op, _Policy] = {}


def low_precision(
    operands: int | None = None, *, is_contraction: bool = True
) -> Callable[[OpT], OpT]:
    """Declare that autocast gives a composite 16-bit operands."""

    def declare(op: OpT) -> OpT:
        _POLICIES[op] = _Policy(True, operands)
        if is_contraction:
            _CONTRACTIONS[op] = _POLICIES[op]
        return op

    return declare


def full_precision(op: OpT) -> OpT:
    """Declare that autocast gives a composite float32 operands, since 16 bits could overflow."""
    _POLICIES[op] = _Policy(False)
    return op


# Each gives the same object every time, since a replay compares the setting by identity.
@cache
@intrinsic
def autocast_to(low: DType | None) -> Callable[[Op], Op] | None:
    """The `Context.autocast` that follows the policies with the 16-bit dtype `low`, if any."""
    return None if low is None else partial(_substitute, _POLICIES, low)


@cache
@intrinsic
def contractions_in(low: DType) -> Callable[[Op], Op]:
    """One that casts contractions only, for a front end that has policies of its own."""
    return partial(_substitute, _CONTRACTIONS, low)


def _substitute(policies: dict[Op, _Policy], low: DType, op: Op) -> Op:
    policy = policies.get(op)
    if policy is None:
        return op
    return _casting(op, low if policy.is_low else FLOAT32, policy.operands)


@cache
def _casting(op: Op, dtype: DType, count: int | None) -> Op:
    def cast(x: Node | None) -> Node | None:
        """Integers, float64 and Python numbers stay as they are."""
        if x is None or x.type.weak or x.dtype.working is not FLOAT32:
            return x
        return x.cast(dtype)

    def body(*operands: Node | None, **attributes: Any) -> Any:
        chosen = operands[:count]
        return op(*map(cast, chosen), *operands[len(chosen) :], **attributes)

    return Composite(body, tuple(op.sizes), op.name)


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
