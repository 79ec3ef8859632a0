"""Mixed precision: which ops have their operands cast, and to what.

The casts are inside the recorded op, so they fuse, and a gradient has its operand's own dtype.
Norms are not listed: they take their statistics in float32 whatever their input is.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.dtypes import FLOAT32, DType
from jitloom._engine.ir.node import Node
from jitloom._engine.maths import (
    activations,
    attention,
    convolution,
    losses,
    norms,
    ordering,
    products,
    reductions,
    tensor_products,
)
from jitloom._engine.maths.elementwise import BINARY, UNARY, small_power

Op: TypeAlias = Composite[..., Any]


class Policy(NamedTuple):
    narrows: bool
    """Whether the operands become 16-bit, or else float32."""
    operands: int | None = None
    """How many of them, from the first. None is all."""


def _defined_in(*modules: ModuleType) -> list[Op]:
    return [
        op
        for module in modules
        for op in vars(module).values()
        if isinstance(op, Composite) and op.function.__module__ == module.__name__
    ]


_CONTRACTIONS: list[Op] = [
    products.matmul,
    products.linear,
    products.einsum,
    tensor_products.tensordot,
    tensor_products.bilinear,
    attention.attend,
    *_defined_in(convolution),
]
_OVERFLOWING: list[Op] = [
    *_defined_in(losses, norms, reductions),
    *(activations.softmax, activations.log_softmax, activations.log_sum_exp, activations.softplus),
    *(UNARY[name] for name in ("exp", "expm1", "log", "log1p", "sinh", "cosh")),
    *(BINARY["pow"], small_power, ordering.cumsum, ordering.cumprod),
]
POLICIES: dict[Op, Policy] = {
    **dict.fromkeys(_CONTRACTIONS, Policy(narrows=True)),
    **dict.fromkeys(_OVERFLOWING, Policy(narrows=False)),
    # Not the mask, whose large finite numbers would become infinities.
    attention.attention_weights: Policy(narrows=True, operands=2),
    attention.attention: Policy(narrows=True, operands=3),
}


def autocast_to(narrow: DType | None) -> Callable[[Op], Op] | None:
    """The `Context.autocast` that records contractions in the 16-bit dtype `narrow`, if any."""
    return None if narrow is None else _narrowing_to(narrow)


@cache
def _narrowing_to(narrow: DType) -> Callable[[Op], Op]:
    """Always the same object, since a replay compares the setting by identity."""
    return partial(_substitute, narrow)


def _substitute(narrow: DType, op: Op) -> Op:
    policy = POLICIES.get(op)
    if policy is None:
        return op
    return _casting(op, narrow if policy.narrows else FLOAT32, policy.operands)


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
