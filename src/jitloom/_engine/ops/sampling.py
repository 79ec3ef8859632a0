"""Drawing categories by weight."""

from __future__ import annotations

import math

from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64, INT32, DType
from jitloom._engine.ir.elementwise import LOG, as_node, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import reduce
from jitloom._engine.ir.row_ops import prefix_reduce
from jitloom._engine.ops.activations import softmax
from jitloom._engine.ops.checks import axes_of, check_float
from jitloom._engine.ops.creation import exponential, open_unit
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.ordering import leading_positions
from jitloom._engine.ops.reductions import Axes, as_float, first_position, like, position_over
from jitloom._engine.ops.searching import insertion_points


@composite
def fewest_choices(weights: Node) -> Node:
    """The least number of positive weights in a row; -1 if any is negative or not finite."""
    weights, last = weights.cast(FLOAT64), weights.ndim - 1
    is_valid = reduce("and", (weights >= 0) & (weights < math.inf), [last])
    choices = where(is_valid, reduce("add", (weights > 0).cast(INT32), [last]), -1)
    return reduce("minimum", choices, range(last))


@composite(sizes=("count",))
def with_replacement(key: Node, offset: Node, weights: Node, *, count: int, dtype: DType) -> Node:
    """`count` positions on the last axis. Uses one number of the stream for each result."""
    totals, last = prefix_reduce("add", weights.cast(FLOAT64)), weights.ndim - 1
    whole = narrow(totals, last, weights.shape[-1] - 1, 1)
    targets = open_unit(key, offset, (*weights.shape[:-1], count)) * whole
    return insertion_points(totals, targets, right=False).cast(dtype)


@composite(sizes=("count",))
def without_replacement(
    key: Node, offset: Node, weights: Node, *, count: int, dtype: DType
) -> Node:
    """The first to finish a race of exponential times. Uses one number for each weight."""
    speeds = weights.cast(FLOAT64) / -LOG(open_unit(key, offset, weights.shape))
    return leading_positions(speeds, count, descending=True).cast(dtype)


@composite
def relaxed_choice(
    key: Node, offset: Node, logits: Node, temperature: Node, *, axes: Axes, hard: bool
) -> Node:
    """A softmax with Gumbel noise. If `hard` it is one-hot, but keeps the softmax's gradient."""
    check_float("gumbel_softmax", logits)
    scores, chosen = as_float(logits), axes_of("gumbel_softmax", logits, axes)
    times = exponential(key, offset, as_node(1.0), shape=scores.shape, dtype=scores.dtype)
    soft = softmax((scores - LOG(times)) / temperature, axes=chosen)
    if not hard:
        return like(soft, logits)
    winner = first_position(soft, reduce("maximum", soft, chosen, keepdims=True), chosen)
    one_hot = position_over(soft, chosen).eq(winner).cast(soft.dtype)
    return like(one_hot + (soft - detach(soft)), logits)
