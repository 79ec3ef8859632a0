"""Inverses, determinants and solutions, of real and of complex matrices. LAPACK computes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.elementwise import broadcast_shapes, full_like
from jitloom._engine.ir.reindex import reduce, reshape
from jitloom._engine.ops.planar import Planar
from jitloom._engine.ops.routine import Routine
from jitloom._engine.ops.shapes import sum_to


def matrix_routine(
    name: str, compute: Callable[..., Any], *rules: Any, square: bool = True
) -> Routine:
    """A routine whose first operand must be matrices."""

    def checked(a: NDArray[Any], *others: Any, **settings: Any) -> Any:
        if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
            kind = "square matrices" if square else "matrices"
            raise ShapeError(f"{name} needs {kind}, but got shape {list(a.shape)}.")
        return compute(a, *others, **settings)

    return Routine(name, checked, *rules)


def svd(a: NDArray[Any], full_matrices: bool = True) -> Any:
    """NaNs for a matrix with an infinity, on which LAPACK would iterate for ever."""
    is_infinite = np.isinf(a).any(axis=(-2, -1))
    factors = np.linalg.svd(np.where(is_infinite[..., None, None], 0, a), full_matrices)
    for factor in factors:
        factor[is_infinite] = np.nan
    return factors


def _scaled(matrices: Planar, factors: Planar) -> Planar:
    return matrices * factors.map(lambda x: reshape(x, (*matrices.real.shape[:-2], 1, 1)))


def _inverse_rule(grad: Planar, a: Planar, inverse: Planar) -> Planar:
    return -(inverse.adjoint @ grad @ inverse.adjoint)


INVERSE = matrix_routine("inv", np.linalg.inv, _inverse_rule)


def with_inverse(run: Callable[..., Any], a: Any, *others: Any) -> Any:
    return run(INVERSE, a)


def _cofactors(a: NDArray[Any]) -> Any:
    """The derivative of the determinant, which a singular matrix has too."""
    determinants = np.linalg.det(a)[..., None, None]
    is_singular = determinants == 0
    unit = np.eye(a.shape[-1])
    regular = determinants * np.linalg.inv(np.where(is_singular, unit, a)).mT
    if not is_singular.any():
        return regular
    u, values, vh = svd(np.where(is_singular, a, unit))
    others = np.where(unit, 1, values[..., None, :]).prod(axis=-1)
    signs = np.linalg.det(u @ vh)[..., None, None]
    return np.where(is_singular, signs * ((u * others[..., None, :]) @ vh).conj(), regular)


def _cofactors_rule(grad: Planar, a: Planar, cofactors: Planar, inverse: Planar) -> Planar:
    cofactors, axes = cofactors.conjugate, [a.real.ndim - 2, a.real.ndim - 1]
    trace = (grad * cofactors).map(lambda x: reduce("add", x, axes, keepdims=True))
    return inverse.adjoint * trace - cofactors @ grad.transposed @ inverse.adjoint


COFACTORS = matrix_routine("det", _cofactors, _cofactors_rule, with_inverse)
DETERMINANT = matrix_routine(
    "det",
    np.linalg.det,
    lambda grad, a, determinant, cofactors: _scaled(cofactors.conjugate, grad),
    lambda run, a, determinant: run(COFACTORS, a),
)


def _log_determinant_rule(
    by_sign: Planar | None,
    by_log: Planar | None,
    a: Planar,
    sign: Planar,
    log: Planar,
    inverse: Planar,
) -> Planar:
    by_angle = None if by_sign is None else (by_sign * sign.conjugate).imag
    grad = Planar(full_like(log.real, 0) if by_log is None else by_log.real, by_angle)
    return _scaled(inverse.adjoint, grad)


LOG_DETERMINANT = matrix_routine("slogdet", np.linalg.slogdet, _log_determinant_rule, with_inverse)
"""The sign, and the logarithm of the absolute value."""


def _solve(a: NDArray[Any], b: NDArray[Any]) -> Any:
    if b.shape[-2] != a.shape[-1]:
        raise ShapeError(f"solve cannot match shape {list(a.shape)} with {list(b.shape)}.")
    broadcast_shapes("solve", a.shape[:-2], b.shape[:-2])
    return np.linalg.solve(a, b)


def _solve_rule(
    grad: Planar, a: Planar, b: Planar, solution: Planar, inverse: Planar
) -> tuple[Planar, Planar]:
    by_b = inverse.adjoint @ grad
    by_a = -(by_b @ solution.adjoint)
    return by_a.map(lambda x: sum_to(x, a.real.shape)), by_b.map(lambda x: sum_to(x, b.real.shape))


SOLVE = matrix_routine("solve", _solve, _solve_rule, with_inverse)
"""The second operand is matrices too."""


def _pseudo_inverse(a: NDArray[Any], *, relative: float, absolute: float = 0) -> Any:
    """Singular values count as zero up to `absolute`, or `relative` times the greatest."""
    u, values, vh = svd(a, full_matrices=False)
    counts = values > np.maximum(absolute, relative * values[..., :1])
    return ((u * np.where(counts, 1 / values, 0)[..., None, :]) @ vh).conj().mT


def _pseudo_inverse_rule(grad: Planar, a: Planar, inverse: Planar) -> Planar:
    """Golub and Pereyra's (1973), for changes that keep the rank."""
    left, right = grad.adjoint @ inverse @ inverse.adjoint, inverse.adjoint @ inverse @ grad.adjoint
    outside = left - a @ (inverse @ left) + right - right @ inverse @ a
    return _inverse_rule(grad, a, inverse) + outside


PSEUDO_INVERSE = matrix_routine("pinv", _pseudo_inverse, _pseudo_inverse_rule, square=False)
