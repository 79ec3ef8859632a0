"""What `to_static` takes and offers: targets, specs, dynamic sizes, switches and insight."""

import functools
import pickle
import re
import runpy
import statistics
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from both_ways import DOWN, UP, both_ways, normal, outcome

import jitloom as jt
from jitloom import InputSpec, nn
from jitloom._capture import directives, function
from jitloom._engine.tensor.flushing import BUDGET, LIVE_TENSORS

pytestmark = pytest.mark.usefixtures("on_reference")


def limited(x, limit=2.0):
    """At most `limit` long."""
    norm = x.sqr().sum().sqrt()
    if norm > limit:
        x = x * (limit / norm)
    return x


def test_a_warm_call_runs_none_of_its_python(device):
    net = nn.Sequential(nn.Linear(3, 3), limited)
    converted, entered = jt.to_static(net), []
    for _ in range(2):
        converted(normal(2, 3))
    inputs = [normal(2, 3) * 0.01, normal(2, 3) * 100]
    sys.setprofile(lambda frame, *_: entered.append(frame.f_code))
    try:
        results = [converted(x) for x in inputs]
    finally:
        sys.setprofile(None)
    assert not {limited.__code__, nn.Linear.execute.__code__, nn.Module.__call__.__code__} & {
        *entered
    }
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_allclose(result.numpy(), net(x).numpy(), rtol=1e-5)


class Scaler(nn.Module):
    def __init__(self, factor):
        self.factor = jt.array(factor)

    @jt.to_static(input_spec=[InputSpec([None])], full_graph=True)
    def execute(self, x):
        return x * self.factor

    @jt.to_static(full_graph=True)
    @classmethod
    def named(cls, x):
        return x * len(cls.__name__)


def test_methods_serve_every_instance():
    assert [Scaler(n)(jt.array(UP)).tolist() for n in (1.0, 2.0)] == [[1, 2, 3], [2, 4, 6]]
    assert Scaler(3.0).execute.trace_count == 1
    assert Scaler.named(jt.array(1.0)).item() == 6


def test_it_looks_like_its_function():
    converted = jt.to_static(limited)
    assert (converted.__name__, converted.__doc__) == ("limited", limited.__doc__)
    assert pickle.loads(pickle.dumps(converted))(jt.array([4.0])).item() == 2
    assert jt.to_static(functools.partial(limited, limit=1))(x=jt.array([4.0])).item() == 1


def test_a_converted_module_is_still_that_module():
    layer = nn.Dropout(1.0)
    converted = jt.to_static(layer, full_graph=True)
    assert isinstance(converted, nn.Dropout)
    assert converted.train()(jt.array(UP)).tolist() == [0, 0, 0] == layer(jt.array(UP)).tolist()
    layer.eval()
    assert converted(jt.array(UP)).tolist() == UP
    outer = nn.Sequential(jt.to_static(nn.Linear(2, 2)))
    assert list(outer.state_dict()) == ["0.weight", "0.bias"]
    assert jt.to_static(outer, full_graph=True)(normal(1, 2)).shape == [1, 2]


def attention(x):
    rows, width = x.shape
    mask = jt.arange(rows).unsqueeze(1) >= jt.arange(rows)
    scores = jt.where(mask, x @ x.t() / width**0.5, -1e9)
    return (nn.softmax(scores, -1) @ x)[-2:].reshape(-1) / rows, rows * 2


@both_ways(traces=2, because="x is no longer float32[3, 4]")
def test_sizes_that_vary_become_dynamic(to_static):
    converted = to_static(attention)
    for rows in (3, 5, 2, 9, 4):
        x = normal(rows, 4)
        yield (result := converted(x)), jt.grad(result[0].sum(), x)


@both_ways()
def test_declared_sizes_are_dynamic_at_once(to_static):
    converted = to_static(attention, [InputSpec([None, 4])])
    for rows in (1, 5, 2, 9):
        yield converted(normal(rows, 4))


@both_ways()
def test_marked_sizes_are_dynamic_at_once(to_static):
    converted = to_static(lambda xs: functools.reduce(lambda a, b: a * 0.5 + b, xs))
    yield converted(jt.mark_dynamic(normal(3, 2), 0))
    for rows in (6, 1, 2):
        yield converted(normal(rows, 2))


@both_ways(traces=4)
def test_sizes_that_change_the_meaning(to_static):
    converted = to_static(lambda x: (x.squeeze() if x.shape[0] < 5 else x.t()) + 1)
    for rows in (2, 3, 1, 4, 7, 0, 8, 1):
        yield converted(normal(rows, 3))


@both_ways(traces=7)
def test_a_loop_over_ever_new_lengths_stops_being_unrolled(to_static):
    @to_static
    def folded(xs):
        state = xs[0] * 0
        for x in xs:
            state = (state + x).tanh()
        return state

    for rows in range(2, 14):
        yield folded(normal(rows, 2))


@both_ways(traces=3)
def test_a_cache_that_grows(to_static):
    @to_static
    def step(x, cache):
        cache = x if cache is None else jt.concat([cache, x])
        return cache.mean(0) * cache.shape[0], cache

    cache = None
    for n in range(8):
        mean, cache = step(normal(1, 3, seed=n), cache)
        yield mean


@both_ways(traces=2, lazy=1)
def test_a_path_that_the_first_sizes_could_not_take(to_static):
    def used(x):
        assert len(x) != 4
        return x.reshape(5, -1) if len(x) > 4 else x

    used = to_static(used, [InputSpec([None])])
    for count in (3, 10, 4, 2, 15):
        yield outcome(used, normal(count))


def test_specs_are_checked_at_each_call():
    specs = [InputSpec([None, 2], name="points"), {"ids": InputSpec([-1], jt.int32)}]
    converted = jt.to_static(lambda x, extra: x.sum() + extra["ids"].sum(), specs)
    extra = {"ids": jt.array([1, 2])}
    assert converted(jt.ones(3, 2), extra=extra).item() == 9
    with pytest.raises(jt.ShapeError, match=r"points to have the shape \[None, 2\], but got \[3\]"):
        converted(jt.ones(3), extra)
    with pytest.raises(jt.DTypeError, match=r"extra\['ids'\] to be int32"):
        converted(jt.ones(3, 2), extra={"ids": jt.ones(2)})
    with pytest.raises(TypeError, match="tensor"):
        converted(3, extra)


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda: jt.to_static(3), TypeError),
        (lambda: jt.to_static(nn.Linear), TypeError),
        (lambda: jt.to_static(limited, backend="tvm"), ValueError),
        (lambda: jt.to_static(limited, input_spec="x"), TypeError),
        (lambda: InputSpec([-2]), jt.ShapeError),
        (lambda: InputSpec([1.5]), TypeError),
        (lambda: InputSpec([1], "float8"), jt.DTypeError),
        (lambda: jt.mark_dynamic(jt.ones(2), 1), jt.AxisError),
        (lambda: jt.ignore_module("math"), TypeError),
        (lambda: jt.jit.save(limited, "unused"), TypeError),
    ],
)
def test_bad_arguments(use, error):
    with pytest.raises(error):
        use()


def noisy(x):
    print("reached")
    return x


def test_full_graph_names_the_line_and_makes_no_effect(capsys):
    line = noisy.__code__.co_firstlineno + 1
    with pytest.raises(jt.ConversionError, match=f"calls print, at {re.escape(__file__)}:{line}"):
        jt.to_static(lambda x: noisy(x * 2), full_graph=True)(jt.array(UP))
    assert not capsys.readouterr().out


@pytest.mark.parametrize("full_graph", [False, True])
@pytest.mark.parametrize("first", [UP, DOWN])
def test_a_traceback_shows_the_line_of_the_user(full_graph, first):
    @jt.to_static(full_graph=full_graph)
    def mismatched(x, always):
        if always or x.sum() > 0:
            return x + jt.ones(2)
        return x

    with pytest.raises(jt.ShapeError) as raised:
        mismatched(jt.array(first), first is DOWN)
    frames = traceback.extract_tb(raised.tb)
    assert (__file__, "return x + jt.ones(2)") in [(f.filename, f.line) for f in frames]


def test_functions_that_are_left_alone(monkeypatch):
    calls = []
    counted = jt.not_to_static(lambda x: calls.append(1) or x)
    converted = jt.to_static(lambda x: counted(x) * 2)
    assert [converted(jt.array(1.0)).item() for _ in range(2)] == [2, 2]
    assert (len(calls), converted.trace_count) == (2, 0)
    assert "not_to_static" in converted.explain()

    monkeypatch.setattr(directives.SWITCHES, "ignored", set())
    jt.ignore_module([statistics])
    assert jt.to_static(lambda x: x * statistics.stdev([1, 3, 5]), full_graph=True)(jt.ones(1)) == 2


def test_the_off_switch():
    converted = jt.to_static(noisy, full_graph=True)
    jt.jit.enable_to_static(False)
    try:
        assert converted(3) == 3
    finally:
        jt.jit.enable_to_static(True)


def test_the_unfused_back_end_compiles_nothing():
    with jt.flag_scope(device="cpu"):
        x, before = jt.array([[3.0, 4.0] * 11]), jt.stats()
        result = jt.to_static(limited, backend="unfused")(x, 5)
        assert result.numpy()[0, 0] == pytest.approx(3 / 11**0.5)
        assert (jt.stats() - before).launches == 0


def test_the_check_runs_both_ways_and_finds_a_difference(monkeypatch):
    total = jt.zeros(3)

    @jt.to_static(check=True)
    def step(x):
        total.assign(total + x + jt.rand(3) * statistics.fmean([0]))
        return x * 2

    monkeypatch.setattr(directives.SWITCHES, "ignored", {"statistics."})
    for _ in range(2):
        step(jt.array(UP))
    assert total.tolist() == [2, 4, 6]
    monkeypatch.setattr(statistics, "fsum", lambda _: 5)  # which the capture was told not to see
    with pytest.raises(jt.ConversionError, match="differs: total is"):
        step(jt.array(UP))


def test_the_code_and_the_times():
    converted = jt.to_static(limited)
    assert "norm > limit" in converted.code
    converted(jt.array(UP))
    assert re.search(r"def limited.*= sqrt\(.*\n    if n\d+:\n.*else:", converted.code, re.DOTALL)
    assert converted.conversion_seconds > 0
    assert converted.compile_seconds > 0


@pytest.mark.parametrize("full_graph", [False, True])
def test_the_cache_is_bounded_and_warns(full_graph):
    converted = jt.to_static(lambda x, label: x * len(label), full_graph=full_graph)
    with pytest.warns(jt.jit.RetraceWarning, match="label is no longer 'aaa") as warned:
        results = [converted(jt.ones(1), "a" * n).item() for n in range(40)]
    assert (results, len(warned), warned[0].filename) == ([*range(40)], 1, __file__)
    assert len(converted._entries) == function.MAX_CAPTURES


def test_a_fallback_warns_once_and_then_tests_few_guards(monkeypatch):
    converted = jt.to_static(lambda x, is_loud: (is_loud and print(end="")) or x + 1)
    with pytest.warns(jt.jit.FallbackWarning, match="because it calls print, at .*py:") as warned:
        results = [converted(jt.ones(1 + n % 2), True).sum().item() for n in range(20)]
    assert (results, len(warned), warned[0].filename) == ([2, 4] * 10, 1, __file__)
    tested, replayed = [], converted._replayed
    monkeypatch.setattr(converted, "_replayed", lambda *args: tested.append(1) or replayed(*args))
    for _ in range(2 * function.RECHECK_EVERY):
        converted(jt.ones(1), True)
    assert (len(tested), converted.fallback_count) == (2, 52)
    for _ in range(function.RECHECK_EVERY):
        converted(jt.ones(1), False)
    assert converted.trace_count == 1


def test_a_loop_of_replays_keeps_nothing():
    converted, x = jt.to_static(lambda x: x + 1), jt.zeros(1).stop_grad()
    for _ in range(3 * BUDGET):
        x = converted(x)
    assert x.item() == 3 * BUDGET
    assert len(LIVE_TENSORS.recent) <= 2 * BUDGET + 1


def test_threads_share_a_function():
    converted = jt.to_static(limited)

    def run(n):
        return (converted if n % 2 else limited)(jt.array([float(n)]), 9.0).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(40))) == pytest.approx([min(n, 9) for n in range(40)])


def test_a_step_becomes_a_cuda_graph(emulated_gpu):
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimiser, x = nn.Adam(net.parameters(), 0.02), normal(6, 4)

    @jt.to_static(full_graph=True)
    def step(x):
        optimiser.step(loss := (net(x) - 1).sqr().mean())
        return loss

    losses = [step(x).item() for _ in range(8)]
    before = emulated_gpu.calls.copy()
    losses += [step(x).item() for _ in range(4)]
    made = emulated_gpu.calls - before
    assert (made["cuGraphLaunch"], made["cuLaunchKernel"], step.trace_count) == (4, 0, 1)
    assert losses[-1] < losses[0] / 2


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/static.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    Path("examples.py").write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)))
    assert runpy.run_path("examples.py")["step"].trace_count == 1
