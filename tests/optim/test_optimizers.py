import math
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import jitloom as jt
from jitloom import nn, optim

START = [np.linspace(-1, 2, 6, dtype=np.float32).reshape(2, 3), np.float32([0.5, -1.5])]


def fresh():
    return [jt.array(each) for each in START]


def loss_of(params, step=0):
    return sum(((p - 0.25 * step) ** 2).sum() * (n + 1) for n, p in enumerate(params))


def assert_like(params, wanted):
    for got, want in zip(params, wanted, strict=True):
        assert_allclose(got.numpy(), torch.as_tensor(want).detach(), rtol=2e-5, atol=1e-6)


def assert_same_bits(params, wanted):
    for got, want in zip(params, wanted, strict=True):
        assert_array_equal(got.numpy(), np.array(want))


@pytest.mark.parametrize(
    ("name", "settings", "own"),
    [
        ("SGD", {}, {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, {"nesterov": True}),
        ("RMSprop", {"alpha": 0.9, "eps": 1e-2}, {"alpha": 0.5}),
        ("Adam", {"weight_decay": 0.1, "eps": 0.0}, {"betas": (0.5, 0.9)}),
        ("AdamW", {"weight_decay": 0.1, "eps": 1e-2}, {"weight_decay": 0}),
    ],
)
def test_rules_and_group_settings_match_pytorch(name, settings, own, device):
    ours, theirs = fresh(), [torch.tensor(each, requires_grad=True) for each in START]

    def made(module, params):
        groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.02, **own}]
        return getattr(module, name)(groups, lr=0.05, **settings)

    optimizer, oracle = made(optim, ours), made(torch.optim, theirs)
    for step in range(4):
        optimizer.step(loss_of(ours, step))
        oracle.zero_grad()
        loss_of(theirs, step).backward()
        oracle.step()
        optimizer.lr = oracle.param_groups[0]["lr"] = 0.03
    assert_like(ours, theirs)


def test_sgd_dampens_the_first_step_too(device):
    p = jt.array([1.0, 2.0])
    optimizer = optim.SGD([p], 0.1, momentum=0.5, dampening=0.25)
    for _ in range(2):
        optimizer.step(p * 4)
    assert_like([p, *optimizer.param_groups[0]["values"]], [[0.25, 1.25], [4.5, 4.5]])


def test_adam_adds_eps_first_and_counts_backward_passes(device):
    p = jt.array([1.0, 2.0])
    optimizer = optim.Adam([p], 0.1, 0.5)
    optimizer.backward(p * 1)
    optimizer.step(p * 2)
    size = 0.1 * math.sqrt(1 - 0.999**2) / (1 - 0.9**2)
    assert_like([p], [np.array([1, 2]) - size * 0.3 / (math.sqrt(0.009) + 0.5)])
    assert_like(optimizer.param_groups[0]["m"], [[0.3, 0.3]])


def test_accumulation_sums_and_two_optimisers_keep_apart(device):
    p = jt.array([1.0, 2.0])
    first, second = optim.SGD(parameters=[p], lr=0.5), optim.Optimizer(p, 0.5)
    for scale in (1, 2, 3):
        first.backward(p * scale)
    second.backward(p * 100)
    assert_array_equal(p.opt_grad(first).numpy(), [6, 6])
    first.step()
    assert_array_equal(p.numpy(), [-2, -1])
    second.step()
    assert_array_equal(p.numpy(), [-52, -51])
    with pytest.raises(jt.GradientError, match="between"):
        first.find_grad(p)
    with pytest.raises(jt.GradientError, match="no gradients"):
        first.step()


def test_stopped_vars_are_skipped_and_unreached_ones_decay(device):
    used, unreached, stopped = jt.ones(2), jt.ones(2), jt.ones(2).stop_grad()
    optimizer = optim.SGD([used, unreached, stopped, used], 0.5, weight_decay=0.5)
    optimizer.backward(used * stopped)
    assert_same_bits(optimizer.param_groups[0]["grads"], [[1, 1], [0, 0], [0, 0]])
    optimizer.step()
    assert_same_bits([used, unreached, stopped], [[0.25] * 2, [0.75] * 2, [1, 1]])


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf])
def test_clipping_matches_pytorch(norm_type, device):
    for limit in (0.5, 1000):
        ours, theirs = fresh(), [torch.tensor(each, requires_grad=True) for each in START]
        optimizer = optim.SGD([{"params": [p]} for p in [*ours, jt.zeros(0)]], 1.0)
        assert optimizer.clip_grad_norm(limit) is None
        optimizer.backward(loss_of(ours))
        norm = optimizer.clip_grad_norm(limit, norm_type)
        optimizer.step()
        loss_of(theirs).backward()
        wanted = torch.nn.utils.clip_grad_norm_(theirs, limit, norm_type)
        assert_like([norm, *ours], [wanted, *[p - p.grad for p in theirs]])


def test_gradients_can_be_written(device):
    p = jt.array([1.0, 2.0])
    optimizer = optim.SGD([p], 1.0)
    optimizer.backward(p * 5)
    optimizer.find_grad(p).update(jt.array([1.0, 0.0]))
    optimizer.step()
    optimizer.param_groups[0]["grads"] = [jt.array([0.0, 4.0])]
    optimizer.step()
    assert_array_equal(p.numpy(), [0, -2])


class SignMomentum(optim.Optimizer):
    def __init__(self, params, lr, beta=0.5):
        super().__init__(params, lr)
        self.beta = beta
        for group in self.param_groups:
            group["m"] = [jt.zeros(p.shape).stop_grad() for p in group["params"]]

    def step(self, loss=None):
        self.pre_step(loss)
        for group in self.param_groups:
            for p, g, m in zip(group["params"], group["grads"], group["m"], strict=True):
                m.update(self.beta * m + g)
                p.update(p - group.get("lr", self.lr) * m.sign())
        self.post_step()


def test_a_subclass_steps_once_per_flush_and_leaves_no_history(device):
    p = jt.array([1.0, -2.0])
    optimizer = SignMomentum([p], 0.25)
    before = jt.stats()["flushes"]
    for _ in range(3):
        optimizer.step(p * p)
    assert jt.stats()["flushes"] == before + 3
    assert_array_equal(p.numpy(), [0.25, -1.25])
    assert optimizer.n_step == 3
    assert p._grad_fn.step is None


def test_a_steady_step_is_one_flush_and_plans_nothing(device):
    params = fresh()
    optimizer = optim.Adam(params, 0.1)
    for step in range(6):
        if step == 3:
            before = jt.stats()
        optimizer.lr *= 0.9
        optimizer.backward(loss_of(params, step))
        optimizer.clip_grad_norm(1 + step)
        optimizer.step()
    after = jt.stats()
    assert (after["flushes"], after["traces"]) == (before["flushes"] + 3, before["traces"])


@pytest.mark.parametrize("kind", [optim.Adam, optim.RMSprop, optim.SGD])
def test_a_step_gives_up_the_old_parameters_buffer(kind, device):
    p = jt.array(START[0])
    optimizer = kind([p], 0.1)
    for _ in range(3):
        loss, address = p * p, p._stored.memory.address
        optimizer.step(loss)
        # A stray reference would keep the buffer. Which result takes it is the planner's choice.
        group = optimizer.param_groups[0]
        results = [p, loss, *group["values"], *group.get("m", ())]
        assert address in [x._stored.memory.address for x in results if x._stored.call is None]


@pytest.mark.parametrize("kind", [optim.Adam, SignMomentum])
def test_resuming_gives_the_same_bits(kind, device):
    def advance(optimizer, params, calls):
        for call in calls:
            optimizer.backward(loss_of(params, call))
            if call % 2:
                optimizer.step()

    params = fresh()
    optimizer = kind(params, 0.1)
    advance(optimizer, params, range(3))  # stops between two micro-batches
    state, resumed = optimizer.state_dict(), [jt.array(p.numpy()) for p in params]
    advance(optimizer, params, range(3, 6))
    second = kind(resumed, 99.0)
    second.load_state_dict(pickle.loads(pickle.dumps(state)))
    advance(second, resumed, range(3, 6))
    assert_same_bits(resumed, params)


def test_jittors_own_state_loads_without_its_stale_gradients(device):
    p, ones = jt.array([1.0, 2.0]), np.ones(2, np.float32)
    group = {"params": [ones * 7], "grads": [ones * 100], "values": [ones]}
    settings = {"lr": 1, "momentum": 0.5, "weight_decay": 0, "dampening": 0, "nesterov": False}
    optimizer = optim.SGD([p], 0.1)
    optimizer.load_state_dict({"defaults": {"param_groups": [group], "n_step": 5, **settings}})
    optimizer.step(p * 2)
    assert_array_equal(p.numpy(), [-1.5, -0.5])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: optim.SGD(fresh(), 5), "no betas, eps"),
        (lambda: optim.Adam(fresh()[:1], 5), "2 parameters has 1"),
        (lambda: optim.Adam(fresh()[::-1], 5), "has shape"),
        (lambda: optim.Adam([{"params": p} for p in fresh()], 5), "2 groups"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(other, message):
    optimizer = optim.Adam(fresh(), 0.1)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(other().state_dict())
    assert optimizer.lr == 0.1


@pytest.mark.parametrize("accumulating", [False, True])
def test_a_bad_label_leaves_no_trace(accumulating, device):
    def loss(logits, label):
        return nn.cross_entropy_loss(logits, jt.array([0, 1]) * label)

    harmed, spared = jt.array(START[0]), jt.array(START[0])
    optimizer = optim.Adam([harmed], 0.1)
    if accumulating:
        optimizer.backward(loss(harmed, 1))
    with pytest.raises(IndexError):
        optimizer.step(loss(harmed, 3))
    optimizer.step(loss(harmed, 2))
    optim.Adam([spared], 0.1).step(loss(spared, 2))
    assert_like([harmed], [spared.numpy()])


def test_a_misshapen_gradient_is_refused_before_any_group_changes(device):
    params = fresh()
    optimizer = optim.SGD([{"params": [p]} for p in params], 0.1)
    optimizer.backward(loss_of(params))
    optimizer.param_groups[1]["grads"][0] = jt.ones(3, 2)
    with pytest.raises(jt.ShapeError, match="grads"):
        optimizer.step()
    assert_same_bits(params, START)


def test_half_precision_parameters_keep_their_dtype_and_wide_state(device):
    p = jt.array([1.0, 2.0], "float16")
    optimizer = optim.Adam([p], 0.5)
    optimizer.step(p * 1e-3)
    assert (p.dtype, optimizer.param_groups[0]["values"][0].dtype) == ("float16", "float32")
    assert_allclose(p.numpy(), [0.5, 1.5], atol=1e-3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: optim.SGD([], 0.1), ValueError, "no parameters"),
        (lambda p: optim.SGD([START[0]], 0.1), TypeError, "takes Vars"),
        (lambda p: optim.SGD({p}, 0.1), TypeError, "fixed order"),
        (lambda p: optim.SGD([p], "0.1"), TypeError, "number as lr"),
        (lambda p: optim.SGD([{"lr": 1}], 0.1), TypeError, "params"),
        (lambda p: optim.SGD([{"params": p}] * 2, 0.1), ValueError, "more than one"),
        (lambda p: optim.Adam([p], 0.1, (0.5, 0.9)), TypeError, "eps before betas"),
        (lambda p: optim.Adam([p], 0.1, betas=(0.5, 1)), ValueError, "betas"),
        (lambda p: optim.RMSprop([p], alpha=2), ValueError, "alpha"),
        (lambda p: optim.SGD([p], 0.1).step(1.0), TypeError, "as a Var"),
        (lambda p: optim.SGD([p], 0.1).step((p * 2).stop_grad()), RuntimeError, "stopped"),
        (lambda p: optim.SGD([p], 0.1).clip_grad_norm(-1), ValueError, "max_norm"),
        (lambda p: optim.SGD([p], 0.1).find_grad(p * 2), RuntimeError, "not among"),
        (lambda p: optim.SGD([p], 0.1).load_state_dict({"state": {}}), ValueError, "state_dict"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(jt.ones(2))
