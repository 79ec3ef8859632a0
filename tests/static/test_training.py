"""Gradients through converted code, and whole training steps."""

import numpy as np
import pytest
from both_ways import UP, both_ways, normal, outcome, samples

import jitloom as jt
from jitloom import nn


def small_net():
    return nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm(8), nn.Relu(), nn.Dropout(0.25), nn.Linear(8, 2)
    ).train()


def batches(count, rows=6):
    return [(normal(rows, 3, seed=n), jt.array([n % 2, 1] * (rows // 2))) for n in range(count)]


OPTIMISERS = {
    "sgd": lambda net: nn.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=0.01),
    "adam": lambda net: nn.Adam([{"params": net.parameters(), "lr": 0.05}], 0.1, eps=1e-3),
    "rmsprop": lambda net: nn.RMSprop(net.parameters(), eps=1e-3),
}


@pytest.mark.parametrize("kind", OPTIMISERS)
@both_ways()
def test_a_whole_step(to_static, kind, on_reference):
    net = small_net()
    optimiser = OPTIMISERS[kind](net)

    @to_static
    def step(x, labels):
        loss = nn.cross_entropy_loss(net(x), labels)
        optimiser.backward(loss)
        norm = optimiser.clip_grad_norm(0.5)
        optimiser.step()
        return loss, norm

    for x, labels in batches(4):
        optimiser.lr *= 0.8
        for group in optimiser.param_groups:
            group["lr"] = group.get("lr", 0.1) * 0.9
        yield step(x / 2, labels), optimiser.n_step
    yield net.state_dict(), optimiser.state_dict()


def test_a_warm_step_is_one_plan_that_updates_in_place(device):
    net = small_net()
    optimiser = OPTIMISERS["adam"](net)

    @jt.to_static(full_graph=True)
    def step(x, labels):
        optimiser.step(loss := nn.cross_entropy_loss(net(x), labels))
        return loss

    def addresses():
        (group,) = optimiser.param_groups
        state = zip(group["params"], group["m"], group["values"], strict=True)
        return {x._stored.memory.address for each in state if each[0].requires_grad for x in each}

    ((x, labels),) = batches(1)
    losses = [step(x, labels).item() for _ in range(4)]
    before, places = jt.stats(), addresses()
    losses += [step(x, labels).item() for _ in range(20)]
    work = jt.stats() - before
    assert (work.traces, work.plans, work.compiles, work.flushes) == (0, 0, 0, 20)
    assert device == "reference" or len(addresses() - places) <= 2
    assert min(losses[-5:]) < losses[0] / 2


@both_ways()
def test_the_optimiser_is_outside(to_static, on_reference):
    net = small_net()
    converted, optimiser = to_static(net), OPTIMISERS["sgd"](net)
    for x, labels in batches(4):
        optimiser.step(loss := nn.cross_entropy_loss(converted(x), labels))
        yield loss
    yield net.state_dict()


def test_a_backward_pass_does_not_run_the_forward_pass_again(device):
    def launches(convert):
        net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
        converted, optimiser = convert(net), nn.SGD(net.parameters(), 0.1)
        for x, labels in batches(4):
            before = jt.stats()
            optimiser.step(nn.cross_entropy_loss(converted(x), labels))
        return (jt.stats() - before).launches

    assert launches(jt.to_static) <= launches(lambda net: net)


@both_ways()
def test_a_backward_pass_comes_late(to_static, on_reference):
    net = nn.Linear(3, 2)
    both = to_static(lambda x: (net(x).tanh(), (net(x) * 2).sqr()))
    inputs = [normal(2, 3, seed=n) for n in range(3)]
    for x, (a, b) in reversed([(x, both(x)) for x in inputs]):
        (first,) = jt.grad(a.sum(), [x])
        yield first, jt.grad(first.sqr().sum(), net.weight, retain_graph=False)
        yield jt.grad(b.sum(), net.bias, retain_graph=False)


@both_ways()
def test_one_result_is_differentiated_by_another(to_static, on_reference):
    @to_static
    def features(x):
        noise = jt.rand(3)
        hidden = (x * noise).tanh()
        return noise, hidden, (hidden * hidden).sum()

    for x in samples():
        noise, hidden, score = features(x)
        yield jt.grad(score, [hidden, noise, x])


@both_ways()
def test_stops_are_kept(to_static, on_reference):
    @to_static
    def used(x):
        late = x * 3
        y = late * x + x.detach() * x + (x * 2).stop_grad()
        late.stop_grad()
        return y

    for x in samples():
        yield jt.grad(used(x), x)


@both_ways()
def test_a_gradient_penalty(to_static, on_reference):
    critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimiser = nn.SGD(critic.parameters(), 0.1)

    @to_static
    def step(x):
        slope = jt.grad(critic(x).sum(), x)
        optimiser.step(loss := (slope.sqr().sum(1) - 1).sqr().mean())
        return loss

    for x, _ in batches(3):
        yield step(x)
    yield critic.state_dict()


@both_ways()
def test_a_step_through_branches_and_loops(to_static, on_reference):
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    optimiser = nn.Adam(first.parameters() + second.parameters(), 0.05, eps=1e-3)

    @to_static
    def step(x):
        hidden = first(x) if x.sum() > 0 else x
        while hidden.abs().sum() < 6:
            hidden = hidden * 2 + second(hidden).tanh() * 0.1
        optimiser.step(loss := hidden.sqr().mean())
        return loss

    for x in samples():
        yield step(x.reshape(1, 3))
    yield first.state_dict(), second.state_dict(), optimiser.n_step


@both_ways()
def test_a_step_that_is_skipped(to_static, on_reference):
    net = nn.Linear(3, 1)
    optimiser = nn.Adam(net.parameters(), 0.05)

    @to_static
    def step(x):
        loss = net(x.reshape(1, 3)).sqr().sum()
        if x.sum() > 0.5:
            optimiser.step(loss)
        return loss

    for x in samples():
        yield step(x), optimiser.n_step, net.weight.clone()


@both_ways()
def test_training_until_the_loss_is_small(to_static, on_reference):
    weight = jt.zeros(3)
    optimiser = nn.SGD([weight], 0.2, momentum=0.1)

    @to_static
    def fit(target):
        loss = (weight - target).sqr().sum()
        while loss > 0.1:
            loss = (weight - target).sqr().sum()
            optimiser.step(loss)
        return loss

    for x in samples():
        yield fit(x), weight.clone(), optimiser.n_step


@both_ways(traces=2)
def test_gradients_gather_over_calls(to_static, on_reference):
    net = nn.Linear(3, 2)
    optimiser = nn.SGD(net.parameters(), 0.1)
    gather = to_static(lambda x, labels: optimiser.backward(nn.cross_entropy_loss(net(x), labels)))
    for n, (x, labels) in enumerate(batches(6)):
        gather(x, labels)
        if n % 3 == 2:
            optimiser.step()
            yield net.weight.clone(), optimiser.n_step


class Sign(nn.Optimizer):
    def step(self, loss):
        self.pre_step(loss)
        for group in self.param_groups:
            for parameter, grad in zip(group["params"], group["grads"], strict=True):
                parameter.update(parameter - grad.sign() * (self.lr / self.n_step**0.5))
        self.post_step()


@both_ways()
def test_an_optimiser_of_the_user(to_static, on_reference):
    net = nn.Linear(3, 2)
    optimiser = Sign(net.parameters(), 0.1)
    step = to_static(lambda x, labels: optimiser.step(nn.cross_entropy_loss(net(x), labels)))
    for x, labels in batches(4):
        step(x, labels)
        yield net.weight.clone()


@both_ways(traces=1, lazy=1, because="grad_fn")
def test_a_gradient_that_goes_on_outside(to_static, on_reference):
    encoder, head = nn.Linear(3, 3), nn.Linear(3, 2)
    optimiser = nn.SGD(encoder.parameters() + head.parameters(), 0.1)
    step = to_static(lambda x, labels: optimiser.step(nn.cross_entropy_loss(head(x), labels)))
    ((x, labels),) = batches(1)
    step(x * 2, labels)
    step(encoder(x), labels)
    yield encoder.state_dict(), head.state_dict()


@both_ways()
def test_a_freed_tape_is_refused(to_static, on_reference):
    weight = jt.array(UP)
    optimiser = nn.SGD([weight], 0.1)

    @to_static
    def step(x):
        optimiser.step(loss := (weight * x).sum())
        return loss

    x = jt.array(UP)
    yield outcome(jt.grad, step(x), x)


class Doubling(jt.Function):
    def execute(self, x):
        self.saved = x
        return x * x

    def grad(self, grad):
        return grad * self.saved * 7


@both_ways()
def test_a_function_inside_a_step(to_static, on_reference):
    weight = jt.array(UP)
    optimiser = nn.SGD([weight], 0.01)
    step = to_static(lambda x: optimiser.step(Doubling.apply(weight * x).sum()))
    for x in samples():
        step(x)
        yield weight.clone()


@both_ways(traces=0, lazy=5, because="Function")
def test_a_function_that_is_differentiated_outside(to_static, on_reference):
    used = to_static(lambda x: Doubling.apply(x) + 1)
    for x in samples():
        yield jt.grad(used(x), x)


@both_ways()
def test_an_op_gets_one_array_twice(to_static, on_reference):
    net = small_net()
    optimizer = nn.SGD(net.parameters(), 0.05)

    def step(x, _):
        error = net(x) - 1
        optimizer.step((error * error).mean() + (error @ error.transpose()).mean())

    converted = to_static(step)
    for batch in batches(3):
        converted(*batch)
        yield [each.clone() for each in net.parameters()]


def slope(x):
    return jt.grad((x * x.exp() * jt.maximum(x, x * x)).sum(), x)


@both_ways()
def test_a_gradient_is_differentiated_again_outside(to_static, on_reference):
    converted = to_static(slope)
    for seed in range(3):
        x = normal(3, seed=seed)
        first = converted(x)
        yield first, jt.grad(first.sum(), x)


@both_ways(traces=2)
def test_a_hook_inside_reads_and_writes_what_is_outside(to_static, on_reference):
    state = {"gain": 2.0, "calls": 0}

    def scaled(grad):
        state["calls"] += 1
        return grad * state["gain"]

    def hooked(x):
        return jt.grad((x * x).register_hook(scaled).sum(), x).detach()

    converted = to_static(hooked)
    for state["gain"] in (2.0, 2.0, 3.0, 4.0):
        yield converted(normal(3)), state["calls"]


def test_attention_with_dropout_draws_the_same_numbers_at_any_length(rng):
    layer = nn.MultiheadAttention(4, 2, dropout=0.5).train()
    inputs = [jt.array(rng.normal(size=(length, 3, 4))) for length in (5, 6, 7, 9)]

    def twice(x):
        return layer(layer(x, x, x)[0], x, x, need_weights=False, is_causal=True)[0]

    def results(function):
        jt.seed(1)
        return [function(x).numpy() for x in inputs]

    converted = jt.to_static(twice, full_graph=True)
    for got, expected in zip(results(converted), results(twice), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-6)
