"""A rule of one's own is all or nothing, and threads lose no gradient."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import jitloom as jt
from jitloom import nn


class Momentum(nn.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.speeds = [jt.zeros_like(p).stop_grad() for p in params]

    def step(self, loss=None):
        self.pre_step(loss)
        (group,) = self.param_groups
        for p, grad, speed in zip(group["params"], group["grads"], self.speeds, strict=True):
            speed.update(speed + grad)
            p.update(p - self.lr * speed)
        self.post_step()


def test_a_bad_index_undoes_every_write_of_a_subclass():
    table, bias = jt.ones(3), jt.ones(1)
    optimizer = Momentum([table, bias], 0.5)

    def step(index):
        optimizer.step(table[jt.array([1]) * index].sum() + bias)
        return table.tolist(), bias.item(), optimizer.speeds[1].item()

    assert step(0) == ([0.5, 1, 1], 0.5, 1)
    with pytest.raises(IndexError):
        step(7)
    assert step(2) == ([0, 1, 0.5], -0.5, 2)


def test_a_step_that_ends_in_zero_grad_can_be_captured(monkeypatch):
    monkeypatch.setattr(Momentum, "post_step", Momentum.zero_grad)
    weight = jt.ones(1)
    optimizer = Momentum([weight], 0.5)
    step = jt.to_static(lambda: optimizer.step(weight * 1), full_graph=True)
    step(), step()
    assert weight.item() == -0.5


def test_threads_accumulate_every_gradient():
    weight = jt.ones(1)
    optimizer, interval = nn.SGD([weight], 1), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: optimizer.backward(weight * 2), range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert (weight.opt_grad(optimizer).item(), optimizer.n_step) == (400, 200)
