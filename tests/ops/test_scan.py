"""`scan` against the Python loop that it stands for."""

from functools import partial

import numpy as np
import pytest
from fuzzing.loops import TRANSFORMS, RandomLoop, check, leaves, normal, with_gradients

import jitloom as jt
from jitloom import nn
from jitloom._engine.compiler.loop_passes.rounds import Fork


@pytest.mark.parametrize("seed", range(4, 9))
def test_random_loops_on_the_reference_device(seed):
    with jt.flag_scope(device="reference"):
        loop = RandomLoop(seed)
        check(lambda scan: loop(scan, *loop.inputs), loop.inputs, order=2)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("seed", range(2))
def test_random_loops_under_transforms(seed, transform):
    with jt.flag_scope(device="reference"):
        loop = RandomLoop(seed)
        check(partial(transform, loop), loop.inputs)


@pytest.mark.parametrize("seed", [100, 208, 234])  # the last two nest loops
def test_random_loops(seed, device):
    loop = RandomLoop(seed, "float32")
    check(lambda scan: loop(scan, *loop.inputs), loop.inputs, tolerance=2e-4)


def test_a_loop_with_a_check_and_unaligned_slices_on_a_gpu(emulated_gpu, rng):
    table, init, xs = normal(rng, 4, 6, dtype="float32"), jt.ones(6), jt.array([3, 0, 2, 1, 1])

    def program(scan):
        return scan(lambda h, n: ((h * table[n][0]).tanh(), h.sum()), init, xs, None, True)

    for _ in range(3):  # the last runs as a CUDA graph
        check(program, [table, init], tolerance=1e-5)
    with pytest.raises(IndexError, match="index 4 is out of range"):
        jt.scan(lambda n, _: (n + 1, table[n]), jt.array([0]), length=6)[1].sync()


@pytest.fixture
def _reference():
    with jt.flag_scope(device="reference"):
        yield


on_reference = pytest.mark.usefixtures("_reference")


@on_reference
def test_a_module_gets_its_gradients(rng):
    cell, xs = nn.LSTMCell(3, 4), normal(rng, 5, 2, 3, dtype="float32")

    def fn(state, x):
        state = cell(x, state)
        return state, state[0]

    init = jt.zeros(2, 4), jt.zeros(2, 4)
    check(lambda scan: scan(fn, init, xs), [xs, *cell.parameters()], tolerance=1e-5)


@on_reference
def test_a_round_may_take_a_gradient(rng):
    stiffness, start = normal(rng, 3), normal(rng, 3)

    def leapfrog(state, _):
        q, p = state
        p = p - 0.1 * jt.grad((stiffness * q**4).sum(), q)
        return (q + 0.1 * p, p), None

    check(lambda scan: scan(leapfrog, (start, start * 0), None, 4), [stiffness, start], order=2)


@on_reference
def test_gradients_stop_where_they_do_in_a_python_loop(rng):
    weight, start = normal(rng, 3), normal(rng, 3)

    def fn(state, _):
        h, root = state
        with jt.no_grad():
            scale = (h * weight).abs()
        stopped = h.sin()
        h = h * scale + stopped * weight + weight.detach() * h
        stopped.stop_grad()
        return (h, root.sqrt()), h.detach()

    def program(scan):
        (h, _), ys = scan(fn, (start, start * 0), None, 3)
        return h, ys  # the slope of the other carry is infinite

    check(program, [weight, start])


@on_reference
def test_numbers_and_arrays_are_leaves_and_no_rounds_give_the_start():
    total, sums = jt.scan(lambda total, x: (total + x, total), 1.0, np.float32([1, 2, 3]))
    assert (total.tolist(), sums.tolist()) == ([7], [[1], [2], [4]])
    last, ys = jt.scan(lambda h, x: (h + x, {"y": h}), jt.ones(2), jt.ones(0, 2))
    assert (last.tolist(), ys["y"].shape) == ([1, 1], [0, 2])


def kernels(count):
    weight = jt.rand(40, 40).sync()
    last, _ = jt.scan(
        lambda h, x: ((h @ weight + x @ weight).tanh(), None),
        jt.rand(5, 40).sync(),
        jt.rand(count, 5, 40).sync(),
    )
    return jt.explain(jt.grad(last, weight), device="cpu").kernels


def test_a_plan_does_not_grow_with_the_rounds():
    assert max(len(kernels(count)) for count in (100, 10_000)) < 16


def test_rounds_multiply_only_what_they_carry():
    inside, calls = False, []
    for kernel in kernels(12):
        name = type(kernel.library_call).__name__
        inside ^= name == "LoopMarker"
        calls += [name] * (inside and name in ("Gemm", "PackRhs"))
    assert calls == ["Gemm", "Gemm"]


def test_new_lengths_need_no_plan(device):
    def total(count):
        before = jt.stats()
        assert jt.scan(lambda n, x: (n + x, None), 0, np.arange(count))[0].item() == sum(
            range(count)
        )
        return (jt.stats() - before).plans

    assert [total(count) for count in (4, 5, 6, 1001)][2:] == [0, 0]


def test_a_failed_check_in_a_later_round_is_raised(device):
    table = jt.rand(4, 2)
    with pytest.raises(IndexError, match="index 4 is out of range"):
        jt.scan(lambda n, _: (n + 1, table[n]), 0, length=9)[1].sync()


class Doubled(jt.Function):
    def execute(self, x):
        return 2 * x

    def grad(self, grad):
        return 2 * grad


def hooked(h, x):
    h = h * 2
    h.register_hook(lambda grad: grad)
    return h, None


BAD_ROUNDS = [
    (lambda h, x: (jt.concat([h, x]), None), jt.ShapeError, r"float32\[2\] into a float32\[4\]"),
    (lambda h, x: (h > 0, None), jt.DTypeError, "into a bool"),
    (lambda h, x: ((h, x), None), jt.ShapeError, "one array into a sequence of 2"),
    (lambda h, x: h, TypeError, "a pair"),
    (lambda h, x: (h, "text"), TypeError, "str"),
    (lambda h, x: (h * x.sum().item(), None), jt.JitloomError, "reads the elements"),
    (lambda h, x: (h if h.sum() > 0 else x, None), jt.JitloomError, "reads the elements"),
    (lambda h, x: (h[h > 0], None), jt.JitloomError, "scan cannot record"),
    (lambda h, x: (Doubled.apply(h), None), jt.GradientError, "written in Python"),
    (hooked, jt.GradientError, "hook"),
]


@pytest.mark.parametrize(("fn", "error", "message"), BAD_ROUNDS)
def test_a_round_that_cannot_be_recorded_is_refused(fn, error, message):
    with pytest.raises(error, match=message):
        jt.scan(fn, jt.ones(2), jt.ones(3, 2))


@pytest.mark.parametrize(
    ("xs", "length", "error", "message"),
    [
        (None, None, TypeError, "xs or a length"),
        (None, 2.0, TypeError, "integer"),
        (None, -1, jt.ShapeError, "length of -1"),
        ([np.ones(3), np.ones(4)], None, jt.ShapeError, "one length"),
        (np.ones(3), 4, jt.ShapeError, "given length, 4"),
    ],
)
def test_bad_lengths_are_refused(xs, length, error, message):
    with pytest.raises(error, match=message):
        jt.scan(lambda h, x: (h, None), jt.ones(2), xs, length)


@on_reference
@pytest.mark.parametrize("convert", [lambda f: f, jt.to_static], ids=["plain", "converted"])
def test_a_write_to_an_array_from_outside_is_refused_before_it_happens(convert):
    norm, calls = nn.BatchNorm1d(2), jt.zeros(1)

    def counting(h, x):
        calls.assign(calls + 1)
        return h, None

    def own_copy(h, x):
        copy = calls.clone()
        copy += h
        return copy + 1, None

    run = convert(lambda fn: jt.scan(fn, jt.zeros(1), jt.rand(3, 4, 2))[0])
    for fn in (counting, lambda h, x: (h, norm(x))):
        with pytest.raises(jt.JitloomError, match="writes to an array from outside"):
            run(fn)
    assert (calls.tolist(), norm.running_mean.tolist()) == ([0], [0, 0])
    assert jt.scan(own_copy, jt.zeros(1), length=3)[0].item() == 3


@on_reference
def test_an_array_that_escapes_a_round_raises_only_when_it_is_read():
    seen = []
    last, _ = jt.scan(lambda h, _: (seen.append(h * 2) or h + 1, None), jt.ones(2), length=3)
    jt.sync_all()
    assert last.tolist() == [4, 4]
    with pytest.raises(jt.JitloomError, match="return it as an output"):
        seen[0].numpy()


class Recurrent(nn.Module):
    def __init__(self):
        self.cell, self.gru = nn.GRUCell(3, 4), nn.GRU(4, 2, bidirectional=True)

    def step(self, h, x):
        h = self.cell(x, nn.dropout(h, 0.25, is_train=True))
        return h, h * 2

    def execute(self, xs):
        _, ys = jt.scan(self.step, jt.zeros(xs.shape[1], 4), xs, reverse=True)
        return self.gru(ys)[0]


def check_like(model, other, rng, shapes):
    for shape in shapes:
        xs, found = normal(rng, *shape, 3, dtype="float32"), []
        for each in (model, other):
            jt.seed(2)
            found.append([*with_gradients(each(xs), [xs], 1), jt.rand(1)])
        for ours, theirs in zip(*found, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


@on_reference
def test_a_converted_loop_takes_any_length(rng):
    model = Recurrent()
    converted = jt.to_static(model.execute, full_graph=True)
    check_like(model, converted, rng, [(4, 2), (5, 3), (6, 4), (9, 2)])
    model.cell.weight_hh = model.cell.weight_hh * 2
    check_like(model, converted, rng, [(7, 5), (1, 2)])


@on_reference
def test_a_saved_loop_takes_any_length(rng, tmp_path):
    model = Recurrent()
    jt.jit.save(model, tmp_path / "model", input_spec=[jt.InputSpec([None, None, 3])])
    check_like(model, jt.jit.load(tmp_path / "model"), rng, [(6, 2), (1, 3)])


def of_separate_samples(scan, weight, context, init, xs, times):
    """Among its carries, slices and invariants, some have a row for each sample and some do not."""

    def fn(state, x):
        (h, clock), (x, t) = state, x
        h = (h @ weight + x * t + context * clock).tanh()
        return (nn.softmax(h, 1), clock * 0.5 + t), (h.sum(1), clock)

    return scan(fn, (init, jt.ones(1)), (xs, times), None, True)


def test_samples_that_never_meet_are_sharded(rng):
    def forks(fn, *inputs):
        report = jt.explain(*leaves(fn(jt.scan, *inputs)), device="cpu")
        return [
            each.library_call.shards
            for each in report.kernels
            if isinstance(each.library_call, Fork)
        ]

    for rows, shards in [(64, [4]), (10, [2]), (9, [])]:
        shapes = (20, 20), (rows, 20), (rows, 20), (3, rows, 20), (3,)
        inputs = [normal(rng, *shape, dtype="float32") for shape in shapes]
        assert forks(of_separate_samples, *inputs) == shards
        check(
            partial(lambda given, scan: of_separate_samples(scan, *given), inputs),
            inputs[:4],
            tolerance=1e-4,
        )
    assert not forks(lambda scan: scan(lambda h, _: (h - h.mean(0), None), jt.ones(64, 4), None, 3))


def test_a_failed_check_in_one_shard_is_raised():
    def fn(n, x):
        return n + 1, x * jt.array([1.0, 2.0])[n]

    with pytest.raises(IndexError, match="index 2 is out of range"):
        jt.scan(fn, 0, jt.ones(3, 16, 4))[1].sync()
