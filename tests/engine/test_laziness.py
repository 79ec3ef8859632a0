"""Deferring and fusing work must not change what it means."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitloom as jt
from jitloom import nn


def test_a_python_number_keeps_every_bit(rng, device):
    for dtype in (np.float32, np.float64):
        data = rng.standard_normal(67).astype(dtype)
        x = jt.array(data, dtype)
        for number in (np.pi, 1 + 2**-23, 1e-20 / 3):
            assert_array_equal((x * float(number)).numpy(), data * dtype(number))


def test_no_shortcut_hides_nan_or_infinity(device):
    x = jt.array([np.nan, np.inf, 2.0])
    for y in (0 * x, x - x, x / x - 1, jt.zeros(3) * x):
        assert_array_equal(y.numpy(), [np.nan, np.nan, 0])


def test_a_fused_producer_is_not_evaluated_on_the_padding(device):
    y = (1 / jt.array([2.0, 4.0])).exp().reindex([5], ["i0-2"]) + 1
    assert_allclose(y.numpy(), [1, 1, 1 + np.exp(0.5), 1 + np.exp(0.25), 1], rtol=1e-6)


def test_a_draw_is_fixed_when_it_is_recorded(device):
    jt.seed(3)
    in_order = [jt.randn(40).numpy() for _ in range(3)]
    jt.seed(3)
    pending = [jt.randn(40) for _ in range(3)]
    jt.seed(4)
    assert_array_equal([y.numpy() for y in pending[::-1]], in_order[::-1])
    assert len(np.unique(in_order)) == 120


def test_a_pending_copy_ignores_later_writes_to_its_source(device):
    source, target = jt.array([1.0, 2.0, 3.0]), jt.zeros(5)
    target[1:4] = source
    source[1] = -1
    source *= 10
    assert (source.tolist(), target.tolist()) == ([10, -10, 30], [0, 1, 2, 3, 0])


def test_concatenation_can_start_from_nothing(device):
    rows = jt.zeros(0, 2)
    for number in range(3):
        rows = jt.concat([rows + 1, jt.full([1, 2], number * 10)])
    assert rows.tolist() == [[2, 2], [11, 11], [20, 20]]


def test_an_integer_image_is_promoted_by_a_float_kernel(device):
    y = nn.conv2d(jt.arange(4).reshape(1, 1, 2, 2), jt.full([1, 1, 2, 2], 0.25))
    assert (y.dtype, y.item()) == ("float32", 1.5)


def test_accumulating_gradients_keeps_no_earlier_batch_alive(device):
    weight = jt.array([1.0, 2.0])
    optimizer, alive = nn.SGD([weight], 1 / 64), []
    for batch in range(64):
        optimizer.backward((weight * jt.array([3.0, -1.0])).sum())
        if batch in (8, 63):
            alive.append(jt.liveness_info()["lived_vars"])
    optimizer.step()
    assert alive[0] == alive[1]
    assert weight.tolist() == [-2, 3]


@pytest.mark.parametrize("settles", [False, True])
def test_a_state_that_is_held_as_a_view_does_not_grow_its_graph(settles, device):
    weight, state = jt.randn(4, 4).stop_grad().sync(), jt.randn(4, 4).stop_grad().sync()
    launches = []
    for _ in range(6):
        before = jt.stats()
        state = (state @ weight).tanh().transpose()
        jt.sync_all() if settles else state.sum().item()
        launches.append((jt.stats() - before).launches)
        assert state._stored.args[0].call is None
    assert launches[-1] == launches[1]
