"""Whole training steps on the emulated GPU, through the driver, cuBLAS and cuDNN."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends.cuda import cublas, cudnn
from jitloom._engine.runtime.flush import clear_plans

STEPS = 10


def cnn():
    model = nn.Sequential(
        nn.Conv(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm(8),
        nn.Tanh(),
        nn.Conv(8, 12, 3, stride=2, padding=1),
        nn.Tanh(),
        nn.Pool(2, op="mean"),
        nn.Flatten(),
        nn.Linear(48, 5),
    )
    return model, lambda rng: (rng.standard_normal((6, 3, 8, 8)), rng.integers(0, 5, 6))


def gpt():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])
        module = importlib.import_module("benchmarks.in_jitloom.transformers")
        size = importlib.import_module("benchmarks.workload").Size
    model = module.GPT(size(vocabulary=20, length=8, width=16, heads=2, layers=1))
    return model, lambda rng: (rng.integers(0, 20, (3, 8)), rng.integers(0, 20, 24))


class Training:
    """SGD with momentum on fresh batches, at a learning rate that falls with each step."""

    def __init__(self, make):
        jt.seed(1)
        self.model, self.draw = make()
        jt.sync(self.model.parameters())
        self.optimizer = nn.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.rng, self.steps, self.losses = np.random.default_rng(0), 0, []

    def attempt(self, inputs, labels):
        loss = nn.cross_entropy_loss(self.model(jt.array(inputs)), jt.array(labels))
        self.optimizer.step(loss)
        return loss

    def run(self, steps=STEPS):
        """It reads no loss, so the host runs ahead of the GPU."""
        for _ in range(steps):
            self.steps += 1
            self.optimizer.lr = 0.1 / self.steps
            jt.fetch(self.attempt(*self.draw(self.rng)), self.losses.append)
        return self

    def weights(self):
        return [each.numpy() for each in self.model.parameters() if not each.is_stop_grad()]

    def outcome(self):
        jt.sync_all(True)
        state = [each.numpy().ravel() for each in self.model.parameters()]
        return np.concatenate([*self.losses, *state]).astype(np.float64)


def on_reference(make, steps=STEPS):
    with jt.flag_scope(device="reference"):
        return Training(make).run(steps).outcome()


def assert_close(got, want, tolerance=1e-4):
    assert np.isfinite(want).all()
    assert_allclose(got, want, tolerance, tolerance)


@pytest.mark.parametrize("make", [cnn, gpt])
def test_training_matches_the_reference(make, emulated_gpu):
    assert_close(Training(make).run().outcome(), on_reference(make))
    assert emulated_gpu.calls["cublasGemmStridedBatchedEx"]


@pytest.mark.parametrize("make", [cnn, gpt])
def test_a_steady_step_is_replayed_as_graphs(make, emulated_gpu):
    training, calls = Training(make).run(2 * STEPS), emulated_gpu.calls
    before = calls.copy()
    training.run()
    during = calls - before
    assert during["cuGraphLaunch"] >= STEPS
    assert during["cuMemcpyDtoHAsync"] == STEPS  # the losses, and no report of a check
    assert not during["cuLaunchKernel"] + during["cuGraphInstantiate"] + during["cuMemAlloc"]
    assert_close(training.outcome(), on_reference(make, 3 * STEPS))


def test_loops_and_host_code_are_replayed_in_pieces(emulated_gpu):
    """One loop has a step that no graph can hold, and the other is captured whole."""
    source = "for (int i = 0; i < in0_shape0; i++) @out(i) = 2 * @in0(i);"

    def doubled(x):
        return jt.code(x.shape, x.dtype, [x], cpu_src=source)

    def program(n):
        xs = jt.array(np.arange(12.0).reshape(4, 3) / n)
        _, ys = jt.scan(lambda h, x: ((h + x).sin(), h), doubled(xs[0].cos()), xs)
        last, _ = jt.scan(lambda h, y: (doubled(h + y).sin(), None), xs[1], ys.cumsum(0))
        return doubled(last.cumsum(0)).exp().numpy()

    with jt.flag_scope(device="reference"):
        expected = [program(n) for n in range(1, 9)]
    assert_close([program(n) for n in range(1, 9)], expected)
    assert emulated_gpu.calls["cuGraphLaunch"] > 8


def test_convolutions_take_direct_deterministic_algorithms(emulated_gpu):
    Training(cnn).run(1)
    passes = ("Forward", "BackwardData", "BackwardFilter")
    assert emulated_gpu.cudnn.algorithms_run == {(each, "direct") for each in passes}


@pytest.mark.parametrize("make", [cnn, gpt])
def test_training_with_tf32(make, emulated_gpu):
    with jt.flag_scope(cuda_allow_tf32=1):
        assert_close(Training(make).run().outcome(), on_reference(make), 5e-3)


@pytest.mark.parametrize("op", [jt.matmul, nn.conv2d])
def test_factors_are_rounded_only_while_tf32_is_allowed(op, emulated_gpu):
    x, ones = (jt.array(np.full((4, 4, 4, 4), n, np.float32)) for n in (1 + 2**-13, 1))
    weight = ones[:, :, :2, :2].sync() if op is nn.conv2d else ones
    terms = 16 if op is nn.conv2d else 4
    for allowed, each in ((0, 1 + 2**-13), (1, 1), (0, 1 + 2**-13)):
        with jt.flag_scope(cuda_allow_tf32=allowed):
            assert_array_equal(op(x, weight).numpy(), terms * each)


@pytest.mark.parametrize(("make", "dtype"), [(cnn, "float16"), (gpt, "bfloat16")])
def test_training_with_mixed_precision(make, dtype, emulated_gpu):
    with jt.flag_scope(amp_dtype=dtype, amp_level=5):
        assert_close(Training(make).run(4).outcome(), on_reference(make, 4), 3e-2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_bias_leaves_16_bit_factors_on_tensor_cores(dtype, emulated_gpu, monkeypatch):
    given = []
    for module, name, field in (
        (cudnn, "Convolution", "dtype"),
        (cublas, "Gemm", "operand_type"),
    ):
        make = getattr(module, name)
        monkeypatch.setattr(module, name, partial(noting, given, make, field))
    clear_plans()
    x, weight, bias = (jt.ones(shape, dtype).sync() for shape in ([2, 8, 9, 9], [8, 8, 3, 3], [8]))
    assert nn.conv2d(x, weight, bias).max().item() == 73
    assert nn.conv_transpose2d(x, weight, bias).max().item() == 73
    assert nn.linear(x, x[0, 0, :8].sync(), bias).max().item() == 10
    jt.sync(jt.grad(nn.relu(nn.conv2d(x, weight, bias)), [x, weight]))
    assert given == [dtype] * 6


def noting(given, make, field, *args, **keywords):
    routine = make(*args, **keywords)
    given.append(getattr(routine, field).name)
    return routine


@pytest.mark.parametrize("good_steps", [0, 1, STEPS], ids=["first", "launched", "replayed"])
def test_a_bad_label_raises_from_its_own_step_and_changes_no_weight(good_steps, emulated_gpu):
    training = Training(gpt).run(good_steps)
    before = training.weights()
    tokens, labels = training.draw(np.random.default_rng(5))
    labels[7] = 20
    with pytest.raises(IndexError, match=r"20 is out of range for size 20, at .*test_training.py"):
        training.attempt(tokens, labels)
    for weight, old in zip(training.weights(), before, strict=True):
        assert_array_equal(weight, old)
    assert_close(training.run(2).outcome(), on_reference(gpt, good_steps + 2))


def test_a_step_that_runs_out_of_memory_can_be_taken_again(emulated_gpu):
    training, heap = Training(gpt).run(3), emulated_gpu.memory
    jt.gc()
    limit, heap.limit = heap.limit, heap.used + 4096  # room for the batch, but not for the step
    with pytest.raises(MemoryError, match="cannot allocate"):
        training.attempt(*training.draw(np.random.default_rng(5)))
    heap.limit = limit
    assert_close(training.run(3).outcome(), on_reference(gpt, 6))


def test_graphs_survive_the_emptying_of_the_cache(emulated_gpu):
    training = Training(cnn).run()
    jt.gc()
    assert_close(training.run().outcome(), on_reference(cnn, 2 * STEPS))


def test_each_step_may_come_from_a_new_thread(emulated_gpu):
    def on_a_new_thread(work, *arguments):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work, *arguments).result()

    training = Training(cnn)
    for _ in range(STEPS):
        on_a_new_thread(training.run, 1)
    assert_close(on_a_new_thread(training.outcome), on_reference(cnn))


def test_the_profiler_times_each_kernel_of_a_replayed_step(emulated_gpu):
    training = Training(cnn).run()
    launches = jt.stats().launches
    with jt.profile_scope():
        training.run(1)
    assert emulated_gpu.calls["cuEventElapsedTime"] >= jt.stats().launches - launches > 0
    assert_close(training.run(1).outcome(), on_reference(cnn, STEPS + 2))
