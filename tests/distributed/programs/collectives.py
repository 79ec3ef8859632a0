"""Each collective against NumPy, on every rank. The argument names the device."""

import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from placing import placed_on

import jitloom as jt
from jitloom._engine.backends import communicator
from jitloom._engine.errors import GradientError

RANK, SIZE = jt.rank, jt.world_size
LAST = SIZE - 1


def of_all(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((SIZE, *shape)).astype(np.float32)


def values():
    every = of_all(3, 5)
    x = jt.array(every[RANK].T.copy()).transpose() * 1 if RANK else jt.array(every[0])
    cases = [
        (x.mpi_all_reduce(), every.sum(0)),
        (x.mpi_all_reduce("mean"), every.mean(0)),
        (x.mpi_all_reduce("multiply"), every.prod(0)),
        (x.mpi_all_reduce("maximum"), every.max(0)),
        (x.mpi_reduce("minimum", root=LAST), every.min(0) * (RANK == LAST)),
        (jt.mpi.mpi_broadcast(x, LAST), every[LAST]),
        (x.mpi_all_gather(), np.concatenate(every)),
    ]
    jt.sync_all()
    for found, expected in cases:
        assert_allclose(found.numpy(), expected, atol=1e-6, strict=True)


def nans():
    every = of_all(SIZE + 1)
    np.fill_diagonal(every, np.nan)
    x = jt.array(every[RANK])
    cases = [
        (x.mpi_all_reduce("maximum"), every.max(0)),
        (x.float16().mpi_all_reduce("minimum"), every.astype(np.float16).min(0)),
        (x.mpi_reduce("maximum", root=LAST), every.max(0) if RANK == LAST else 0),
    ]
    jt.sync_all()
    for found, expected in cases:
        assert_array_equal(found.numpy(), expected)


def in_pieces():
    """As for arrays of more elements than MPI can count."""
    with mock.patch.object(communicator, "MAX_COUNT", 4):
        values()


def dtypes_and_empty_arrays():
    every = np.arange(1, 1 + 2 * SIZE).reshape(SIZE, 2)
    cases = []
    for dtype in ("int8", "uint8", "int16", "int64", "float16", "bfloat16", "float64"):
        x = jt.array(every[RANK]).cast(dtype)
        cases += (x.mpi_all_reduce(), dtype, every.sum(0)), (x.mpi_broadcast(), dtype, every[0])
    cases += [
        (jt.array([RANK == LAST, False]).mpi_all_reduce("maximum"), "bool", [1, 0]),
        (jt.array([RANK]).mpi_all_reduce("mean"), "float32" if LAST else "int32", [LAST / 2]),
        (jt.zeros((0, 3)).mpi_all_reduce(), "float32", np.zeros((0, 3))),
        (jt.zeros((2, 0)).mpi_all_gather(), "float32", np.zeros((2 * SIZE, 0))),
    ]
    jt.sync_all()
    for found, dtype, expected in cases:
        assert found.dtype == dtype
        assert_array_equal(found.numpy().astype(np.float64), expected)


def gradients():
    """They are those of the sum of all ranks' losses."""
    every, weights, long = of_all(4), of_all(4, seed=1), of_all(SIZE, 4, seed=2)
    x, w = jt.array(every[RANK]), jt.array(weights[RANK])
    first = jt.grad((x.mpi_all_reduce() ** 2).sum(), x)
    cases = [
        (jt.grad(x.mpi_all_reduce("mean") * w, x), weights.mean(0)),
        (jt.grad(x.mpi_broadcast(LAST) * w, x), weights.sum(0) * (RANK == LAST)),
        (jt.grad(x.mpi_reduce(root=LAST) * w, x), weights[LAST]),
        (jt.grad(x.mpi_all_gather() * jt.array(long[RANK].ravel()), x), long.sum(0)[RANK]),
        (first, 2 * SIZE * every.sum(0)),
        (jt.grad(first * w, x), 2 * SIZE * weights.sum(0)),
    ]
    jt.sync_all()
    for found, expected in cases:
        assert_allclose(found.numpy(), expected, atol=1e-5)
    with pytest.raises(GradientError, match="Only a sum or a mean"):
        jt.grad(x.mpi_all_reduce("maximum"), x)


def order():
    """Each rank reads other results, at other times, and drops the rest."""
    choices = np.random.default_rng(RANK)
    for length in (2, 3, 4, 5, 6, 7):
        every = of_all(length)
        x, total = jt.array(every[RANK]), every.sum(0)
        recipes = [
            (lambda x: x.mpi_all_reduce(), total),
            (lambda x: x.mpi_all_reduce(), total),  # equal to the last, yet a turn of its own
            (lambda x: x.mpi_broadcast(LAST).mpi_all_reduce().abs(), SIZE * abs(every[LAST])),
            (lambda x: (x + 1).mpi_all_reduce().abs() + 1, abs(total + SIZE) + 1),
        ]
        kept = []
        for recipe, expected in recipes:
            y, choice = recipe(x), choices.integers(3)
            if choice == 0:
                assert_allclose(y.numpy(), expected, atol=1e-5)
            elif choice == 1:
                kept.append((y, expected))
        for y, expected in reversed(kept):
            assert_allclose(y.numpy(), expected, atol=1e-5)


def no_repeats():
    """Rank 0's backward pass computes again what its read has not stored."""
    every = of_all(4)
    x = jt.array(every[RANK])
    loss = x.mpi_all_reduce().sin().sin().sum()
    if RANK == 0:
        loss.item()
    total = every.sum(0)
    assert_allclose(jt.grad(loss, x).numpy(), SIZE * np.cos(np.sin(total)) * np.cos(total), 1e-4)


def working_alone():
    before = jt.array([1.0]).mpi_all_reduce()

    @jt.single_process_scope(LAST)
    def alone():
        assert not jt.in_mpi
        return (before + jt.array([1.0]).mpi_all_reduce()).item()

    assert alone() == (SIZE + 1 if RANK == LAST else None)
    assert jt.in_mpi
    array = np.full(3, RANK)
    jt.mpi.broadcast(array, LAST)
    assert array.tolist() == [LAST] * 3
    jt.mpi.barrier()


def at_exit():
    """The other ranks never ask for it, and simply end."""
    last = jt.array([1.0]).mpi_all_reduce()
    if RANK == 0:
        print("ranks that took part:", int(last.item()))


with placed_on(sys.argv[1]):
    for check in (values, nans, in_pieces, dtypes_and_empty_arrays):
        check()
    for check in (gradients, order, no_repeats, working_alone):
        check()
at_exit()
