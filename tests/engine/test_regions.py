"""Loops and changing graphs run as regions: right results, and planning that does not grow."""

import signal
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from fuzzing.setups import force_regions
from numpy.testing import assert_allclose, assert_array_equal
from processes import run
from random_programs import compare_with_reference

import jitloom as jt
from jitloom._engine.runtime import flush
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom._engine.runtime.flush import clear_plans


@pytest.fixture(autouse=True)
def no_history():
    jt.sync_all()
    clear_plans()
    yield
    clear_plans()


def spent(function, *args):
    """How many plans are made, and how many are run."""
    before, runs = jt.stats(), []
    OBSERVERS.of_runs.append(lambda _: runs.append(1) or nullcontext())
    try:
        function(*args)
    finally:
        OBSERVERS.of_runs.pop()
    return SimpleNamespace(plans=(jt.stats() - before).plans, runs=len(runs))


def recurrence(xs, w):
    h, outputs = jt.zeros(3), []
    for t in range(xs.shape[0]):
        h = (h * w + xs[t]).tanh()
        outputs.append(h * 2)
    return jt.stack(outputs)


def by_numpy(xs, w):
    """The outputs, and the gradients of their sum."""
    hs = [np.zeros(3)]
    for x in xs:
        hs.append(np.tanh(hs[-1] * w + x))
    dxs, dw, dh = np.zeros_like(xs), np.zeros(3), 0
    for t in reversed(range(len(xs))):
        dxs[t] = (dh + 2) * (1 - hs[t + 1] ** 2)
        dw, dh = dw + dxs[t] * hs[t], dxs[t] * w
    return 2 * np.array(hs[1:]), dxs, dw


def train(length):
    arrays = np.random.default_rng(length).standard_normal((length, 3)), np.array([0.5, -0.3, 0.8])
    xs, w = (jt.array(each, "float32") for each in arrays)
    outputs = recurrence(xs, w)
    results = outputs, *jt.grad(outputs.sum(), [xs, w], retain_graph=False)
    jt.sync(results)
    for found, expected in zip(results, by_numpy(*arrays), strict=True):
        assert_allclose(found.numpy(), expected, rtol=2e-4, atol=1e-4)


def test_a_loop_plans_nothing_for_a_new_trip_count(device):
    for length in (60, 77, 66, 71, 80, 73):
        train(length)
    assert [spent(train, length).plans for length in (61, 150, 333)] == [0, 0, 0]


def test_a_long_loop_plans_no_more_than_a_short_one(monkeypatch):
    monkeypatch.setattr(jt.flags, "device", "reference")
    planned = []
    subgraph = flush.Subgraph._call_graph

    def counting(self, vector):
        graph = subgraph(self, vector)
        planned[-1] += len(graph.calls)
        return graph

    monkeypatch.setattr(flush.Subgraph, "_call_graph", counting)
    for length in (100, 2000):
        clear_plans()
        planned.append(0)
        train(length)
    assert planned[0] < 200
    assert planned[1] < 3 * planned[0]


def iterate(rounds):
    with jt.no_grad():
        x = jt.array([0.5, 0.25])
        for _ in range(rounds):
            x = (x * 3.7 * (1 - x)).abs().sqrt() * 0.9
        x.sync()


def test_a_loop_that_repeats_earns_one_plan():
    runs = [spent(iterate, 50).runs for _ in range(3)]
    assert runs[0] >= 50
    assert runs[1:] == [1, 1]


def test_a_flush_counts_once_however_it_is_cut():
    before = jt.stats()
    assert spent(iterate, 50).runs > 1
    assert (jt.stats() - before).flushes == 1


CHANGING_LOOP = """
import hashlib, numpy as np, jitloom as jt
rng, digest = np.random.default_rng(0), hashlib.sha256()
w = jt.array(rng.standard_normal((96, 96)) / 10)
for rounds in (70, 83, 75, 91):
    h = jt.array(rng.standard_normal((rounds + 200, 96)))
    for _ in range(rounds):
        h = (h @ w - h.mean(0)).tanh()
    digest.update(jt.grad(h.sum(), w, retain_graph=False).numpy().tobytes())
print(digest.hexdigest(), jt.stats().plans + jt.stats().compiles > 0)
"""


def test_a_changing_loop_gives_the_same_bits_on_any_threads_from_any_cache(tmp_path):
    cold, warm, threaded = (
        run(CHANGING_LOOP, JITLOOM_CACHE=tmp_path, OMP_NUM_THREADS=n).split() for n in (1, 1, 3)
    )
    assert cold[0] == warm[0] == threaded[0]
    assert (cold[1], warm[1]) == ("True", "False")


def test_a_short_loop_is_cut_once_its_count_keeps_changing():
    runs = [spent(iterate, rounds).runs for rounds in (10, 11, 12)]
    assert runs[:2] == [1, 1]
    assert runs[2] >= 12
    assert [spent(iterate, rounds).plans for rounds in (13, 7, 30)] == [0, 0, 0]


def test_random_branches_stop_planning(rng):
    def walk():
        x, expected = jt.array([1.0, 2.0]), np.array([1.0, 2.0])
        for is_left in rng.random(40) < 0.5:
            x = (x.sin() * 2 if is_left else x.cos() + 1) * 0.5 + 0.1
            expected = (np.sin(expected) * 2 if is_left else np.cos(expected) + 1) * 0.5 + 0.1
        assert_allclose(x.numpy(), expected, rtol=1e-4)

    for _ in range(8):
        walk()
    assert sum(spent(walk).plans for _ in range(10)) == 0


def test_a_recursion_over_random_trees_stops_planning(rng, monkeypatch):
    monkeypatch.setattr(jt.flags, "device", "reference")
    rows = rng.standard_normal((30, 3))
    table = jt.array(rows)

    def tree(leaves):
        """Its value, the same by NumPy, and the derivative by each row."""
        if leaves == 1:
            row = int(rng.integers(30))
            return table[row], rows[row], np.eye(30)[row, :, None]
        split = int(rng.integers(1, leaves))
        (a, x, dx), (b, y, dy) = tree(split), tree(leaves - split)
        z = np.tanh(x - y / 2)
        return (a - b / 2).tanh(), z, (dx - dy / 2) * (1 - z**2)

    def step():
        found, expected, derivative = tree(40)
        grad = jt.grad(found.sum(), table, retain_graph=False)
        jt.sync([found, grad])
        assert_allclose(found.numpy(), expected, atol=1e-5)
        assert_allclose(grad.numpy(), derivative, atol=1e-5)

    for _ in range(15):
        step()
    assert sum(spent(step).plans for _ in range(15)) <= 10


def test_sizes_that_changed_among_regions_are_symbols_in_the_first_whole_plan(monkeypatch):
    monkeypatch.setattr(jt.flags, "device", "reference")

    def step(size, rounds=10):
        with jt.no_grad():
            x = jt.array(np.ones(size))
            for _ in range(rounds):
                x = (x * 0.5).sin() + 1
            x.sync()

    for rounds in (11, 12):
        step(5, rounds)
    runs = [spent(step, size) for size in range(5, 15)]
    assert runs[0].runs > runs[-1].runs == 1
    assert sum(each.plans for each in runs if each.runs == 1) == 1


def test_a_bad_index_in_a_late_round_loses_nothing(device):
    with jt.no_grad():
        table, at, total = jt.array(np.arange(70.0), "float32"), jt.array([0]), jt.zeros(1)
        totals = []
        for _ in range(100):
            at = at + 1
            total = (total + table[at] * 2 - 1).abs()
            totals.append(total)
        with pytest.raises(IndexError, match="70 is out of range"):
            total.sync()
        assert totals[68].item() == 69**2
        assert_array_equal(table.numpy(), np.arange(70.0))


def test_a_handler_may_compute_between_two_regions(monkeypatch):
    with jt.no_grad():
        start = np.arange(6, dtype="float32").reshape(2, 3)
        x = jt.array(start)
        for _ in range(100):
            x = ((x.transpose() + 1).abs() * 1.0).abs()
    seen, runs = [], []

    def interrupting(each):
        runs.append(each)
        if len(runs) == 5:
            signal.raise_signal(signal.SIGUSR1)
        return jt.no_grad()

    monkeypatch.setattr(OBSERVERS, "of_runs", [interrupting])
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append((len(runs), x.numpy())))
    try:
        assert_array_equal(x.numpy(), start + 100)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen[0][0] == 5
    assert_array_equal(seen[0][1], start + 100)


def test_the_rounds_of_a_loop_reuse_their_memory():
    with jt.no_grad():
        x = jt.zeros(1 << 18).sync()
        pool = x._stored.device.pool
        pool.peak_bytes = before = pool.used_bytes
        for _ in range(100):
            x = (x.flip(0) + 1).abs().flip(0) * 1.0 + x.mean() * 0
        assert x[0].item() == 100
    assert pool.peak_bytes - before < 8 << 20


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool"])
@pytest.mark.parametrize("axis", [0, -1])
def test_joining_many_parts_keeps_every_bit(dtype, axis, rng):
    special = np.array([-0.0, 0.0, np.inf, 1e-39, -3.0, 1.0] if "float" in dtype else [0, 1, 1])
    parts = [jt.array(rng.choice(special, (2, 3))).cast(dtype) for _ in range(14)]
    ragged = [jt.array(rng.choice(special, (n % 3, n % 3))).cast(dtype) for n in range(70)]
    ragged = [each.flatten() if each.numel() else jt.zeros(0, dtype) for each in ragged]
    for ours, theirs, given in (
        (jt.stack, np.stack, parts),
        (jt.concat, np.concatenate, parts),
        (jt.concat, np.concatenate, ragged),
    ):
        found, expected = ours(given, axis).numpy(), theirs([x.numpy() for x in given], axis)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()


def test_many_parts_that_do_not_fit_are_refused():
    with pytest.raises(jt.ShapeError, match="concat needs shapes"):
        jt.concat([jt.zeros((2, 3))] * 70 + [jt.zeros((2, 4))])


@pytest.mark.parametrize("seed", range(2000, 2012))
def test_any_cut_gives_the_whole_plans_result(seed, monkeypatch):
    force_regions(monkeypatch.setattr)
    compare_with_reference("cpu", seed)


def attend(join, w, rounds):
    history = [jt.ones(2, 3)]
    for _ in range(rounds):
        memory = join(history, 1).reshape(2, -1, 3)
        history.append((memory.sqr().mean(1) * w).sin())
    return history[-1]


@pytest.mark.parametrize("join", [jt.stack, jt.concat])
def test_a_list_that_is_joined_in_each_round_plans_nothing_for_more_rounds(join):
    def train(rounds):
        w = jt.array([0.5, 1.5, 2.5])
        gradient = jt.grad(attend(join, w, rounds), w).numpy()
        history, slopes = [np.ones(3)], [np.zeros(3)]
        for _ in range(rounds):
            mean = np.square(history).mean(0)
            slope = 2 * np.multiply(history, slopes).mean(0)
            history.append(np.sin(mean * w.numpy()))
            slopes.append(np.cos(mean * w.numpy()) * (mean + slope * w.numpy()))
        assert_allclose(gradient, 2 * slopes[-1], rtol=1e-4, atol=1e-6)

    for rounds in (30, 41, 22, 35):
        train(rounds)
    assert spent(train, 53).plans == 0


def test_a_growing_join_shares_neither_writes_nor_gradients():
    parts, joins = [], []
    for n in range(6):
        parts.append(jt.full([2], float(n)))
        if n == 4:
            parts[1][0] = 9
        joins.append(jt.stack(parts))
        joins[-1][0, 1] = -1 if n == 2 else 0
    assert_array_equal(joins[-1].numpy(), [[0, 0], [9, 1], [2, 2], [3, 3], [4, 4], [5, 5]])
    parts, joins = [], []
    for n in range(5):
        parts.append(jt.full([2], float(n)))
        joins.append(jt.stack(parts))
    third, first = jt.grad(sum(each.sum() for each in joins), [joins[2], parts[0]])
    assert_array_equal(third.numpy(), np.ones((3, 2)))
    assert_array_equal(first.numpy(), [5, 5])
