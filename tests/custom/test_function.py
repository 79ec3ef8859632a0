import gc
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitloom as jt

pytestmark = pytest.mark.usefixtures("device")


class Cube(jt.Function):
    def execute(self, x):
        self.x = x
        return x * x * x

    def grad(self, grad):
        return grad * 3 * self.x * self.x


class Straight(jt.Function):
    """Rounds down, and passes its gradient on, scaled."""

    def execute(self, x, scale=1):
        self.scale = scale
        return x.floor()

    def grad(self, grad):
        return grad * self.scale


def with_grad(rule):
    return type("Custom", (jt.Function,), {"execute": lambda _, x, *rest: x * 1, "grad": rule})()


def test_grad_replaces_the_gradient_of_execute():
    x = jt.array([0.5, 2.5])
    for y, want in ((Straight()(x, 3), 3), (Straight.apply(x, scale=5), 5)):
        assert_array_equal(y.numpy(), [0, 2])
        assert_array_equal(jt.grad(y, x).numpy(), [want, want])


def test_each_call_of_an_instance_keeps_its_own_state():
    cube, x = Cube(), jt.array([1.0, 2.0])
    assert_allclose(jt.grad(cube(cube(x)), x).numpy(), [9, 9 * 2**8])


def test_the_instance_shows_what_execute_and_grad_left():
    class Spy(jt.Function):
        calls = 0

        def execute(self, x):
            self.calls += 1
            return x * 2

        def grad(self, grad):
            self.seen = grad
            return grad

    spy, x = Spy(), jt.array([1.0])
    y = spy(x)
    spy(x)
    jt.grad(y * 7, x)
    assert (spy.calls, spy.seen.item()) == (2, 7)


def test_assigning_to_an_argument_later_does_not_change_the_gradient():
    x = jt.array([2.0])
    argument = x * 1
    y = Cube()(argument)
    argument += 100
    assert jt.grad(y, x).item() == 12


def test_execute_can_update_a_stopped_argument():
    class Counting(jt.Function):
        def execute(self, x, total):
            total += x.sum()
            return x * 1

    total = jt.zeros(1).stop_grad()
    Counting()(jt.array([1.0, 2.0]), total)
    assert (total.item(), total.is_stop_grad()) == (3, True)


def test_several_results_and_absent_gradients():
    class Both(jt.Function):
        def execute(self, x, label, y):
            self.x, self.y = x, y
            return x * y, label, x / y, x.int32()

        def grad(self, by_product, by_label, by_ratio, by_whole):
            assert (by_label, by_ratio, by_whole) == (None, None, None)
            return by_product * self.y, None, None

    x, y = jt.array([3.0]), jt.array([4.0])
    product, label, _, whole = Both()(x, "name", y)
    assert (label, whole.is_stop_grad()) == ("name", True)
    with pytest.warns(UserWarning, match="target 1"):
        assert [each.item() for each in jt.grad(product, [x, y])] == [4, 0]


def test_grad_is_differentiable_through_a_saved_argument():
    x = jt.array([1.0, 2.0])
    assert_allclose(jt.grad(jt.grad(Cube()(x), x), x).numpy(), [6, 12])


def test_grad_is_differentiable_through_a_saved_result():
    class Exp(jt.Function):
        def execute(self, x):
            self.y = jt.array(np.exp(x.numpy()))
            return self.y

        def grad(self, grad):
            return grad * self.y

    x = jt.array([0.5, 1.0])
    derivative = Exp()(x)
    for _ in range(3):
        derivative = jt.grad(derivative, x)
        assert_allclose(derivative.numpy(), np.exp([0.5, 1.0]), rtol=1e-6)


def test_an_optimiser_trains_through_a_function():
    weight = jt.array([1.0])
    optimizer = jt.optim.SGD([weight], lr=0.125)
    optimizer.step(Cube()(weight))
    assert weight.item() == 0.625


def test_results_are_stopped_under_no_grad_or_for_stopped_arguments():
    with jt.no_grad():
        assert Cube()(jt.array([1.0])).is_stop_grad()
    assert Cube()(jt.array([1.0]).stop_grad()).is_stop_grad()


def test_saved_state_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        cube, x = Cube(), jt.array([1.0])
        y = cube(x)
        saved = weakref.ref(cube.x)
        jt.grad(y, x)
        del cube, y
        assert saved() is None
    finally:
        gc.enable()


def test_a_gradient_takes_the_dtype_of_its_argument():
    x = jt.array([1.0])
    assert jt.grad(with_grad(lambda _, grad: grad.float64())(x), x).dtype == "float32"


@pytest.mark.parametrize(
    ("rule", "error", "text"),
    [
        (lambda _, grad: grad.sum(), jt.ShapeError, r"Custom.grad.*\[1\], but must have \[2\]"),
        (lambda _, grad: (grad, grad), jt.GradientError, "argument 1, which is not a Var"),
        (lambda _, grad: (grad, None, grad), jt.GradientError, "3 gradients for 2 arguments"),
        (lambda _, grad: 1.0, TypeError, "Vars or None"),
        (jt.Function.grad, NotImplementedError, "Custom does not define grad"),
    ],
)
def test_a_bad_grad_is_named(rule, error, text):
    x = jt.array([1.0, 2.0])
    with pytest.raises(error, match=text):
        jt.grad(with_grad(rule)(x, 5), x)


def test_a_differentiable_keyword_is_refused():
    with pytest.raises(TypeError, match="keyword 'scale'"):
        Straight()(jt.array([1.0]), scale=jt.array([1.0]))


def test_tape_together():
    x, y = jt.array([2.0]), jt.array([3.0])
    a, b = jt.tape(x), jt.tape(y)
    first, second = jt.tape(a * b), jt.tape(a + b)
    jt.tape_together([a, b], [first, second], lambda p, s: [p * 10, s * 100])
    assert [each.item() for each in jt.grad(first + 2 * second, [x, y])] == [10, 200]


def test_hooks_see_and_replace_the_summed_gradient():
    x, seen = jt.array([1.0, 1.0]), []
    y = x * jt.array([1.0, 2.0])
    assert jt.register_hook(y, lambda grad: seen.append(grad.tolist())) is y
    jt.register_hook(y, lambda grad: grad * 2)
    assert_array_equal(jt.grad(y + y * 2, x).numpy(), [6, 12])
    assert seen == [[6, 6]]


def test_a_hook_on_a_leaf_runs_once_for_all_its_uses():
    x, seen = jt.array([1.0, 2.0]), []
    x.register_hook(lambda grad: seen.append(grad.tolist()))
    x.register_hook(lambda grad: grad.float64() * 2)
    grad = jt.grad(x * x + x, x)
    assert (grad.tolist(), grad.dtype, seen) == ([6, 10], "float32", [[6, 10]])


def by_hand(w):
    return lambda loss: w.update(w - jt.grad(loss, w))


@pytest.mark.parametrize(
    ("make", "stepper"),
    [
        (jt.ones, lambda w: jt.nn.SGD([w], 1).step),
        (lambda n: jt.nn.Parameter(jt.ones(n)), lambda w: jt.nn.SGD([w], 1).step),
        (jt.ones, by_hand),
    ],
    ids=["a leaf", "with a history", "by hand"],
)
def test_a_parameter_keeps_its_hook_through_updates(make, stepper):
    w = make(2).register_hook(lambda grad: grad * jt.array([0.0, 1.0]))
    step = stepper(w)
    for _ in range(3):
        step(w * 2)
    assert w.tolist() == [1, -5]


def test_a_converted_step_runs_a_hook_that_came_later():
    w, seen = jt.ones(2), []
    optimizer = jt.nn.SGD([w], 1)
    step = jt.to_static(lambda x: optimizer.step(w * x))
    for number in range(5):
        if number == 2:
            w.register_hook(lambda grad: seen.append(grad.tolist()) or grad * 0)
        with warnings.catch_warnings(action="ignore"):  # that it has gone back to running lazily
            step(jt.ones(2))
    assert (w.tolist(), seen) == ([-1, -1], [[1, 1]] * 3)


def test_an_activations_hook_stays_with_the_value_that_it_was_put_on():
    x, seen = jt.array([1.0]), []
    y = x * 2
    earlier = y * 10
    y.register_hook(lambda grad: seen.append(grad.item()))
    y *= 3
    assert (jt.grad(y + earlier, x).item(), seen) == (26, [3])


def test_a_hook_must_return_a_gradient_that_fits():
    x = jt.ones(2).register_hook(lambda grad: grad.sum())
    with pytest.raises(jt.ShapeError, match=r"has shape \[1\], but must have \[2\]"):
        jt.grad(x * 2, x)
    y = jt.ones(2).register_hook(lambda grad: grad.numpy())
    with pytest.raises(TypeError, match="Var or None"):
        jt.grad(y * 2, y)


def test_a_stopped_var_takes_no_hook():
    with pytest.raises(jt.GradientError, match="stopped"):
        jt.register_hook(jt.array([1]), print)
