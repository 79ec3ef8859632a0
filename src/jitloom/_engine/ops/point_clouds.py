"""Distances within and between clouds of points, each of shape [batch, points, coordinates]."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ir.elementwise import EXP, MAXIMUM, MINIMUM, constant
from jitloom._engine.ir.expr import Lookup
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, reduce, reindex
from jitloom._engine.ops.ordering import topk
from jitloom._engine.ops.reductions import arg_reduce, as_float, like, safe_sqrt

_SHARPNESSES = (*(4.0**power for power in range(7, -2, -1)), 0.0)
_TINY = 1e-9


def _squared_distances(who: str, a: Node, b: Node) -> Node:
    """From differences, since expanding the square would cancel away the nearest ones."""
    if a.ndim != 3 or b.ndim != 3 or a.shape[::2] != b.shape[::2]:
        raise ShapeError(
            f"{who} needs two clouds of shape [batch, points, coordinates], but got "
            f"{list(a.shape)} and {list(b.shape)}."
        )
    n, i, j, c = space = axes_over(*a.shape[:2], *b.shape[1:])
    first = reindex(as_float(a), space, (n, i, c), in_bounds=True)
    gaps = first - reindex(as_float(b), space, (n, j, c), in_bounds=True)
    return reduce("add", gaps * gaps, [3])


@composite(sizes=("count",))
def nearest(points: Node, known: Node, *, count: int) -> tuple[Node, Node]:
    """The squared distances of each point's `count` nearest `known` ones, and their positions."""
    distances = _squared_distances("knn", points, known)
    if not 0 <= count <= known.shape[1]:
        raise ShapeError(f"knn cannot find {count} among {known.shape[1]} points.")
    least, positions = topk(distances, count=count, axis=2, largest=False, dtype=INT32)
    return like(least, points), positions


@composite
def chamfer_distances(points: Node, others: Node) -> Node:
    """How far each point is from the nearest of `others`."""
    distances = detach(_squared_distances("chamfer_loss", points, others))
    _, positions = arg_reduce(distances, op="minimum", axes=(2,), keepdims=False, dtype=INT32)
    n, i, c = space = axes_over(*points.shape)
    partners = reindex(as_float(others), space, (n, Lookup(0, n, i), c), lookups=[positions])
    gaps = as_float(points) - partners
    return like(safe_sqrt(reduce("add", gaps * gaps, [2])), points)


@composite
def earth_movers_cost(a: Node, b: Node) -> Node:
    """The squared distances that `a` travels to cover `b`, by Fan, Su and Guibas's (2017) matching.

    Each round offers what is left of each point to its neighbours, ever farther afield. The
    matching counts as fixed in the gradient.
    """
    distances = _squared_distances("earth_mover_distance", a, b)
    fixed, (count, others) = detach(distances), distances.shape[1:]
    one = constant(1, distances.dtype)
    supply, demand = one * max(others // max(count, 1), 1), one * max(count // max(others, 1), 1)
    flow = one * 0
    for sharpness in _SHARPNESSES:
        appeal = EXP(fixed * -sharpness) * demand
        offers = appeal * (supply / (reduce("add", appeal, [2], keepdims=True) + _TINY))
        offered = reduce("add", offers, [1], keepdims=True)
        taken = offers * MINIMUM(demand / (offered + _TINY), 1)
        demand = MAXIMUM(demand - offered, 0)
        supply = MAXIMUM(supply - reduce("add", taken, [2], keepdims=True), 0)
        flow = flow + taken
    return like(reduce("add", flow * distances, [1, 2]), a)
