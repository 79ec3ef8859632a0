"""Loads and stores whose lanes are not adjacent: windows, transposed tiles, gathers, scatters."""

import itertools

import numpy as np
import pytest

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.compiler.lanes import drift
from jitloom._engine.compiler.nest import Store
from jitloom._engine.ir.algebra import floordiv, indices, maximum, minimum, mod
from jitloom._engine.ir.expr import evaluate
from jitloom._engine.runtime.flush import clear_plans

LANES = instruction_set().lanes


@pytest.fixture
def numbers(rng):
    clear_plans()
    return lambda *shape, dtype="float32": jt.array(rng.integers(0, 99, shape), dtype)


def schedules(compute):
    """Of `compute()`, whose results must be exactly the reference device's."""
    with jt.flag_scope(device="reference"):
        expected = [each.numpy() for each in compute()]
    results = compute()
    found = jt.explain(*results).kernels
    jt.sync(results)
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got.numpy(), want)
    assert not any(kernel.library_call for kernel in found)
    return [kernel.schedule for kernel in found]


def random_index(rng, row, lane, depth=2):
    def number(low, high):
        return int(rng.integers(low, high))

    if depth == 0:
        return lane * number(-3, 5) + row * number(0, 9) * 2 + number(-20, 20)
    a, b = (random_index(rng, row, lane, depth - 1) for _ in range(2))
    divisor = int(rng.choice([2, 3, 7, 8, 16, 48]))
    forms = floordiv(a, divisor), mod(a, divisor), minimum(a, b), maximum(a, 0), a - b
    return forms[number(0, len(forms))] * number(1, 3)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_no_lane_drifts_beyond_the_bounds(lanes, rng):
    row, lane = indices(9, 96)
    values = {row: np.arange(9)[:, None], lane: np.arange(96)}
    for _ in range(200):
        index = random_index(rng, row, lane)
        vectors = np.broadcast_to(evaluate(index, values.get), (9, 96)).reshape(-1, lanes)
        low, high = drift(index, lane, lanes)
        assert low <= (vectors - vectors[:, :1]).min()
        assert high >= (vectors - vectors[:, :1]).max()


@pytest.mark.parametrize("dtype", ["float32", "int64", "bfloat16", "uint8"])
def test_windows_reach_both_ends_of_an_array(dtype, numbers):
    x, maps = (
        numbers(3, 37, dtype=dtype),
        ["2*i1-3", "3*i1", "4*i1-5", "40-i1", "i1*2/3", "i1/3*3+2-i1%3", "9*i1"],
    )
    schedules(lambda: [x.reindex([3, 50 + n], ["i0", at]) for n, at in enumerate(maps)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8", "bool"])
def test_a_transpose_of_any_size_goes_through_registers(dtype, numbers):
    a, b = numbers(2, 37, 67, dtype=dtype), numbers(2, 67, 37, dtype=dtype)
    (schedule,) = schedules(lambda: [jt.maximum(a.permute(0, 2, 1), b)])
    assert schedule.transposed


@pytest.mark.parametrize("side", [2, 3, 8])
def test_a_batch_of_tiny_products_is_one_nest(side, numbers):
    a, b = numbers(9001, side, side), numbers(9001, side, side)
    (schedule,) = schedules(lambda: [a @ b])
    if LANES == 16:
        assert schedule.nest.vector.extent >= LANES


def test_tiny_sides_that_vary_share_a_nest_that_large_ones_never_get(numbers):
    for side in (5, 3, 4):
        a = numbers(3001, side, side)
        schedules(lambda a=a: [a @ a])
    a = numbers(3001, 24, 24)
    assert any(kernel.library_call for kernel in jt.explain(a @ a).kernels)


def test_planes_are_interleaved_by_whole_vectors(numbers):
    planes, pixels = numbers(3, 75, 77), numbers(75, 77, 3)
    (schedule,) = schedules(lambda: [planes.permute(1, 2, 0) + pixels])
    assert not any(isinstance(each, Store) for each in schedule.nest.strided_accesses)


def test_colliding_lanes_of_a_scatter_keep_their_order(numbers):
    at = numbers(3, 45, dtype="int64") % 7
    kinds = itertools.product(["float32", "uint8"], ["void", "add", "maximum"])
    cases = [(numbers(3, 7, dtype=t), numbers(3, 45, dtype=t), op) for t, op in kinds]
    found = schedules(lambda: [x.scatter(1, at, source, op) for x, source, op in cases])
    assert all(each.nest.vector in each.nest.inner for each in found if each.nest.base)


@pytest.mark.parametrize("pool", [nn.MaxPool2d, nn.AvgPool2d])
def test_a_pool_leaves_the_gradients_of_the_convolution_before_it_whole(pool, numbers):
    x, weight = numbers(2, 8, 12, 12), numbers(20, 8, 3, 3)
    grads = jt.grad(pool(2)(nn.conv2d(x, weight, padding=1)).sqr(), [x, weight])
    found = jt.explain(*grads).kernels
    assert sum(bool(kernel.library_call) for kernel in found) >= 3
    reductions = [k.schedule.nest for k in found if k.schedule and k.schedule.nest.inner]
    assert all(nest.reduction_length <= 4 for nest in reductions)
