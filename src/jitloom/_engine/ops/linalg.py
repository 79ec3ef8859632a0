"""Linear algebra of real and complex matrices.

Inverses, determinants, solves and factorisations are host ops that call LAPACK. Matrix powers and
exponentials are composites of products. A gradient through eigenvectors or singular vectors needs
distinct values, and a loss that does not depend on the vectors' arbitrary signs or phases.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.linalg import _umath_linalg
from numpy.typing import NDArray

from jitloom._engine.errors import GradientError, ShapeError
from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32, FLOAT64, INT32
from jitloom._engine.ir.elementwise import CEIL, LOG, broadcast_shapes, constant, full_like, where
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, broadcast_to, index, reduce, reshape
from jitloom._engine.ops.checks import check_float
from jitloom._engine.ops.host import HostOp
from jitloom._engine.ops.manipulation import diag_embed, diagonal, triangle
from jitloom._engine.ops.planar import Planar
from jitloom._engine.ops.shapes import crop_or_pad, sum_to, unsqueeze

Grad: TypeAlias = Planar | None
"""The gradient of a result, which is None if the loss does not depend on it."""


def _check_matrices(who: str, a: Node | NDArray[Any], square: bool = True) -> None:
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise ShapeError(f"{who} needs {kind}, but got shape {list(a.shape)}.")


MAX_WIDENED_SIDE = 32
"""Up to this side, LAPACK takes about as long in 64 bits as in 32."""


def matrix_op(
    name: str, compute: Callable[..., Any], *rules: Any, square: bool = True, **options: Any
) -> HostOp:
    """A host op whose first operand must be matrices. What fails in 32 bits is tried in 64."""

    def checked(*arrays: NDArray[Any], **settings: Any) -> Any:
        _check_matrices(name, arrays[0], square)
        is_narrow = all(x.dtype.char in "fF" for x in arrays)
        if is_narrow and min(arrays[0].shape[-2:]) > MAX_WIDENED_SIDE:
            with suppress(np.linalg.LinAlgError):
                return compute(*arrays, **settings)
        widened = [x.astype(np.result_type(x, np.float64), copy=False) for x in arrays]
        return compute(*widened, **settings)

    return HostOp(name, checked, *rules, **{"takes_stacks": True, **options})


def _lapack(routine: str, failure: str, *arrays: NDArray[Any]) -> Any:
    """One of the gufuncs behind `numpy.linalg`, whose own functions widen all to 64 bits."""
    try:
        with np.errstate(invalid="raise"):
            return getattr(_umath_linalg, routine)(*arrays)
    except FloatingPointError:
        raise np.linalg.LinAlgError(failure) from None


def svd(a: NDArray[Any], full_matrices: bool = True) -> Any:
    """NaNs for a matrix with an infinity, on which LAPACK would iterate for ever."""
    is_infinite, routine = np.isinf(a).any(axis=(-2, -1)), "svd_f" if full_matrices else "svd_s"
    factors = _lapack(routine, "SVD did not converge", np.where(is_infinite[..., None, None], 0, a))
    for factor in factors:
        factor[is_infinite] = np.nan
    return factors


def _scaled(matrices: Planar, factors: Planar) -> Planar:
    return matrices * factors.map(lambda x: reshape(x, (*matrices.real.shape[:-2], 1, 1)))


def _inverse_rule(grad: Planar, a: Planar, inverse: Planar) -> Planar:
    return -(inverse.adjoint @ grad @ inverse.adjoint)


_invert = partial(_lapack, "inv", "Singular matrix")
INVERSE = matrix_op("inv", _invert, _inverse_rule, kernel="inverse", takes_float32=True)


def _with_inverse(run: Callable[..., Any], a: Any, *others: Any) -> Any:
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


COFACTORS = matrix_op("det", _cofactors, _cofactors_rule, _with_inverse, kernel="cofactors")
DETERMINANT = matrix_op(
    "det",
    np.linalg.det,
    lambda grad, a, determinant, cofactors: _scaled(cofactors.conjugate, grad),
    lambda run, a, determinant: run(COFACTORS, a),
    kernel="determinant",
)


def _log_determinant_rule(
    by_sign: Grad, by_log: Grad, a: Planar, sign: Planar, log: Planar, inverse: Planar
) -> Planar:
    by_angle = None if by_sign is None else (by_sign * sign.conjugate).imag
    grad = Planar(full_like(log.real, 0) if by_log is None else by_log.real, by_angle)
    return _scaled(inverse.adjoint, grad)


LOG_DETERMINANT = matrix_op(
    "slogdet",
    _umath_linalg.slogdet,
    _log_determinant_rule,
    _with_inverse,
    kernel="log_determinant",
    takes_float32=True,
)
"""The sign, and the logarithm of the absolute value."""


def _check_system(a: NDArray[Any], b: NDArray[Any]) -> None:
    if b.shape[-2] != a.shape[-1]:
        raise ShapeError(f"solve cannot match shape {list(a.shape)} with {list(b.shape)}.")
    broadcast_shapes("solve", a.shape[:-2], b.shape[:-2])


@cache
def solver(*, upper: bool | None = None, unit: bool = False, adjoint: bool = False) -> HostOp:
    """The `x` with `a @ x == b`, or with the `adjoint` of `a`. All three are matrices.

    Given `upper`, only that triangle of `a` counts, and with `unit` its diagonal counts as ones.
    """

    def compute(a: NDArray[Any], b: NDArray[Any]) -> Any:
        _check_system(a, b)
        if upper is not None:
            a = np.triu(a, int(unit)) if upper else np.tril(a, -int(unit))
            a = a + np.eye(a.shape[-1], dtype=a.dtype) if unit else a
        a = a.conj().mT if adjoint else a
        if upper == adjoint:  # backwards a lower triangle is an upper one, which needs no pivots
            flipped = _lapack("solve", "Singular matrix", a[..., ::-1, ::-1], b[..., ::-1, :])
            return flipped[..., ::-1, :]
        return _lapack("solve", "Singular matrix", a, b)

    def rule(grad: Planar, a: Planar, b: Planar, x: Planar, by_b: Planar) -> tuple[Planar, Planar]:
        by_a = -(x @ by_b.adjoint if adjoint else by_b @ x.adjoint)
        by_a = by_a.map(lambda part: sum_to(part, a.real.shape))
        if upper is not None:
            by_a = by_a.map(partial(triangle, offset=unit * (1 if upper else -1), upper=upper))
        return by_a, by_b.map(lambda part: sum_to(part, b.real.shape))

    def residuals(run: Callable[..., Any], a: Any, b: Any, grad: Any) -> Any:
        return run(solver(upper=upper, unit=unit, adjoint=not adjoint), a, grad)

    return matrix_op(
        "solve",
        compute,
        rule,
        residuals,
        kernel="solve" if upper is None else "solve_triangular",
        fixed=(("upper", upper), ("unit", unit), ("adjoint", adjoint)),
        takes_float32=True,
        solves_for_gradient=True,
    )


SOLVE = solver()


def _pseudo_inverse(a: NDArray[Any], *, relative: Any, absolute: Any = 0) -> Any:
    """Singular values count as zero up to `absolute`, or `relative` times the greatest."""
    u, values, vh = svd(a, full_matrices=False)
    counts = values > np.maximum(absolute, relative * values[..., :1])
    return ((u * np.where(counts, 1 / values, 0)[..., None, :]) @ vh).conj().mT


def _pseudo_inverse_rule(grad: Planar, a: Planar, inverse: Planar) -> Planar:
    """Golub and Pereyra's (1973), for changes that keep the rank."""
    left, right = grad.adjoint @ inverse @ inverse.adjoint, inverse.adjoint @ inverse @ grad.adjoint
    outside = left - a @ (inverse @ left) + right - right @ inverse @ a
    return _inverse_rule(grad, a, inverse) + outside


PSEUDO_INVERSE = matrix_op(
    "pinv", _pseudo_inverse, _pseudo_inverse_rule, square=False, takes_float32=True
)


def or_zeros(grad: Grad, like: Planar) -> Planar:
    return Planar(full_like(like.real, 0)) if grad is None else grad


def lower_triangle(x: Planar, offset: int = 0) -> Planar:
    return x.map(lambda part: triangle(part, offset=offset, upper=False))


def resized(x: Planar, rows: int, columns: int) -> Planar:
    return x.map(lambda part: crop_or_pad(part, *part.shape[:-2], rows, columns))


def _row(vectors: Planar) -> Planar:
    return vectors.map(lambda x: unsqueeze(x, axis=-2))


def _on_diagonal(vectors: Planar) -> Planar:
    return vectors.map(lambda x: diag_embed(x, offset=0))


def _diagonal_of(x: Node) -> Node:
    return diagonal(x, offset=0, axes=(-2, -1))


def _divide_by_gaps(x: Planar, values: Planar) -> Planar:
    """x[i, j] / (values[j] - values[i]), and zero on the diagonal."""
    i, j = space = axes_over(*x.real.shape[-2:])
    is_diagonal, gaps = index(space, i - j, INT32).eq(0), _row(values) - _row(values).transposed
    quotients = x / Planar(where(is_diagonal, 1, gaps.real), gaps.imag)
    return quotients.map(lambda part: where(is_diagonal, 0, part))


def _cholesky_rule(grad: Planar, a: Planar, factor: Planar, inverse: Planar) -> Planar:
    inner = factor.adjoint @ grad
    return (
        inverse.adjoint
        @ ((lower_triangle(inner) + lower_triangle(inner, -1).adjoint) * 0.5)
        @ inverse
    )


def _cholesky(a: NDArray[Any]) -> Any:
    failure = "Matrix is not positive definite"
    factor = _lapack("cholesky_lo", failure, a)
    if np.isnan(factor.diagonal(0, -2, -1)).any():  # which not every LAPACK notices
        raise np.linalg.LinAlgError(failure)
    return factor


CHOLESKY = matrix_op(
    "cholesky",
    _cholesky,
    _cholesky_rule,
    lambda run, a, factor: run(INVERSE, factor),
    kernel="cholesky",
    takes_float32=True,
)


def _leading_inverse(r: NDArray[Any]) -> Any:
    side = min(r.shape[-2:])
    return _invert(r[..., :side, :side])


def _leading_inverse_rule(grad: Planar, r: Planar, inverse: Planar) -> Planar:
    return resized(_inverse_rule(grad, r, inverse), *r.real.shape[-2:])


LEADING_INVERSE = matrix_op(
    "qr", _leading_inverse, _leading_inverse_rule, square=False, takes_float32=True
)


def _qr_rule(by_q: Grad, by_r: Grad, a: Planar, q: Planar, r: Planar, inverse: Planar) -> Planar:
    (rows, columns), by_q, by_r = a.real.shape[-2:], or_zeros(by_q, q), or_zeros(by_r, r)
    if r.real.shape[-2] > columns:
        raise GradientError("A complete qr of tall matrices has no gradient; use the reduced one.")
    inner = q.adjoint @ by_q - by_r @ r.adjoint
    skew = lower_triangle(inner, -1) - lower_triangle(inner.adjoint, -1)
    if inner.imag is not None:
        skew += _on_diagonal(
            Planar(full_like(_diagonal_of(inner.real), 0), _diagonal_of(inner.imag))
        )
    rotation = q @ skew + by_q - q @ (q.adjoint @ by_q) if rows > columns else q @ skew
    return q @ by_r + resized(rotation @ inverse.adjoint, rows, columns)


QR = matrix_op(
    "qr",
    np.linalg.qr,
    _qr_rule,
    lambda run, a, q, r, **_: run(LEADING_INVERSE, r),
    square=False,
    kernel="qr",
)


def _householder_qr(a: NDArray[Any]) -> Any:
    transposed, scales = np.linalg.qr(a, "raw")
    return transposed.mT, scales


HOUSEHOLDER_QR = matrix_op("geqrf", _householder_qr, square=False)
"""`R` with the reflections' vectors below it, and their scales, as LAPACK stores them."""


def _svd_rule(
    by_u: Grad, by_values: Grad, by_vh: Grad, a: Planar, u: Planar, values: Planar, vh: Planar
) -> Planar:
    """The vectors that only full matrices have are arbitrary, and count for nothing."""
    if by_u is by_vh is None:
        return _values_rule(or_zeros(by_values, values), u, vh)
    (rows, columns), count = a.real.shape[-2:], values.real.shape[-1]
    inner, row = _on_diagonal(or_zeros(by_values, values)), _row(values)
    by_u, u = resized(or_zeros(by_u, u), rows, count), resized(u, rows, count)
    by_v, vh = resized(or_zeros(by_vh, vh), count, columns).adjoint, resized(vh, count, columns)
    left, right = u.adjoint @ by_u, vh @ by_v
    rotation = (left - left.adjoint) * row + (right - right.adjoint) * row.transposed
    inner += _divide_by_gaps(rotation, values * values)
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
    return (resized(u, rows, count) * _row(grad)) @ resized(vh, count, columns)


SVD = matrix_op("svd", svd, _svd_rule, square=False, kernel="svd", takes_float32=True)
SINGULAR_VALUES = matrix_op(
    "svdvals",
    partial(_lapack, "svd", "SVD did not converge"),
    lambda grad, a, values, u, _, vh: _values_rule(grad, u, vh),
    lambda run, a, values: run(SVD, a, full_matrices=False),
    square=False,
    kernel="singular_values",
    takes_float32=True,
)


def _eigh_rule(
    by_values: Grad, by_vectors: Grad, a: Planar, values: Planar, vectors: Planar
) -> Planar:
    inner = _on_diagonal(or_zeros(by_values, values))
    if by_vectors is not None:
        rotation = vectors.adjoint @ by_vectors
        inner += _divide_by_gaps((rotation - rotation.adjoint) * 0.5, values)
    return vectors @ inner @ vectors.adjoint


def _hermitian(routine: str, a: NDArray[Any], UPLO: str = "L") -> Any:  # noqa: N803
    return _lapack(f"{routine}_{'lo' if UPLO == 'L' else 'up'}", "Eigenvalues did not converge", a)


EIGH = matrix_op("eigh", partial(_hermitian, "eigh"), _eigh_rule, kernel="eigh", takes_float32=True)
EIGENVALUES = matrix_op(
    "eigh",
    partial(_hermitian, "eigvalsh"),
    lambda grad, a, values, _, vectors: (vectors * _row(grad)) @ vectors.adjoint,
    lambda run, a, values, **settings: run(EIGH, a, **settings),
    kernel="eigenvalues",
    takes_float32=True,
)


def _eig_rule(
    by_values: Grad, by_vectors: Grad, a: Planar, values: Planar, vectors: Planar, inverse: Planar
) -> Planar:
    inner = _on_diagonal(or_zeros(by_values, values))
    if by_vectors is not None:
        rotation = vectors.adjoint @ by_vectors
        scaling = vectors * _row(Planar(_diagonal_of(rotation.real)))  # the length stays 1
        inner += _divide_by_gaps(rotation - vectors.adjoint @ scaling, values.conjugate)
    return inverse.adjoint @ inner @ vectors.adjoint


def _eig(a: NDArray[Any]) -> Any:
    return tuple(x + 0j for x in np.linalg.eig(a))


EIG = matrix_op("eig", _eig, _eig_rule, lambda run, a, _, vectors: run(INVERSE, vectors))
"""Its results are complex, also for a real matrix."""


_TERMS = {FLOAT32: 12, FLOAT64: 20}
"""Of the exponential series. With a norm of at most 1, the rest is below that dtype's rounding."""
_POWERS = 4
"""The series is a polynomial in this power, whose coefficients are sums of the lower ones."""


def _identity_like(x: Node) -> Planar:
    row, column = space = axes_over(*x.shape[-2:])
    is_diagonal = index(space, row - column, INT32).eq(0)
    return Planar(broadcast_to(is_diagonal.cast(x.dtype), x.shape))


def _power(x: Planar, exponent: int) -> Planar:
    if exponent < 2:
        return x if exponent else _identity_like(x.real)
    half = _power(x, exponent // 2)
    return half @ half @ x if exponent % 2 else half @ half


@composite
def matrix_power(real: Node, imag: Node | None, *, exponent: int) -> tuple[Node, Node | None]:
    """By repeated squaring. `exponent` is at least 0."""
    _check_matrices("matrix_power", real)
    result = _power(Planar(real, imag), exponent)
    return (result.real, None) if imag is None else result.parts


def _squarings(x: Planar) -> Node:
    """For each matrix, how often to halve it for a norm of at most 1; 0 if that cannot help."""
    sizes = abs(x.real) if x.imag is None else abs(x.real) + abs(x.imag)
    columns = reduce("add", detach(sizes).cast(FLOAT64), [sizes.ndim - 2], keepdims=True)
    norm = reduce("maximum", columns, [sizes.ndim - 1], keepdims=True)
    return where((norm > 1) & (norm < math.inf), CEIL(LOG(norm) / math.log(2)), 0)


@composite
def matrix_exp_squarings(real: Node, imag: Node | None) -> Node:
    """The `squarings` of `matrix_exp`."""
    _check_matrices("matrix_exp", real)
    check_float("matrix_exp", real)
    if real.size == 0:
        return constant(0, INT32)
    return reduce("maximum", _squarings(Planar(real, imag)), range(real.ndim)).cast(INT32)


@composite
def matrix_exp(real: Node, imag: Node | None, *, squarings: int) -> tuple[Node, Node | None]:
    """The series of each matrix scaled down, squared as often as that one was halved."""
    x = Planar(real, imag).map(lambda part: part.cast(FLOAT64))
    counts, unit = _squarings(x), _identity_like(x.real)
    powers, terms = [unit, x * 0.5**counts], _TERMS[real.dtype.working]
    while len(powers) <= _POWERS:
        powers.append(powers[-1] @ powers[1])
    result = powers[-1] * (1 / math.factorial(terms))
    for first in reversed(range(0, terms, _POWERS)):  # Paterson and Stockmeyer's (1973) scheme
        for n in range(_POWERS):
            result += powers[n] * (1 / math.factorial(first + n))
        result = result @ powers[-1] if first else result
    for done in range(squarings):
        is_due = (counts > done).cast(FLOAT64)
        result = result @ (result * is_due + unit * (1 - is_due))
    result = result.map(lambda part: part.cast(real.dtype))
    return result.real, result.imag
