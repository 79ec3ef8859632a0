"""Moving a norm's running statistics toward those of a batch."""

from __future__ import annotations

from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.checks import check_channels
from jitloom._engine.ops.reductions import as_float, mean, variance


def moved(running: Node, batch: Node, momentum: Node) -> Node:
    return (running + (batch - running) * momentum).cast(running.dtype)


@composite
def track_instances(
    x: Node, running_mean: Node, running_variance: Node, momentum: Node
) -> tuple[Node, Node]:
    """Both moved toward the mean over the samples. Each sample's variance is the unbiased one."""
    check_channels("instance_norm", x, running_mean.size)
    working, space = as_float(x), tuple(range(2, x.ndim))
    centres = mean(working, axes=space, keepdims=False)
    spreads = variance(working, axes=space, keepdims=False, correction=1)
    return (
        moved(running_mean, mean(centres, axes=(0,), keepdims=False), momentum),
        moved(running_variance, mean(spreads, axes=(0,), keepdims=False), momentum),
    )
