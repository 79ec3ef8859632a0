"""The pivoted factorisations that NumPy does not expose, LU and LDL, in LAPACK's formats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops.host import HostOp
from jitloom._engine.ops.linalg import (
    LEADING_INVERSE,
    Grad,
    lower_triangle,
    matrix_op,
    or_zeros,
    resized,
)
from jitloom._engine.ops.planar import Planar


def _permutation(pivots: NDArray[Any], *, rows: int) -> Any:
    """The matrices that undo swapping each row in turn with its pivot, which counts from 1."""
    if not ((pivots >= 1) & (pivots <= rows)).all():
        raise ShapeError(f"The pivots of {rows} rows must be from 1 to {rows}.")
    order = np.tile(np.arange(rows), (*pivots.shape[:-1], 1))
    for step in range(pivots.shape[-1]):
        other = pivots[..., step, None].astype(np.int64) - 1
        chosen = np.take_along_axis(order, other, -1)
        np.put_along_axis(order, other, order[..., step, None].copy(), -1)
        order[..., step, None] = chosen
    return np.eye(rows)[order].mT


PERMUTATION = HostOp("lu_unpack", _permutation)
_LU_BLOCK = 32


def _size(x: NDArray[Any]) -> Any:
    """What LAPACK chooses pivots by."""
    return abs(x.real) + abs(x.imag)


def _lu(a: NDArray[Any]) -> Any:
    """With partial pivoting, by blocks of columns, so that most of the work is in products."""
    *batch, rows, columns = a.shape
    work, count = a.reshape(math.prod(batch), rows, columns).copy(), min(rows, columns)
    each, pivots = np.arange(len(work)), np.empty((len(work), count))
    for start in range(0, count, _LU_BLOCK):
        stop = min(start + _LU_BLOCK, count)
        for k in range(start, stop):
            other = k + _size(work[:, k:, k]).argmax(-1)
            work[each, k], work[each, other] = work[each, other], work[each, k]
            pivots[:, k], pivot = other + 1, work[:, k, k, None]
            work[:, k + 1 :, k] /= np.where(pivot == 0, 1, pivot)
            work[:, k + 1 :, k + 1 : stop] -= (
                work[:, k + 1 :, k, None] * work[:, k, None, k + 1 : stop]
            )
        for k in range(start, stop):
            work[:, k + 1 : stop, stop:] -= work[:, k + 1 : stop, k, None] * work[:, k, None, stop:]
        work[:, stop:, stop:] -= work[:, stop:, start:stop] @ work[:, start:stop, stop:]
    packed, pivots = work.reshape(a.shape), pivots.reshape(*batch, count)
    lower = np.tril(packed[..., :count], -1) + np.eye(rows, count)
    return _permutation(pivots, rows=rows), lower, np.triu(packed[..., :count, :]), pivots


def _lu_rule(
    _: Grad, by_lower: Grad, by_upper: Grad, __: Grad, a: Planar, *known: Planar
) -> Planar:
    permutation, lower, upper, _, lower_inverse, upper_inverse = known
    rows, columns = a.real.shape[-2:]
    by_lower, by_upper = or_zeros(by_lower, lower), or_zeros(by_upper, upper)
    inner = lower.adjoint @ by_lower - by_upper @ upper.adjoint
    if rows <= columns:
        coupling = resized(lower_triangle(inner, -1) @ upper_inverse.adjoint, rows, columns)
        return permutation @ lower_inverse.adjoint @ (by_upper + coupling)
    coupling = resized(lower_inverse.adjoint @ (inner - lower_triangle(inner, -1)), rows, columns)
    return permutation @ (by_lower - coupling) @ upper_inverse.adjoint


def _lu_residuals(run: Callable[..., Any], a: Any, _: Any, lower: Any, upper: Any, __: Any) -> Any:
    return *run(LEADING_INVERSE, lower), *run(LEADING_INVERSE, upper)


LU = matrix_op("lu", _lu, _lu_rule, _lu_residuals, square=False, kernel="lu")
"""`P`, `L` and `U`, and LAPACK's pivots as floats. Its gradient needs full rank."""


_PIVOT_GROWTH = (1 + math.sqrt(17)) / 8


def _swap_symmetric(a: NDArray[Any], first: int, second: int) -> None:
    a[[first, second]] = a[[second, first]]
    a[:, [first, second]] = a[:, [second, first]]


def _mirrored(a: NDArray[Any], hermitian: bool) -> Any:
    return a.mT.conj() if hermitian else a.mT


def _from_lower(a: NDArray[Any], hermitian: bool) -> Any:
    whole = np.tril(a) + _mirrored(np.tril(a, -1), hermitian)
    return np.where(np.eye(a.shape[-1]), whole.real, whole) if hermitian else whole


def _bunch_kaufman_pivot(a: NDArray[Any]) -> tuple[int, int]:
    """The size of the next diagonal block, and the row that becomes its last."""
    sizes = _size(a[1:, 0])
    greatest = sizes.max(initial=0)
    if not _size(a[0, 0]) < _PIVOT_GROWTH * greatest:
        return 1, 0
    row = 1 + int(sizes.argmax())
    rival = np.delete(_size(a[row]), row).max()
    if _size(a[0, 0]) >= _PIVOT_GROWTH * greatest * (greatest / rival):
        return 1, 0
    return 1 if _size(a[row, row]) >= _PIVOT_GROWTH * rival else 2, row


def _ldl(a: NDArray[Any], *, hermitian: bool) -> Any:
    work, pivots = _from_lower(a, hermitian), np.empty(a.shape[:-1])
    info = np.zeros(a.shape[:-2])
    for each in np.ndindex(a.shape[:-2]):
        k = 0
        while len(rest := work[each][k:, k:]):
            size, row = _bunch_kaufman_pivot(rest)
            _swap_symmetric(rest, size - 1, row)
            pivots[each][k : k + size] = (k + row + 1) * (1 if size == 1 else -1)
            if rest[:size, :size].any():
                rest[size:, :size] = rest[size:, :size] @ np.linalg.inv(rest[:size, :size])
                rest[size:, size:] -= rest[size:, :size] @ rest[:size, size:]
            else:
                info[each] = info[each] or k + 1
            k += size
    return np.tril(_from_lower(work, hermitian)), pivots, info


def _from_ldl(factors: NDArray[Any], pivots: NDArray[Any], *, hermitian: bool) -> Any:
    work = _from_lower(factors, hermitian)
    if not ((abs(pivots) >= 1) & (abs(pivots) <= factors.shape[-1])).all():
        raise ShapeError(f"The pivots of ldl_solve are out of range for {factors.shape[-1]} rows.")
    for each in np.ndindex(factors.shape[:-2]):
        k = factors.shape[-1]
        while k:
            pivot = int(pivots[each][k - 1])
            size = 1 if pivot > 0 else 2
            k -= size
            if not 0 <= k < abs(pivot):
                raise ShapeError(f"ldl_factor cannot have given the pivots {pivots[each]}.")
            rest = work[each][k:, k:]
            rest[:size, size:] = rest[:size, :size] @ _mirrored(rest[size:, :size], hermitian)
            rest[size:, size:] += rest[size:, :size] @ rest[:size, size:]
            rest[size:, :size] = _mirrored(rest[:size, size:], hermitian)
            _swap_symmetric(rest, size - 1, abs(pivot) - 1 - k)
    return work


LDL = matrix_op("ldl_factor", _ldl)
"""As LAPACK's `sytrf`, or `hetrf` if `hermitian`: the packed factors, the pivots and `info`."""
FROM_LDL = matrix_op("ldl_solve", _from_ldl, takes_stacks=False)
"""The matrices that `LDL` factorised."""
