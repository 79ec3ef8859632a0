"""Matrix routines that LAPACK computes on the host, and their gradients as composites."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.elementwise import full_like
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import reduce, reshape
from jitloom._engine.maths.products import matmul
from jitloom._engine.maths.rearranging import triangle
from jitloom._engine.maths.shapes import sum_to, swap_axes


@dataclass(frozen=True)
class Routine:
    """A function of square matrices, and perhaps of more operands, with one result."""

    name: str
    compute: Callable[..., Any]
    gradient: Composite[..., Any]
    """Takes the result's gradient and then what `needs` returned."""
    needs: Callable[..., tuple[Any, ...]]
    """Takes a function that runs a routine differentiably, and the operands."""


def _transposed(x: Node) -> Node:
    return swap_axes(x, first=-2, second=-1)


def _scaled(matrices: Node, factors: Node) -> Node:
    return matrices * reshape(factors, (*matrices.shape[:-2], 1, 1))


def _cofactors(a: NDArray[Any]) -> Any:
    """The gradient of the determinant, which a singular matrix has too."""
    determinants = np.linalg.det(a)[..., None, None]
    is_singular = determinants == 0
    unit = np.eye(a.shape[-1], dtype=a.dtype)
    regular = determinants * np.linalg.inv(np.where(is_singular, unit, a)).swapaxes(-1, -2)
    if not is_singular.any():
        return regular
    u, values, vt = np.linalg.svd(np.where(is_singular, a, unit))
    others = np.where(unit, 1, values[..., None, :]).prod(axis=-1)
    signs = np.linalg.det(u @ vt)[..., None, None]
    return np.where(is_singular, signs * (u * others[..., None, :]) @ vt, regular)


@composite
def _inverse_gradient(grad: Node, inverse: Node) -> Node:
    return -matmul(matmul(_transposed(inverse), grad), _transposed(inverse))


@composite
def _determinant_gradient(grad: Node, cofactors: Node) -> Node:
    return _scaled(cofactors, grad)


@composite
def _cofactors_gradient(grad: Node, cofactors: Node, inverse: Node) -> Node:
    trace = reduce("add", grad * cofactors, [grad.ndim - 2, grad.ndim - 1], keepdims=True)
    return trace * _transposed(inverse) - matmul(cofactors, _transposed(matmul(inverse, grad)))


@composite
def _log_determinant_gradient(grad: Node, inverse: Node) -> Node:
    return _scaled(_transposed(inverse), grad)


@composite
def _sign_gradient(grad: Node, a: Node) -> Node:
    return full_like(a, 0)


@composite
def _solve_gradient(grad: Node, inverse: Node, solution: Node, b: Node) -> tuple[Node, Node]:
    by_b = matmul(_transposed(inverse), grad)
    return sum_to(-matmul(by_b, _transposed(solution)), inverse.shape), sum_to(by_b, b.shape)


@composite
def _cholesky_gradient(grad: Node, factor: Node, inverse: Node) -> Node:
    inner = matmul(_transposed(factor), grad)
    lower, strict = (triangle(inner, offset=offset, upper=False) for offset in (0, -1))
    return matmul(matmul(_transposed(inverse), (lower + _transposed(strict)) / 2), inverse)


INVERSE: Routine = Routine(
    "inv", np.linalg.inv, _inverse_gradient, lambda run, a: (run(INVERSE, a),)
)
COFACTORS: Routine = Routine(
    "det", _cofactors, _cofactors_gradient, lambda run, a: (run(COFACTORS, a), run(INVERSE, a))
)
DETERMINANT = Routine(
    "det", np.linalg.det, _determinant_gradient, lambda run, a: (run(COFACTORS, a),)
)
LOG_DETERMINANT = Routine(
    "slogdet",
    lambda a: np.linalg.slogdet(a).logabsdet,
    _log_determinant_gradient,
    lambda run, a: (run(INVERSE, a),),
)
DETERMINANT_SIGN = Routine(
    "slogdet", lambda a: np.linalg.slogdet(a).sign, _sign_gradient, lambda run, a: (a,)
)
SOLVE: Routine = Routine(
    "solve",
    np.linalg.solve,
    _solve_gradient,
    lambda run, a, b: (run(INVERSE, a), run(SOLVE, a, b), b),
)
CHOLESKY: Routine = Routine(
    "cholesky",
    np.linalg.cholesky,
    _cholesky_gradient,
    lambda run, a: (factor := run(CHOLESKY, a), run(INVERSE, factor)),
)
