import threading

import numpy as np
import pytest

import jitloom as jt
from jitloom import nn
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import full_like
from jitloom._jittor.var import record


def test_any_order(device):
    x = jt.array([0.5, 2.0], "float64")
    y, derivatives = x**5, []
    for _ in range(5):
        y = jt.grad(y, x)
        derivatives.append(y)
    jt.sync(derivatives)
    for order, (y, factor) in enumerate(zip(derivatives, (5, 20, 60, 120, 120), strict=True), 1):
        np.testing.assert_allclose(y.numpy(), factor * x.numpy() ** (5 - order))


def test_an_intermediate_can_be_a_target(device):
    x = jt.array([1.0, 2.0])
    hidden = x * 3
    by_hidden, by_x = jt.grad(hidden * hidden, [hidden, x])
    assert (by_hidden.tolist(), by_x.tolist()) == ([6, 12], [18, 36])


def test_detach_cuts_but_stays_differentiable(device):
    x = jt.array([3.0])
    cut = x.detach()
    assert [g.item() for g in jt.grad(x * cut * cut, [x, cut])] == [9, 18]


def test_stop_grad_reaches_graphs_that_are_already_recorded():
    x = jt.array([3.0])
    hidden = x * 2
    y = hidden * x
    hidden.stop_grad()
    assert jt.grad(y, x).item() == 6


def test_an_unreachable_target_gets_zeros_and_a_warning():
    with pytest.warns(UserWarning, match="does not depend on target 0"):
        assert jt.grad(jt.ones(2) * 2, jt.ones(3)).tolist() == [0, 0, 0]


def test_assigning_leaves_earlier_results_and_their_gradients_alone():
    x, w = jt.array([2.0]), jt.array([5.0])
    y = x * w
    x += 1
    assert (y.item(), jt.grad(y, w).item(), x.item()) == (10, 2, 3)


def test_no_grad_is_per_thread_and_nests():
    seen = []
    with jt.no_grad():
        thread = threading.Thread(target=lambda: seen.append((jt.ones(1) * 2).is_stop_grad()))
        thread.start()
        thread.join()
        with jt.enable_grad():
            seen.append((jt.ones(1) * 2).is_stop_grad())
        seen.append((jt.ones(1) * 2).is_stop_grad())
    assert seen == [False, False, True]


def test_crossing_a_freed_graph_is_refused_rather_than_silently_zero():
    w = jt.array([1.0, 2.0])
    optimizer, trunk = nn.SGD([w], 0.1), w * w
    optimizer.backward(trunk.sum())
    with pytest.raises(jt.GradientError, match="retain_graph"):
        optimizer.backward((trunk * 2).sum())


def test_state_carried_across_steps_acts_as_a_constant():
    w, state = jt.array([2.0]), jt.array([1.0]).stop_grad()
    optimizer = nn.SGD([w], 0.5)
    for _ in range(2):
        state = state * w
        optimizer.step(state)
    assert w.item() == 2 - 0.5 * 1 - 0.5 * 2


def test_integers_have_no_gradient():
    with pytest.raises(jt.DTypeError, match="int32"):
        jt.grad(jt.ones(2), jt.array([1, 2]))


def test_a_declared_gradient_may_read_what_the_body_does_not():
    @composite
    def nothing(x):
        return full_like(x, 0)

    nothing.gradient(lambda grad, out, x: [grad * x])
    x = jt.array([1.0, 2.0])
    np.testing.assert_array_equal(jt.grad(record(nothing, x), x).numpy(), [1, 2])
