"""The statistics of a batch that is spread over several ranks."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import reduce, reshape
from jitloom._engine.ops.checks import check_channels
from jitloom._engine.ops.indexing import narrow
from jitloom._engine.ops.reductions import as_float, count_of, mean
from jitloom._engine.ops.running_statistics import moved


@composite
def local_statistics(x: Node, like: Node, weight: Node) -> tuple[Node, Node, Node]:
    """Each channel's mean and variance, and the count behind them, or 0 if `weight` is."""
    check_channels("batch_norm", x, like.size)
    axes, working = (0, *range(2, x.ndim)), as_float(x)
    count = count_of(x, axes)
    if count == 0:
        raise ShapeError(f"batch_norm has no statistics for an input of shape {list(x.shape)}.")
    centre = mean(working, axes=axes, keepdims=True)
    # About a fixed point, which spares the gradient a pass over x. The second term is zero, and
    # restores the higher derivatives.
    centred, drift = working - detach(centre), centre - detach(centre)
    spread = mean(centred * centred, axes=axes, keepdims=True) - drift * drift
    counted = reshape((weight > 0).cast(working.dtype) * count, [1])
    return reshape(centre, [like.size]), reshape(spread, [like.size]), detach(counted)


@composite
def pooled_statistics(
    gathered: Node, running_mean: Node, running_variance: Node, momentum: Node, *, unbiased: bool
) -> tuple[Node, Node, Node, Node]:
    """From every rank's `local_statistics`: the whole batch's, and the running ones moved on."""
    channels = running_mean.size
    rows = reshape(gathered, [gathered.size // (2 * channels + 1), 2 * channels + 1])
    centres, spreads = narrow(rows, 1, 0, channels), narrow(rows, 1, channels, channels)
    counts = detach(narrow(rows, 1, 2 * channels, 1))
    count = reduce("add", counts, [0])
    shares = counts / count
    centre = reduce("add", centres * shares, [0])
    apart = centres - centre
    spread = reduce("add", (spreads + apart * apart) * shares, [0])

    tracked = spread * count / (count - 1) if unbiased else spread
    running = moved(running_mean, centre, momentum), moved(running_variance, tracked, momentum)
    return centre, spread, detach(running[0]), detach(running[1])
