"""Kernels for the host ops that LAPACK, as NumPy offers it, does slowly or not at all.

Those are batches of small matrices (small_matrices.h), and triangular solves, LU and QR of any size
(triangular.h). Each runs at once, as a command buffer of one command.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jitloom._engine.backends.base import HostKernel
from jitloom._engine.backends.compiled import LITERAL
from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.backends.cpu.launch import library_source, tile_n
from jitloom._engine.backends.cpu.plan import CHUNK_WORK
from jitloom._engine.backends.cpu.runner import CommandBuffer, Runner
from jitloom._engine.backends.cpu.tiles import lanes_of, tiled_source
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.memory import capacity_for
from jitloom._engine.backends.settings import SETTINGS, KernelTiming
from jitloom._engine.ir.dtypes import BOOL, FLOAT64
from jitloom._engine.ir.graph import Order, row_major
from jitloom._engine.ir.node import ArrayType, Shape

MIN_BATCH = 16
MAX_SIDE = 64
MAX_JACOBI_SIDE = 16
MAX_PANEL_ROWS = 1 << 15
"""That fit in a thread's scratch memory."""
MIN_PANEL_ROWS = {"lu": 1, "qr": 33}
"""NumPy has no LU. Its QR is in 64 bits, which costs little for a small matrix."""
_JACOBI = "eigenvalues", "eigh", "singular_values", "svd"


class _Slot(int):
    """An argument that is the address of an operand or, counted on from those, of a result."""


class _Matrices(NamedTuple):
    """A batch that is dense and row-major, of matrices that lie by rows or by columns."""

    type: ArrayType
    by_columns: bool
    rank: int = 2
    """1 for vectors, and 0 for numbers."""

    @property
    def batch(self) -> Shape:
        return self.type.shape[: len(self.type.shape) - self.rank]

    @property
    def sides(self) -> Shape:
        return (1, 1, *self.type.shape[len(self.batch) :])[-2:]

    @property
    def strides(self) -> tuple[int, int]:
        rows, columns = self.sides
        return (1, rows) if self.by_columns else (columns, 1)

    @property
    def order(self) -> Order:
        order = row_major(self.type)
        is_swapped = self.by_columns and 1 not in self.sides
        return (*order[:-2], order[-1], order[-2]) if is_swapped else order


class _Command(NamedTuple):
    source: KernelSource
    arguments: list[int]
    tasks: int
    work: int
    room: tuple[ArrayType, ...] = ()
    """Temporaries, which come between the results and the marks."""


def _result_shapes(name: str, first: Shape, last: Shape, settings: Any) -> list[Shape]:
    """Empty if no kernel gives what the settings ask for, for operands with these sides."""
    rows, columns = first
    least = min(rows, columns)
    square: list[Shape] = [(rows, rows)] if rows == columns else []
    match name:
        case "solve" | "solve_triangular":
            return [last] * (rows == columns == last[0])
        case "inverse" | "cofactors" | "cholesky":
            return square
        case "determinant" if square:
            return [()]
        case "log_determinant" if square:
            return [(), ()]
        case "eigenvalues" if square:
            return [(rows,)]
        case "eigh" if square:
            return [(rows,), *square]
        case "singular_values":
            return [(least,)]
        case "svd" if square or not settings.get("full_matrices", True):
            return [(rows, least), (least,), (least, columns)]
        case "qr":
            inner = rows if settings.get("mode") == "complete" else least
            return [(rows, inner), (inner, columns)]
        case "lu":
            return [(rows, rows), (rows, least), (least, columns), (least,)]
    return []


def matrix_kernel(
    runner: Runner,
    name: str,
    layouts: Sequence[tuple[ArrayType, Order]],
    settings: dict[str, Any],
    by_columns: bool,
) -> HostKernel | None:
    """See `Device.host_kernel`."""
    if any(len(type.shape) < 2 or not type.size for type, _ in layouts):
        return None
    operands = [_Matrices(type, order != row_major(type)) for type, order in layouts]
    first, last, dtype = operands[0], operands[-1], layouts[0][0].dtype
    batch = max(first.batch, last.batch, key=lambda each: (math.prod(each), len(each)))
    shapes = _result_shapes(name, first.sides, last.sides, settings)
    results = [
        _Matrices(ArrayType((*batch, *each), dtype), by_columns and len(each) == 2, len(each))
        for each in shapes
    ]
    is_small = max(*first.sides, *last.sides) <= (MAX_JACOBI_SIDE if name in _JACOBI else MAX_SIDE)
    if not results:
        return None
    if name == "solve_triangular":
        command = _triangular_solve(first, last, results[0], **settings)
    elif is_small and math.prod(batch) >= MIN_BATCH and first.batch == last.batch:
        is_transposed = settings.get("UPLO") == "U" or settings.get("adjoint", False)
        command = _small(name, operands, results, is_transposed=is_transposed)
    elif name in ("lu", "qr") and MIN_PANEL_ROWS[name] <= first.sides[0] <= MAX_PANEL_ROWS:
        command = (_lu if name == "lu" else _qr)(first, results)
    else:
        command = None
    if command is None:
        return None
    written = [(each.type, each.order) for each in results]
    marks = ArrayType(batch, BOOL)
    run = _prepared(
        runner, name, command, len(operands), [*(x.type for x in results), *command.room, marks]
    )
    return HostKernel(run, [each.order for each in operands], written, batch)


def _small(
    name: str, operands: list[_Matrices], results: list[_Matrices], *, is_transposed: bool
) -> _Command:
    first, lanes = operands[0], lanes_of(FLOAT64)
    counts = {"ROUTINE": name, "OPERANDS": len(operands), "RESULTS": len(results)}
    source = tiled_source("small_matrices.h", "small_matrices", first.type.dtype, lanes, **counts)
    count = math.prod(first.batch)
    arguments = [count, _Slot(len(operands) + len(results))]
    operands = [first._replace(by_columns=first.by_columns != is_transposed), *operands[1:]]
    for number, each in enumerate(operands + results):
        arguments += _Slot(number), *each.sides, *each.strides
    work = count * math.prod(first.sides) * (min(first.sides) + 8) * (16 if name in _JACOBI else 1)
    return _Command(source, arguments, -(-count // lanes), work)


def _strided(number: int, matrices: _Matrices) -> list[int]:
    step = math.prod(matrices.sides) * (math.prod(matrices.batch) > 1)
    return [_Slot(number), step, *matrices.strides]


def _triangular_solve(
    a: _Matrices, b: _Matrices, x: _Matrices, *, upper: bool, unit: bool, adjoint: bool
) -> _Command | None:
    (order, columns), dtype, count = x.sides, x.type.dtype, math.prod(x.batch)
    is_alike = all(
        each.batch == x.batch or (math.prod(each.batch) == 1 and len(each.batch) <= len(x.batch))
        for each in (a, b)
    )
    if not is_alike or order > MAX_PANEL_ROWS:
        return None
    arguments = [order, columns, int(upper != adjoint), int(unit), _Slot(3)]
    for number, each in enumerate((a._replace(by_columns=a.by_columns != adjoint), b, x)):
        arguments += _strided(number, each)
    source = library_source(("triangular.h",), "solve_triangular", dtype)
    work = count * order * (order + 16) * max(columns, 16) // 4
    return _Command(source, arguments, count * -(-columns // tile_n(dtype)), work)


def _by_panels(name: str, first: list[int], matrices: list[_Matrices]) -> _Command:
    a, arguments = matrices[0], [*first, _Slot(len(matrices))]
    for number, each in enumerate(matrices):
        arguments += _strided(number, each)
    source, count = library_source(("triangular.h",), name, a.type.dtype), math.prod(a.batch)
    return _Command(source, arguments, count, count * math.prod(a.sides) * (min(a.sides) + 32) // 4)


def _lu(a: _Matrices, results: list[_Matrices]) -> _Command:
    return _by_panels("lu", [*a.sides], [a, *results])


def _qr(a: _Matrices, results: list[_Matrices]) -> _Command:
    width = tile_n(a.type.dtype)
    sides = -(-min(a.sides) // width) * width, a.sides[0] + width
    room = _Matrices(ArrayType((*a.batch, *sides), a.type.dtype), by_columns=False)
    command = _by_panels("qr", [*a.sides, results[0].sides[1]], [a, *results, room])
    return command._replace(room=(room.type,))


def _prepared(
    runner: Runner, name: str, command: _Command, operands: int, results: list[ArrayType]
) -> Any:
    source, arguments, tasks, work, _ = command
    words = [thread_count(), 1, 0, work // CHUNK_WORK, len(arguments), LITERAL, tasks]
    for each in arguments:
        words += (1 + each, 0) if isinstance(each, _Slot) else (LITERAL, each)
    outputs = [(-1, capacity_for(math.prod(x.shape) * x.dtype.itemsize)) for x in results]
    frame = f"{1 + operands + len(results)}q"
    buffer = CommandBuffer(
        np.array(words, np.int64), [(2, source)], frame, 0, outputs, None, [], cancellable=1
    )
    return runner.prepare(buffer, runner.link(buffer.kernels), partial(_report, name, source))


def _report(name: str, source: KernelSource, nanoseconds: list[int]) -> None:
    if SETTINGS.observer is not None:
        SETTINGS.observer([KernelTiming(name, source.named_text, nanoseconds[0], 0, 0, 0)])
