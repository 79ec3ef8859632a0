"""A computed bad index raises at the call. What was written from any other is undone."""

import threading
from contextlib import suppress

import numpy as np
import pytest

import jitloom as jt
import jitloom.torch as torch
from jitloom._engine.errors import DomainError
from jitloom._engine.ir.checks import require
from jitloom._engine.ir.composite import composite
from jitloom._engine.tensor.base import apply
from jitloom.torch import nn
from jitloom.torch.nn import functional


def late(numbers):
    """Integers that only a kernel can check."""
    return torch.tensor(numbers) * 1


COMPUTED = {
    "tensor": lambda numbers: torch.tensor(numbers),
    "from_numpy": lambda numbers: torch.from_numpy(np.array(numbers)),
    "reshaped": lambda numbers: torch.tensor([numbers]).view(-1),
    "column": lambda numbers: torch.tensor([[n, 99] for n in numbers])[:, 0],
    "cast": lambda numbers: torch.tensor(numbers, dtype=torch.float32).long(),
}
USES = {
    "subscript": lambda i: torch.ones(3)[i],
    "gather": lambda i: torch.ones(3).gather(0, i),
    "scatter": lambda i: torch.ones(3).scatter_(0, i, 2.0),
    "embedding": lambda i: functional.embedding(i, torch.ones(3, 2)),
    "label": lambda i: functional.cross_entropy(torch.ones(2, 3), i),
    "one_hot": lambda i: functional.one_hot(i, 3),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("made", COMPUTED)
def test_a_computed_index_is_checked_at_the_call_without_a_flush(use, made):
    before = jt.stats().flushes
    USES[use](COMPUTED[made]([0, 2]))
    with pytest.raises(IndexError, match=r"3 is out of range for size 3, at .*test_bad_indices"):
        USES[use](COMPUTED[made]([0, 3]))
    assert jt.stats().flushes == before


def test_an_ignored_label_passes_and_another_negative_one_does_not():
    scores = torch.zeros(2, 3)
    assert functional.cross_entropy(scores, torch.tensor([-100, 1])).item() == pytest.approx(
        1.0986123
    )
    with pytest.raises(IndexError, match="label -1 "):
        functional.cross_entropy(scores, torch.tensor([-100, -1]))


@composite
def _probability(x):
    return require(x, (x >= 0) & (x <= 1), "probability takes values from 0 to 1.")


@pytest.mark.parametrize("bad", [-0.5, 2.0, np.nan])
def test_a_value_is_checked_at_the_call_or_by_its_kernel(bad):
    assert apply(jt.Var, _probability, [jt.array([0.0, 1.0]) * 1]).tolist() == [0, 1]
    with pytest.raises(DomainError, match="from 0 to 1, at "):
        apply(jt.Var, _probability, [jt.array([0.5, bad])])
    pending = apply(jt.Var, _probability, [jt.array([0.5, bad]) * 1])
    with pytest.raises(DomainError, match="from 0 to 1, at "):
        pending.sync()


def assign_data(x, i):
    x.data = x.data + x[i].sum()


WRITES = {
    "subscript": lambda x, i: x.__setitem__(i, 9.0),
    "through a view": lambda x, i: x.view(2, 2)[1].index_fill_(0, i, 9.0),
    "twice": lambda x, i: x.add_(x[i].sum()).mul_(2),
    "from elsewhere": lambda x, i: x.copy_(torch.ones(2)[i].expand(4)),
    "through data": lambda x, i: x.data.sub_(x[i].sum()),
    "to data": assign_data,
}


@pytest.mark.parametrize("write", WRITES)
def test_what_was_written_gets_its_last_good_value_back(write, device):
    x = torch.tensor([0.0, 1, 2, 3])
    x += 1
    WRITES[write](x, late([7]))
    with pytest.raises(IndexError, match="7 is out of range"):
        x.sum().item()
    jt.sync_all()
    assert x.tolist() == [1, 2, 3, 4]


def test_a_write_that_is_undone_does_not_count_as_one():
    leaf = torch.ones(2, requires_grad=True)
    x = leaf * 3
    loss = (x * x).sum()
    with pytest.raises(IndexError):
        x.add_(x[late([7])]).tolist()
    (loss + x.sum()).backward()
    assert (x._version, leaf.grad.tolist()) == (0, [21, 21])


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.mul_(0.9)
            p.sub_(0.1 * p.grad.tanh())


OPTIMISERS = {"Adam": torch.optim.Adam, "a subclass": SignDescent}


@pytest.mark.parametrize("reads_loss", [False, True])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_training_goes_on_as_if_the_bad_batch_had_been_left_out(name, reads_loss):
    def trained(batches):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(4, track_running_stats=True)
        model = nn.Sequential(nn.Embedding(5, 4), norm, nn.Linear(4, 2))
        optimizer, skipped = OPTIMISERS[name](model.parameters()), 0
        for tokens in batches:
            try:
                loss = functional.cross_entropy(model(late(tokens)), torch.tensor([0, 1, 1]))
                loss.backward()
                if reads_loss:
                    loss.item()
                optimizer.step()
                optimizer.zero_grad()
            except IndexError:
                skipped += 1
        arrays = *model.parameters(), norm.running_mean, norm.running_var
        return skipped, np.concatenate([x.detach().flatten().tolist() for x in arrays])

    with jt.flag_scope(device="reference"):
        good = [[0, 1, 2], [2, 3, 4]]
        skipped, found = trained([good[0], [0, 9, 1], good[1]])
        assert skipped == 1
        np.testing.assert_allclose(found, trained(good)[1], atol=1e-6)


def test_a_var_and_a_rule_of_ones_own_are_undone():
    class Halving(jt.nn.Optimizer):
        def step(self, loss=None):
            self.pre_step(loss)
            for p, g in zip(*[self.param_groups[0][k] for k in ("params", "grads")], strict=True):
                p.update(p - g / 2)
            self.post_step()

    weight = jt.array([1.0, 2.0])
    optimizer = Halving([weight], 1.0)
    with pytest.raises(IndexError):
        optimizer.step(weight[jt.array([5]) * 1])
    optimizer.step(weight[jt.array([1]) * 1])
    assert weight.tolist() == [1, 1.5]


def test_outstanding_checks_do_not_keep_a_step_from_updating_in_place():
    table = nn.Embedding(4, 1024)
    optimizer, places = torch.optim.SGD(table.parameters(), 0.1), set()
    for _ in range(4):
        optimizer.zero_grad()
        table(late([1])).sum().backward()
        optimizer.step()
        places.add(table.weight._stored.memory.address)
    assert len(places) == 1


def test_a_loss_that_was_reported_does_not_fail_later_steps():
    weight, total = torch.zeros(2, requires_grad=True), 0
    optimizer, skipped = torch.optim.SGD([weight], 1.0), 0
    for position in (0, 5, 1, 1):
        optimizer.zero_grad()
        loss = (weight[late([position])] + 1).square().sum()
        total = total + loss.detach()
        loss.backward()
        try:
            optimizer.step()
        except IndexError:
            skipped += 1
    assert (skipped, weight.tolist()) == (1, [-2, 0])
    with pytest.raises(IndexError):
        total.item()


def test_only_the_thread_with_the_bad_index_is_told():
    x, written, stepped, seen = torch.zeros(2), threading.Event(), threading.Event(), []

    def request():
        x[late([7])] = 1.0
        written.set()
        stepped.wait(60)
        with suppress(IndexError):
            jt.sync_all()
            seen.append("nothing")
        seen.append(x.tolist())

    thread = threading.Thread(target=request)
    thread.start()
    written.wait(60)
    try:
        weight = torch.ones(2, requires_grad=True)
        weight.sum().backward()
        torch.optim.SGD([weight], 1.0).step()
    finally:
        stepped.set()
        thread.join()
    assert (weight.tolist(), seen) == ([0, 0], [[0, 0]])
