"""Mixed precision: which ops have their operands cast, and to what.

The casts are inside the recorded op, so they fuse, and a gradient has its operand's own dtype.
Norms are not listed: they take their statistics in float32 whatever their input is.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.dtypes import FLOAT32, DType
from jitloom._engine.ir.node import Node
from jitloom._engine.ops import (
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
from jitloom._engine.ops.elementwise import BINARY, UNARY, small_power

Op: TypeAlias = Composite[..., Any]


class Policy(NamedTuple):
    narrows: bool
    """Whether the operands become 16-bit, or else float32."""
    operands: int | None = None
    """How many of them, from the first. None is all."""


_PRODUCTS: list[Op] = [
    *(products.matmul, products.linear, products.einsum, tensor_products.tensordot),
    *(convolution.convolution, convolution.transposed_convolution, attention.attend),
]
CONTRACTIONS: dict[Op, Policy] = {
    **dict.fromkeys(_PRODUCTS, Policy(narrows=True)),
    # Not the mask, whose large finite numbers would become infinities.
    attention.attention_weights: Policy(narrows=True, operands=2),
    attention.attention: Policy(narrows=True, operands=3),
}
_OVERFLOWING: list[Op] = [
    *(losses.negative_log_likelihood, losses.cross_entropy, losses.smoothed_cross_entropy),
    *(losses.soft_cross_entropy, losses.squared_error, losses.absolute_error, losses.huber_loss),
    *(losses.smooth_absolute_error, losses.binary_cross_entropy, losses.kl_divergence),
    *(losses.saturating_binary_cross_entropy, losses.binary_cross_entropy_with_logits),
    *(losses.multilabel_soft_margin_loss, losses.poisson_loss, losses.gaussian_loss),
    *(losses.hinge_embedding_loss, losses.hinge_loss, losses.soft_margin_loss),
    *(losses.cosine_embedding_loss, losses.multi_margin_loss),
    *(norms.norm, norms.normalize, norms.limit_norm, norms.unit_vectors, norms.with_length),
    *(reductions.reduce, reductions.shared_extreme, reductions.mean, reductions.variance),
    *(reductions.standard_deviation, reductions.arg_reduce, ordering.cumsum, ordering.cumprod),
    *(activations.softmax, activations.log_softmax, activations.log_sum_exp, activations.softplus),
    *(UNARY[name] for name in ("exp", "expm1", "log", "log1p", "sinh", "cosh")),
    *(BINARY["pow"], small_power),
]
POLICIES: dict[Op, Policy] = {
    **CONTRACTIONS,
    tensor_products.bilinear: Policy(narrows=True),
    **dict.fromkeys(_OVERFLOWING, Policy(narrows=False)),
}


# Each gives the same object every time, since a replay compares the setting by identity.
@cache
def autocast_to(narrow: DType | None) -> Callable[[Op], Op] | None:
    """The `Context.autocast` that follows `POLICIES` with the 16-bit dtype `narrow`, if any."""
    return None if narrow is None else partial(_substitute, POLICIES, narrow)


@cache
def contractions_in(narrow: DType) -> Callable[[Op], Op]:
    """One that narrows contractions only, for a front end that has lists of its own."""
    return partial(_substitute, CONTRACTIONS, narrow)


def _substitute(policies: dict[Op, Policy], narrow: DType, op: Op) -> Op:
    policy = policies.get(op)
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
