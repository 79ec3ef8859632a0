"""Threads, signal handlers and bad indices find a replay as they find the plain function."""

import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from both_ways import UP, both_ways, outcome

import jitloom as jt
from jitloom import torch
from jitloom._capture.replay.segments import SegmentRunner
from jitloom.torch import nn


@pytest.fixture
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("switching_often", "on_reference")
def test_threads_capture_and_call_at_once_in_their_own_modes():
    weight, total = torch.tensor(2.0, requires_grad=True), torch.zeros(())

    @torch.compile
    def scaled(x):
        total.add_(1)
        return x * weight if x.sum() > 0 else -x * weight

    def work(n):
        with torch.set_grad_enabled(n % 2 == 0):
            results = [scaled(torch.full((n + 1,), -1.0 - k)) for k in range(25)]
        return [(each.tolist(), each.requires_grad) for each in results]

    limit = sys.getrecursionlimit()
    with ThreadPoolExecutor(4) as pool:
        for n, seen in enumerate(pool.map(work, range(4))):
            assert seen == [([2.0 + 2 * k] * (n + 1), n % 2 == 0) for k in range(25)]
    assert (total.item(), scaled.fallback_count, sys.getrecursionlimit()) == (100, 0, limit)


def counting_up_and_down():
    up, down = torch.zeros(1 << 16), torch.zeros(1 << 16)

    @torch.compile
    def step():
        up.add_(1)
        down.sub_(1)

    return step, up, down


def test_a_copy_that_another_thread_takes_during_a_step_stays_as_it_was(monkeypatch):
    (step, up, _), copies, outputs = counting_up_and_down(), [], SegmentRunner.outputs

    def after_the_kernels(*args):
        thread = threading.Thread(target=lambda: copies.append(up + 0))
        thread.start()
        thread.join()
        return outputs(*args)

    step()
    with monkeypatch.context() as patched:
        patched.setattr(SegmentRunner, "outputs", after_the_kernels)
        step()
    step()
    step()
    assert copies[0].unique().tolist() in ([1], [2])


@contextmanager
def ticking(handler):
    def tick(*_):
        handler()
        signal.setitimer(signal.ITIMER_REAL, 0.0005)

    before = signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.0005)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_a_handler_computes_and_saves_between_steps(tmp_path):
    (step, up, down), seen, steps = counting_up_and_down(), [], 0

    def handler():
        torch.save([up, down], tmp_path / "state.pt")
        seen.append(((up + down).abs().max().item(), up.clone(), up.max().item()))

    with ticking(handler):
        while len(seen) < 40:
            step()
            steps += 1
    assert all(gap == 0 and copy.min().item() == then for gap, copy, then in seen)
    assert (up.min().item(), step.trace_count, step.fallback_count) == (steps, 1, 0)
    assert sum(torch.load(tmp_path / "state.pt")).abs().max().item() == 0


@pytest.mark.usefixtures("on_reference")
def test_a_handler_takes_no_part_in_a_capture():
    def long(x):
        for _ in range(300):
            x = x + 1
        return x

    converted, total, seen = jt.to_static(long, full_graph=True), jt.zeros(1), []
    with ticking(lambda: seen.append(total.assign(total + 1).item())):
        result = converted(jt.array(UP))
    assert result.tolist() == [301, 302, 303]
    assert seen == list(range(1, len(seen) + 1)) != []


@pytest.mark.usefixtures("on_reference")
def test_a_timeout_ends_a_loop():
    @jt.to_static(full_graph=True)
    def endless(x):
        while x.sum() > 0:
            x = x * 1
        return x

    def give_up():
        raise TimeoutError

    endless(jt.array([-1.0]))
    with pytest.raises(TimeoutError), ticking(give_up):
        endless(jt.array(UP))


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("keeps_grad_fn", [False, True])
@pytest.mark.parametrize("shift", [lambda labels: labels, lambda labels: labels + 1 - 1])
def test_a_bad_label_leaves_a_step_as_it_leaves_the_plain_one(keeps_grad_fn, shift):
    def states(convert):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        optimiser, x = torch.optim.Adam(net.parameters(), eps=1e-3), torch.randn(2, 3)

        @convert
        def step(labels):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(net(x), shift(labels))
            loss.backward(retain_graph=keeps_grad_fn)
            optimiser.step()
            return loss

        for label in (0, 1, 9, 2):
            failed = isinstance(outcome(step, torch.tensor([0, label])), tuple)
            moments = [
                x for each in optimiser.state_dict()["state"].values() for x in each.values()
            ]
            yield [failed, *[each.sum().item() for each in (*net.state_dict().values(), *moments)]]

    wanted = list(states(lambda step: step))
    assert [each[0] for each in wanted] == [False, False, True, False]
    np.testing.assert_allclose(list(states(torch.compile)), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("on_reference")
@both_ways(traces=2, lazy=2, because="out of range")
def test_an_index_is_checked_though_nothing_uses_the_result(to_static):
    @to_static
    def checked(x, positions):
        try:
            x.exp()[positions]
        except IndexError:
            return x * 0
        return x * 2

    for size, position in ((3, 0), (3, 7), (8, 7), (5, 7)):
        yield checked(jt.ones(size), jt.array([position]))


@pytest.mark.usefixtures("on_reference")
def test_a_capture_leaves_no_write_to_undo_behind_a_pending_check():
    unchecked = jt.array(UP)[jt.array([0]) + 1]
    converted = jt.to_static(lambda x: (x * 2).add_(1), full_graph=True)
    gc.disable()  # the capture's arrays must still be alive
    try:
        result = converted(jt.array(UP))
        jt.sync_all()
    finally:
        gc.enable()
    assert (result.tolist(), unchecked.tolist()) == ([3, 5, 7], [2])
