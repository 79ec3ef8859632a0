"""Scaling all of a model's gradients at once: clipping them, and undoing a loss's scale."""

from __future__ import annotations

import math
from collections.abc import Callable

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import ADD, AND, MAXIMUM, MINIMUM, SQRT
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import reduce
from jitloom._engine.ops.reductions import as_float


@composite
def unscale(scale: Node, *grads: Node) -> tuple[Node, ...]:
    """Whether every gradient is finite, then each of them divided by `scale`."""
    finite = _over_all("and", AND, [abs(grad) < math.inf for grad in grads])
    return finite, *[(as_float(grad) * (1 / scale)).cast(grad.dtype) for grad in grads]


def norm_for(power: float) -> str:
    """The `norm` that `clip_by_norm` takes for this `power`."""
    return {2.0: "euclidean", math.inf: "maximum"}.get(power, "power")


@composite
def clip_by_norm(limit: Node, power: Node, *grads: Node, norm: str) -> tuple[Node, ...]:
    """The joint norm of `grads`, then each of them scaled so that it is at most `limit`."""
    sizes = [abs(as_float(grad)) for grad in grads if grad.size != 0] or [as_float(limit) * 0]
    if norm == "maximum":
        total = _over_all("maximum", MAXIMUM, sizes)
    elif norm == "euclidean":
        total = SQRT(_over_all("add", ADD, [size * size for size in sizes]))
    else:
        total = _over_all("add", ADD, [size**power for size in sizes]) ** (1 / power)
    return total, *clip_given_norm(limit, total, *grads)


@composite
def clip_given_norm(limit: Node, total: Node, *grads: Node) -> tuple[Node, ...]:
    """Each of `grads` scaled so that their joint norm, now `total`, is at most `limit`."""
    scale = MINIMUM(limit / (as_float(total) + 1e-6), 1)
    return tuple([(as_float(grad) * scale).cast(grad.dtype) for grad in grads])


def _over_all(op: str, join: Callable[[Node, Node], Node], arrays: list[Node]) -> Node:
    """Joined in pairs, so that the expression stays shallow for a thousand arrays."""
    parts = [reduce(op, x, range(x.ndim)) for x in arrays]
    while len(parts) > 1:
        parts = [*map(join, parts[::2], parts[1::2]), *parts[len(parts) // 2 * 2 :]]
    return parts[0]
