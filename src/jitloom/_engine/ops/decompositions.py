"""Factorisations of real and of complex matrices. LAPACK computes them.

A gradient through eigenvectors or singular vectors needs distinct values, and a loss that does not
depend on the vectors' arbitrary signs or phases.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import GradientError
from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ir.elementwise import full_like, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, index, reindex
from jitloom._engine.ops.linear_algebra import INVERSE, matrix_routine, svd
from jitloom._engine.ops.planar import Planar
from jitloom._engine.ops.rearranging import diagonal, diagonal_matrix, triangle
from jitloom._engine.ops.shapes import unsqueeze


def _or_zeros(grad: Planar | None, like: Planar) -> Planar:
    return Planar(full_like(like.real, 0)) if grad is None else grad


def _lower(x: Planar, offset: int = 0) -> Planar:
    return x.map(lambda part: triangle(part, offset=offset, upper=False))


def _corner(x: Planar, rows: int, columns: int) -> Planar:
    """Cut, or filled up with zeros."""
    space = axes_over(*x.real.shape[:-2], rows, columns)
    return x.map(lambda part: reindex(part, space, space))


def _row(vectors: Planar) -> Planar:
    return vectors.map(lambda x: unsqueeze(x, axis=-2))


def _on_diagonal(vectors: Planar) -> Planar:
    return vectors.map(lambda x: diagonal_matrix(x, offset=0))


def _diagonal_of(x: Node) -> Node:
    return diagonal(x, offset=0, axes=(-2, -1))


def _over_gaps(x: Planar, values: Planar) -> Planar:
    """x[i, j] / (values[j] - values[i]), and zero on the diagonal."""
    i, j = space = axes_over(*x.real.shape[-2:])
    is_diagonal, gaps = index(space, i - j, INT32).eq(0), _row(values) - _row(values).transposed
    quotients = x / Planar(where(is_diagonal, 1, gaps.real), gaps.imag)
    return quotients.map(lambda part: where(is_diagonal, 0, part))


def _cholesky_rule(grad: Planar, a: Planar, factor: Planar, inverse: Planar) -> Planar:
    inner = factor.adjoint @ grad
    return inverse.adjoint @ ((_lower(inner) + _lower(inner, -1).adjoint) * 0.5) @ inverse


def _cholesky(a: NDArray[Any]) -> Any:
    factor = np.linalg.cholesky(a)
    if np.isnan(factor).any():  # which not every LAPACK notices
        raise np.linalg.LinAlgError("Matrix is not positive definite")
    return factor


CHOLESKY = matrix_routine(
    "cholesky", _cholesky, _cholesky_rule, lambda run, a, factor: run(INVERSE, factor)
)


def _leading_inverse(r: NDArray[Any]) -> Any:
    side = min(r.shape[-2:])
    return np.linalg.inv(r[..., :side, :side])


def _leading_inverse_rule(grad: Planar, r: Planar, inverse: Planar) -> Planar:
    return _corner(-(inverse.adjoint @ grad @ inverse.adjoint), *r.real.shape[-2:])


_LEADING_INVERSE = matrix_routine("qr", _leading_inverse, _leading_inverse_rule, square=False)


def _qr_rule(
    by_q: Planar | None, by_r: Planar | None, a: Planar, q: Planar, r: Planar, inverse: Planar
) -> Planar:
    (rows, columns), by_q, by_r = a.real.shape[-2:], _or_zeros(by_q, q), _or_zeros(by_r, r)
    if r.real.shape[-2] > columns:
        raise GradientError("A complete qr of tall matrices has no gradient; use the reduced one.")
    inner = q.adjoint @ by_q - by_r @ r.adjoint
    skew = _lower(inner, -1) - _lower(inner.adjoint, -1)
    if inner.imag is not None:
        skew += _on_diagonal(
            Planar(full_like(_diagonal_of(inner.real), 0), _diagonal_of(inner.imag))
        )
    turning = q @ skew + by_q - q @ (q.adjoint @ by_q) if rows > columns else q @ skew
    return q @ by_r + _corner(turning @ inverse.adjoint, rows, columns)


QR = matrix_routine(
    "qr", np.linalg.qr, _qr_rule, lambda run, a, q, r, **_: run(_LEADING_INVERSE, r), square=False
)


def _svd_rule(
    by_u: Planar | None,
    by_values: Planar | None,
    by_vh: Planar | None,
    a: Planar,
    u: Planar,
    values: Planar,
    vh: Planar,
) -> Planar:
    """The vectors that only full matrices have are arbitrary, and count for nothing."""
    (rows, columns), count = a.real.shape[-2:], values.real.shape[-1]
    inner, row = _on_diagonal(_or_zeros(by_values, values)), _row(values)
    by_u, u = _corner(_or_zeros(by_u, u), rows, count), _corner(u, rows, count)
    by_v, vh = _corner(_or_zeros(by_vh, vh), count, columns).adjoint, _corner(vh, count, columns)
    left, right = u.adjoint @ by_u, vh @ by_v
    turning = (left - left.adjoint) * row + (right - right.adjoint) * row.transposed
    inner += _over_gaps(turning, values * values)
    if left.imag is not None:
        phases = _diagonal_of(left.imag) / values.real
        inner += _on_diagonal(Planar(full_like(phases, 0), phases))
    if rows > columns:
        return (u @ inner + (by_u - u @ left) / row) @ vh
    outside = ((by_v - vh.adjoint @ right) / row).adjoint
    return u @ (inner @ vh + outside if rows < columns else inner @ vh)


def _values_rule(grad: Planar, u: Planar, vh: Planar) -> Planar:
    """Finite also where values repeat or are zero."""
    (*_, rows, _), (*_, columns), count = u.real.shape, vh.real.shape, grad.real.shape[-1]
    return (_corner(u, rows, count) * _row(grad)) @ _corner(vh, count, columns)


def _svd_or_values_rule(*arrays: Any) -> Planar:
    by_u, by_values, by_vh, _, u, _, vh = arrays
    return _values_rule(by_values, u, vh) if by_u is by_vh is None else _svd_rule(*arrays)


SVD = matrix_routine("svd", svd, _svd_or_values_rule, square=False)
SINGULAR_VALUES = matrix_routine(
    "svdvals",
    np.linalg.svdvals,
    lambda grad, a, values, u, _, vh: _values_rule(grad, u, vh),
    lambda run, a, values: run(SVD, a, full_matrices=False),
    square=False,
)


def _eigh_rule(
    by_values: Planar | None, by_vectors: Planar | None, a: Planar, values: Planar, vectors: Planar
) -> Planar:
    inner = _on_diagonal(_or_zeros(by_values, values))
    if by_vectors is not None:
        turning = vectors.adjoint @ by_vectors
        inner += _over_gaps((turning - turning.adjoint) * 0.5, values)
    return vectors @ inner @ vectors.adjoint


EIGH = matrix_routine("eigh", np.linalg.eigh, _eigh_rule)


def _eig_rule(
    by_values: Planar | None,
    by_vectors: Planar | None,
    a: Planar,
    values: Planar,
    vectors: Planar,
    inverse: Planar,
) -> Planar:
    inner = _on_diagonal(_or_zeros(by_values, values))
    if by_vectors is not None:
        turning = vectors.adjoint @ by_vectors
        stretching = vectors * _row(Planar(_diagonal_of(turning.real)))  # the length stays 1
        inner += _over_gaps(turning - vectors.adjoint @ stretching, values.conjugate)
    return inverse.adjoint @ inner @ vectors.adjoint


def _inverse_of_vectors(run: Callable[..., Any], a: Any, values: Any, vectors: Any) -> Any:
    return run(INVERSE, vectors)


EIG = matrix_routine(
    "eig", lambda a: tuple(x + 0j for x in np.linalg.eig(a)), _eig_rule, _inverse_of_vectors
)
"""Its results are complex, also for a real matrix."""
