"""Forks, Python threads, and an error in one pending op while others wait."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from processes import run

import jitloom as jt
import jitloom.torch as torch
from jitloom import nn


@pytest.mark.parametrize(
    "meanwhile", ["pass", "threading.Thread(target=busy, daemon=True).start()"]
)
def test_a_forked_child_runs_threaded_kernels_and_what_was_pending(meanwhile):
    code = f"""
import os, threading, numpy as np, jitloom as jt
x = jt.array(np.ones(1 << 20, "f"))
(x * 2).sum().item()
def busy():
    while True:
        (x * 2).sum().item()
{meanwhile}
for _ in range(8):
    pending = (x * 3).sum()
    if not os.fork():
        os._exit(int((pending.item(), (x * 2).sum().item()) != (3 << 20, 2 << 20)))
    print(os.wait()[1], pending.item() == 3 << 20)"""
    assert set(run(code, OMP_NUM_THREADS=2).splitlines()) == {"0 True"}


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


def test_threads_train_their_own_models_as_they_would_alone(restless_threads):
    data = jt.array(np.linspace(-1, 1, 48, dtype="f").reshape(6, 8)).stop_grad()

    def train(number):
        weights = [jt.array(np.full((8, 8), 0.01 * number + n / 50, "f")) for n in range(2)]
        optimizer = nn.SGD(weights, 0.01, momentum=0.5)
        for _ in range(40):
            optimizer.step(((data @ weights[0]).tanh() @ weights[1] - data).sqr().mean())
            with jt.no_grad():
                assert (data @ weights[0]).is_stop_grad()
        return np.stack([weight.numpy() for weight in weights])

    with jt.flag_scope(device="reference"):
        alone = [train(number) for number in range(4)]
    np.testing.assert_allclose(list(restless_threads.map(train, range(4))), alone, atol=1e-5)


def test_threads_read_one_pending_graph_with_sizes_of_their_own(restless_threads):
    for number in range(10):
        shared = (jt.array(np.arange(64, dtype="f")) + number).stop_fuse() * 2
        totals = restless_threads.map(lambda n, x=shared: x[:n].sum().item(), range(2, 10))
        assert list(totals) == [n * (n - 1 + 2 * number) for n in range(2, 10)]


@pytest.mark.parametrize("writes", [False, True])
def test_a_bad_index_spoils_only_what_depends_on_it(writes, device):
    x, index = jt.array([1.0, 2.0, 3.0]), jt.array([0, 1 << 10]) << 10
    neighbours = [jt.array([4.0, 5.0, 6.0]) for _ in range(8)]
    earlier, bad = x * 2, x.clone()
    if writes:
        bad[index] = 9
    else:
        bad = bad[index]
    spoiled, later = bad + 1, x + 1
    with pytest.raises(IndexError, match="1048576"):
        jt.sync_all()
    jt.sync_all()
    assert [y.tolist() for y in (x, earlier, later)] == [[1, 2, 3], [2, 4, 6], [2, 3, 4]]
    assert not writes or bad.tolist() == [1, 2, 3]
    assert all(each.tolist() == [4, 5, 6] for each in neighbours)
    with pytest.raises(IndexError, match="1048576"):
        spoiled.sync()


def test_an_impossible_allocation_spoils_only_what_depends_on_it(device):
    weight = jt.array([1.0, 2.0])
    optimizer, waiting = nn.SGD([weight], 1.0), weight * 2
    huge = (jt.index([1 << 30, 1 << 25], 1) * weight[0]).stop_fuse()
    with pytest.raises(jt.OutOfMemoryError, match="cannot allocate"):
        optimizer.step(huge.sum())
    assert (weight.tolist(), waiting.tolist()) == ([1, 2], [2, 4])
    del huge
    optimizer.step(weight.sum())
    assert weight.tolist() == [0, 1]


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_no_integer_division_traps(dtype, device):
    least = np.iinfo(dtype).min
    a, b = jt.array([7, least, least], dtype), jt.array([0, 0, -1], dtype)
    assert ((a // b).tolist(), (a % b).tolist()) == ([0, 0, least], [0, 0, 0])


def add_through_a_view(x, row):
    x[row].add_(1)


def add_by_subscript(x, row):
    x[row] += 1


def add_by_positions(x, row):
    x[[row]] = 1


def add_in_place(x, row):
    x += jt.array(np.eye(40, dtype="f")[row, :, None])


@pytest.mark.parametrize(
    ("library", "write"),
    [
        *[(torch, write) for write in (add_through_a_view, add_by_subscript, add_by_positions)],
        *[(jt, write) for write in (add_by_subscript, add_by_positions, add_in_place)],
    ],
)
def test_threads_lose_no_write_to_their_own_rows(library, write, restless_threads):
    with jt.flag_scope(device="reference"):
        for _ in range(5):
            x = library.zeros(40, 2)
            list(restless_threads.map(partial(write, x), range(40)))
            assert x.tolist() == [[1, 1]] * 40


def test_threads_lose_no_share_of_a_gradient(restless_threads):
    with jt.flag_scope(device="reference"):
        weight = torch.zeros(2, requires_grad=True)
        list(restless_threads.map(lambda _: weight.sum().backward(), range(300)))
        assert weight.grad.tolist() == [300, 300]
