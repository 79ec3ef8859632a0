"""`jt.code` is recorded like any op: it joins plans, captures and loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitloom as jt

EACH = "for (int i = 0; i < in0_shape0; i++)"


@pytest.fixture(params=["cpu", "reference", "emulated_gpu"])
def anywhere(request):
    if request.param == "emulated_gpu":
        yield request.getfixturevalue("emulated_gpu")
    else:
        with jt.flag_scope(device=request.param):
            yield


def exponential(x, rate=1.0):
    """Its source takes a pointer, so it might write to its input."""
    return jt.code(
        x.shape,
        x.dtype,
        [x],
        cpu_src=f'float* p = in0_p; {EACH} @out(i) = std::exp(p[i] * data["rate"]);',
        cpu_grad_src=[f'{EACH} @out(i) = @dout(i) * @pout(i) * data["rate"];'],
        data={"rate": rate},
    )


def counted(x):
    """Gives `x` times the number of runs so far."""
    return jt.code(
        x.shape,
        x.dtype,
        [x],
        cpu_src=f"static int runs; runs++; {EACH} @out(i) = @in0(i) * runs;",
        cpu_grad_src=[f"{EACH} @out(i) = @pout(i);"],
    )


def test_forward_and_backward_are_one_flush(anywhere):
    x = jt.array([0.0, 1.0])
    before = jt.stats()
    gradient = jt.grad(exponential(x + 1, 2) * 3, x)
    assert (jt.stats() - before).flushes == 0
    assert_allclose(gradient.numpy(), 6 * np.exp([2, 4]), rtol=1e-6)
    assert (jt.stats() - before).flushes == 1


@pytest.mark.parametrize("wrap", [lambda f: f, jt.to_static], ids=["plain", "converted"])
def test_each_call_runs_exactly_once(wrap):
    x, twice = jt.array([1.0]), wrap(lambda x: counted(x) * 100 + counted(x))
    for _ in range(3):
        start = counted(x).item()
        total = twice(x)
        assert total.item() == (start + 1) * 100 + start + 2
        assert jt.grad(total, x).item() == 2 * start + 3
        assert counted(x).item() == start + 3


def test_a_converted_function_is_one_graph_for_all_sizes():
    @jt.to_static(full_graph=True)
    def f(x, rate):
        return exponential(x * 2, rate).sum()

    for size in (3, 4, 5, 6, 7, 0):
        x = jt.array(values := np.linspace(0, 1, size, dtype=np.float32))
        before = jt.stats()
        y = f(x, rate := size / 10)
        assert_allclose(y.item(), np.exp(2 * rate * values).sum(), rtol=1e-6)
        assert_allclose(jt.grad(y, x).numpy(), 2 * rate * np.exp(2 * rate * values), rtol=1e-6)
        assert size != 7 or (jt.stats() - before).plans == 0


def test_a_converted_function_writes_to_its_arguments_and_trains():
    weight = jt.array([0.0, 1.0])
    optimizer = jt.optim.SGD([weight], 0.5)

    @jt.to_static(full_graph=True)
    def step(steps):
        jt.code([1], "int32", [steps], "@in0(0)++;")
        optimizer.step(exponential(weight).sum())

    steps, wanted = jt.array([0]), weight.numpy()
    for _ in range(3):
        step(steps)
        wanted = wanted - 0.5 * np.exp(wanted)
    assert steps.item() == 3
    assert_allclose(weight.numpy(), wanted, rtol=1e-6)


def test_in_a_loop():
    def through(exp):
        x = jt.array([0.1, 0.2])
        last, _ = jt.scan(lambda c, row: (exp(c * row) / 2, c), x, jt.array([[0.5, 0.25]] * 4))
        return last.numpy(), jt.grad(last, x).numpy()

    assert_allclose(through(exponential), through(jt.exp), rtol=1e-5)


def test_a_failure_names_its_call_and_loses_nothing(anywhere):
    total, other = jt.array([1.0, 2.0]), jt.array([5.0]) * 2
    total += jt.code([2], "float32", [total], 'CHECK(@in0(0) < 0) << "not negative";')
    with pytest.raises(jt.JitloomError, match=r"(?s)not negative.*test_code_in_plans\.py"):
        jt.sync_all()
    assert (total.tolist(), other.item()) == ([1, 2], 10)


def test_it_does_not_run_after_a_bad_index(anywhere):
    picked = jt.array([1.0, 2.0])[jt.array([1]) * 7]
    with pytest.raises(IndexError, match="7 is out of range"):
        jt.code([1], "float32", [picked], 'LOGf << "it ran";').sync()


def test_gradient_sources_see_the_shape_that_was_set():
    x = jt.array([3.0, 4.0, 5.0])
    source = "out->set_shape({2}); @out(0) = @in0(0), @out(1) = @in0(1);"
    backward = "for (int i = 0; i < dout->num; i++) @out(i) = @dout(i) * pout_shape0;"
    y = jt.code([-3], "float32", [x], source, [backward])
    assert (y.tolist(), jt.grad(y, x).tolist()) == ([3, 4], [2, 2, 0])
