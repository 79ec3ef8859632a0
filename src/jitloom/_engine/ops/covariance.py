"""How variables vary together. Each row of a real or complex matrix is one variable."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import MAXIMUM, SQRT, as_node
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import reduce, reshape
from jitloom._engine.ops.checks import check_parameter
from jitloom._engine.ops.elementwise import clamp
from jitloom._engine.ops.planar import Planar
from jitloom._engine.ops.rearranging import diagonal
from jitloom._engine.ops.reductions import as_float, like


def _as_rows(who: str, real: Node, imag: Node | None) -> Planar:
    if real.ndim > 2:
        raise ShapeError(f"{who} takes at most 2 axes, but got shape {list(real.shape)}.")
    return Planar(real, imag).map(lambda x: reshape(as_float(x), (1, 1, *x.shape)[-2:]))


def _results(matrix: Planar, x: Node) -> tuple[Node, Node | None]:
    """That of one variable has no axes."""
    shape = () if matrix.real.size == 1 else matrix.real.shape
    result = matrix.map(lambda part: like(reshape(part, shape), x))
    return result.real, result.imag


def _scatter_matrix(rows: Planar, weights: Node, total: Node) -> Planar:
    """The weighted sums of the products of deviations from the weighted means."""
    centred = rows - (rows * weights).map(lambda x: reduce("add", x, [1], keepdims=True) / total)
    return (centred * weights) @ centred.adjoint


@composite
def covariance(
    real: Node, imag: Node | None, counts: Node | None, trust: Node | None, correction: Node
) -> tuple[Node, Node | None]:
    """Each column was seen `counts` times, and weighs in proportion to its `trust`."""
    rows = _as_rows("cov", real, imag)
    columns, dtype = rows.real.shape[1], rows.real.dtype
    weights, total = as_node(1), as_node(columns).cast(dtype)
    for given in counts, trust:
        check_parameter("cov", "weight", given, [columns])
        if given is not None:
            weights = weights * given.cast(dtype)
            total = reduce("add", weights, [0])
    if trust is not None:
        correction = correction * reduce("add", weights * trust.cast(dtype), [0]) / total
    freedom = MAXIMUM(total - correction, 0)
    return _results(_scatter_matrix(rows, weights, total) / Planar(freedom), real)


@composite
def correlation(real: Node, imag: Node | None) -> tuple[Node, Node | None]:
    """Pearson's coefficients, which rounding cannot take past 1."""
    rows = _as_rows("corrcoef", real, imag)
    scatter = _scatter_matrix(rows, as_node(1), as_node(rows.real.shape[1]))
    spread = SQRT(diagonal(scatter.real, offset=0, axes=(0, 1)))
    column, low, high = reshape(spread, (spread.size, 1)), as_node(-1), as_node(1)
    return _results(scatter.map(lambda x: clamp(x / spread / column, low, high)), real)
