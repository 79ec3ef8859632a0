"""After the first few, new sizes and numbers cost no trace, plan or compile."""

import itertools

import numpy as np
import pytest

import jitloom as jt
from jitloom import nn, torch
from jitloom._engine.backends.cpu.toolchain import CBuilder
from jitloom._engine.runtime.flush import clear_plans


def assert_settles(work, early, later):
    for argument in early:
        work(argument)
    before = jt.stats()
    for argument in later:
        work(argument)
    spent = jt.stats() - before
    assert (spent.traces, spent.plans, spent.compiles) == (0, 0, 0)
    assert spent.launches > 0


def test_new_numbers(device):
    data = np.arange(1, 13, dtype=np.float32)
    x = jt.array(data)

    def work(scale):
        np.testing.assert_array_equal((x * scale + 1).numpy(), data * np.float32(scale) + 1)

    assert_settles(work, [0.5], [0.0, 1.0, -3.25, 1e30, float("inf")])


def test_new_extents(rng, device):
    def work(shape):
        data = rng.standard_normal(shape).astype(np.float32)
        got = (nn.softmax(jt.array(data), 1) * 2).mean(0).numpy()
        want = np.exp(data) / np.exp(data).sum(1, keepdims=True)
        np.testing.assert_allclose(got, 2 * want.mean(0), rtol=1e-4)

    later = [(2, 2), (3, 1000), (700, 5), (64, 64), (13, 13), (3000, 33)]
    assert_settles(work, [(4, 5), (6, 7), (9, 3)], later)


def test_new_offsets_in_an_index_string(device):
    x = jt.index([50], 0)

    def work(start):
        assert x.reindex([3], [f"i0+{start}"]).tolist() == [start, start + 1, start + 2]

    assert_settles(work, [2, 3, 4], range(5, 47))


def test_new_batch_and_image_sizes_in_training(rng, device):
    model = nn.Sequential(
        nn.Conv(3, 8, 3, padding=1),
        nn.BatchNorm(8),
        nn.ReLU(),
        nn.Pool(2),
        nn.Conv(8, 8, 3, stride=2, padding=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )
    optimizer = nn.Adam(model.parameters(), 1e-3)

    def work(sizes):
        batch, side = sizes
        optimizer.lr *= 0.9
        logits = model(jt.array(rng.standard_normal((batch, 3, side, side))))
        optimizer.step(nn.cross_entropy_loss(logits, jt.array(rng.integers(0, 5, batch))))

    early = [(4, 12), (4, 12), (6, 16), (5, 14), (7, 19)]
    assert_settles(work, early, [(2, 20), (9, 13), (16, 16), (3, 31), (8, 18)])


def test_decoding_with_a_concatenated_cache(rng, device):
    keys = rng.standard_normal((40, 4, 1, 16)).astype(np.float32)
    cache = jt.array(keys[0])

    def work(step):
        nonlocal cache
        query = jt.array(keys[step])
        cache = jt.concat([cache, query], 1)
        got = (nn.softmax(query @ cache.transpose(1, 2), -1) @ cache).numpy()
        past = keys[: step + 1, :, 0].transpose(1, 0, 2)
        weights = np.exp(keys[step] @ past.transpose(0, 2, 1))
        np.testing.assert_allclose(got, weights / weights.sum(-1, keepdims=True) @ past, 1e-4, 1e-5)

    assert_settles(work, range(1, 7), range(7, 40))


@pytest.mark.parametrize("no_grad", [0, 1])
def test_a_slice_is_written_into_a_cache_in_place(no_grad, device):
    with jt.flag_scope(no_grad=no_grad):
        cache = jt.zeros(4, 256, 16).sync()
        address = cache._stored.memory.address

        def work(step):
            cache[:, step : step + 1] = jt.array(np.full((4, 1, 16), step, np.float32))
            assert cache[:, : step + 1].sum().item() == 64 * sum(range(step + 1))

        assert_settles(work, range(7), range(7, 40))
    assert cache._stored.memory.address == address


def test_a_failed_guard_is_not_mistaken_for_a_hit(device):
    """The two extents agree at first, and the op must notice when they stop."""
    for n in (3, 4, 5):
        assert (jt.ones(n) + jt.ones(n)).sum().item() == 2 * n
    assert (jt.ones(6) + jt.ones(1)).sum().item() == 12
    with np.testing.assert_raises(jt.ShapeError):
        jt.ones(6) + jt.ones(7)


def test_a_hand_written_update_that_is_read_a_step_late(rng, device):
    """By the time that the loss is read, no Var holds the parameters that it was computed from."""
    model = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
    x, losses = jt.array(rng.standard_normal((16, 3))).stop_grad(), []

    def work(_):
        loss = model(x).sqr().mean()
        parameters = model.parameters()
        for parameter, grad in zip(parameters, jt.grad(loss, parameters), strict=True):
            parameter -= grad * 0.05
        losses.append(loss.item())

    assert_settles(work, range(10), range(30))
    assert (np.diff(losses) < 0).all()


def test_running_statistics_that_nobody_reads_do_not_lengthen_each_graph(device):
    norm, x = nn.BatchNorm(3), jt.array(np.arange(12.0).reshape(4, 3))
    for step in range(6):
        if step == 2:
            plans = jt.stats().plans
        norm(x).sqr().sum().item()
    assert jt.stats().plans == plans
    expected = np.array([4.5, 5.5, 6.5]) * (1 - 0.9**6)
    np.testing.assert_allclose(norm.running_mean.numpy(), expected, rtol=1e-5)


def jittor_training(rng):
    layers = [(nn.Linear(6, 6), nn.BatchNorm(6), nn.ReLU()) for _ in range(3)]
    model = nn.Sequential(*itertools.chain(*layers))
    optimizer = nn.Adam(model.parameters(), 1e-3)
    return lambda: optimizer.step(model(jt.array(rng.standard_normal((8, 6)))).sqr().mean())


def pytorch_training(rng):
    layers = [(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6), torch.nn.ReLU()) for _ in range(3)]
    model = torch.nn.Sequential(*itertools.chain(*layers))
    model.register_buffer("positions", torch.arange(6).expand(1, -1))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        (model(torch.randn(8, 6)) * model.positions).square().mean().backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("training", [jittor_training, pytorch_training])
def test_initialisers_do_not_make_the_first_step_a_graph_of_its_own(training, rng):
    with jt.flag_scope(device="reference"):
        step = training(rng)
        step()
        before = jt.stats()
        step()
    spent = jt.stats() - before
    assert (spent.plans, spent.flushes) == (0, 1)


def test_the_regions_of_a_new_graph_share_a_run_of_the_compiler(monkeypatch):
    builds, build = [], CBuilder.build
    monkeypatch.setattr(CBuilder, "build", lambda *args: builds.append({*args[1]}) or build(*args))
    clear_plans()
    x = jt.array(np.ones(5))
    for _ in range(300):
        x = x.sin().cumsum(0).cos()
    before = jt.stats()
    x.sqr().sum().sync()
    assert (jt.stats() - before).plans > 1
    assert builds[0] == set.union(*builds)
