"""A model's guards are skipped while its fingerprint holds, and every change is still seen."""

import gc
import weakref

import numpy as np
import pytest

from jitloom import torch
from jitloom._capture.replay import guard_groups
from jitloom.torch import nn

pytestmark = pytest.mark.usefixtures("on_reference")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.window = nn.Linear(2, 2), ((1, 1), 2)
        self.gain, self.shifts, self.options = 1.5, [0.5, 0.25], {"negates": False}

    def forward(self, x):
        x = self.linear(x).tanh() * self.gain + self.shifts[-1]
        x = x * self.window[0][1]
        return -x if self.options.get("negates") or self.training else x


class Doubled(Block):
    def forward(self, x):
        return 2 * x


def model():
    torch.manual_seed(0)
    return nn.Sequential(*[Block() for _ in range(4)]).eval()


@pytest.fixture
def checks(monkeypatch):
    """Gets whether each use of a fingerprint has passed."""
    passed, results = [], guard_groups.Fingerprint.results

    def noted(*args):
        found = results(*args)
        passed.append(found is not None)
        return found

    monkeypatch.setattr(guard_groups.Fingerprint, "results", noted)
    with torch.no_grad():
        yield passed


def warmed_up(function, checks, *args):
    for _ in range(5):
        function(*args)
    assert checks[-1]
    return function


def rename_option(block):
    block.options["other"] = block.options.pop("negates")
    block.options["negates"] = True


def reorder(net):
    net._modules["0"] = net._modules.pop("0")


CHANGES = {
    "attribute": lambda net: setattr(net[2], "gain", 3.0),
    "namespace": lambda net: vars(net[2]).update(gain=3.0),
    "new namespace": lambda net: object.__setattr__(net[2], "__dict__", vars(Block().eval())),
    "tuple": lambda net: setattr(net[2], "window", ((1, 2), 2)),
    "item": lambda net: net[2].shifts.__setitem__(1, 4.0),
    "length": lambda net: net[2].shifts.append(4.0),
    "option": lambda net: rename_option(net[2]),
    "order": reorder,
    "mode": lambda net: net[1].train(),
    "class": lambda net: setattr(net[2], "__class__", Doubled),
    "forward": lambda net: setattr(net[2], "forward", lambda x: x + 1),
    "hook": lambda net: net[2].register_forward_hook(lambda module, args, y: y * 3),
    "layer": lambda net: net.__setitem__(2, Block().eval()),
    "bias": lambda net: setattr(net[2].linear, "bias", None),
    "parameter": lambda net: setattr(net[2].linear, "weight", nn.Parameter(torch.eye(2))),
    "write": lambda net: net[2].linear.weight.mul_(3),
    "data": lambda net: setattr(net[2].linear.weight, "data", torch.eye(2)),
    "numpy": lambda net: net[2].linear.weight.detach().numpy().fill(1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(change, checks):
    net, x = model(), torch.ones(2)
    compiled = warmed_up(torch.compile(net, fullgraph=True), checks, x)
    before = compiled(x).tolist()
    change(net)
    for _ in range(7):
        np.testing.assert_allclose(compiled(x).tolist(), net(x).tolist(), rtol=1e-5)
    assert compiled(x).tolist() != before


def test_a_weight_that_numpy_can_write_is_read_at_each_call(checks):
    net, x = model(), torch.ones(2)
    compiled = warmed_up(torch.compile(net, fullgraph=True), checks, x)
    array = net[3].linear.weight.detach().numpy()
    for step in range(8):
        array[0, 0] = step / 8
        np.testing.assert_allclose(compiled(x).tolist(), net(x).tolist(), rtol=1e-5)


def test_what_is_written_must_not_be_a_part_of_the_model(checks):
    def run(net, x, options, out):
        options["negates"] = True
        out.zero_()
        return net(x)

    net, x = model(), torch.ones(2)
    compiled = torch.compile(run)
    for pick in (lambda m: (m[1].options, x * 1), lambda m: ({}, m[2].linear.bias)):
        warmed_up(compiled, checks, net, x, {"negates": False}, x * 1)
        other = model()
        other.load_state_dict(net.state_dict())
        other[1].options = dict(net[1].options)
        got, wanted = compiled(net, x, *pick(net)), run(other, x, *pick(other))
        np.testing.assert_allclose(got.tolist(), wanted.tolist(), rtol=1e-5)
        net[1].options["negates"] = False


def test_a_fingerprint_keeps_nothing_alive(checks):
    net, x = model(), torch.ones(2)
    compiled = warmed_up(torch.compile(lambda net, x: net(x)), checks, net, x)
    references = [weakref.ref(each) for each in (net, net[0].linear.weight._stored.memory)]
    del net
    gc.collect()
    assert [each() for each in references] == [None, None]
    other = model().train()
    np.testing.assert_allclose(compiled(other, x).tolist(), other(x).tolist(), rtol=1e-5)


def test_a_model_that_keeps_changing_seldom_gets_a_new_fingerprint(checks, monkeypatch):
    net, x, made = model(), torch.ones(2), []
    take = guard_groups.Fingerprint
    monkeypatch.setattr(guard_groups, "Fingerprint", lambda *a: made.append(1) or take(*a))
    compiled = torch.compile(net)
    for step in range(70):
        net[0].unread = str(step)
        compiled(x)
    assert 1 <= len(made) <= 5
