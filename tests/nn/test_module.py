import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest

import jitloom as jt
from jitloom import nn


class Net(nn.Module):
    def __init__(self, width=2):
        unrelated = "a local variable"
        self.width = width
        self.body = nn.Sequential(nn.Linear(width, width), nn.relu, nn.BatchNorm(width))
        self.gain = jt.ones(width)
        self._cache = jt.zeros(len(unrelated))
        self.unsearched = [nn.Linear(1, 1)]

    def execute(self, x):
        return self.body(x) * self.gain


class Echo(nn.Module):
    def execute(self, x, suffix=""):
        return x + suffix


def stopped(module):
    return [name for name, p in module.named_parameters() if p.is_stop_grad()]


RUNNING = ["body.2.running_mean", "body.2.running_var"]


def test_parameters_are_the_public_vars_and_learn_their_paths():
    names = [p.name() for p in Net().parameters()]
    assert names == [
        "gain",
        "body.0.weight",
        "body.0.bias",
        "body.2.weight",
        "body.2.bias",
        *RUNNING,
    ]
    assert [name for name, _ in Net().named_parameters(recurse=False)] == ["gain"]


def test_shared_vars_and_modules_are_listed_once_even_in_a_cycle():
    net = Net()
    net.again, net.body.parent, net.tied = net.body, net, net.body[0].weight
    assert [name for name, _ in net.named_modules()] == ["", "body", "body.0", "body.2"]
    assert len(net.parameters()) == len(net.state_dict()) == 7
    assert "parent: Net(...)" in repr(net)


def test_dfs_enters_and_leaves_in_order_and_can_skip():
    events = []

    def enter(parents, name, module, children):
        events.append(("in", name, len(parents), children))
        return name != "0"

    Net().dfs([], None, enter, lambda parents, name, *_: events.append(("out", name)))
    assert events == [
        ("in", None, 0, 1),
        ("in", "body", 1, 2),
        ("in", "0", 2, 0),
        ("in", "2", 2, 0),
        ("out", "2"),
        ("out", "body"),
        ("out", None),
    ]


def test_apply_reaches_every_module():
    net, seen = Net(), []
    assert net.apply(lambda module: seen.append(type(module).__name__)) is net
    assert seen == ["Net", "Sequential", "Linear", "BatchNorm"]


def test_printing_shows_arguments_and_children_but_no_locals():
    assert str(Net()).splitlines() == [
        "Net(",
        "    width=2",
        "    body: Sequential(",
        "        0: Linear(in_features=2, out_features=2)",
        "        1: relu",
        "        2: BatchNorm(num_features=2, eps=1e-05, momentum=0.1, affine=True, sync=True)",
        "    )",
        ")",
    ]


def test_eval_stops_gradients_and_train_restores_only_those():
    net = Net()
    net.gain.stop_grad()
    assert len(stopped(net.eval().eval())) == 7
    assert not net.body[2].training
    assert stopped(net.train()) == ["gain", *RUNNING]
    assert net.body[2].is_training()


def test_a_copy_made_in_eval_mode_can_train(device):
    net = Net().eval()
    for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert stopped(twin.train()) == RUNNING
        np.testing.assert_array_equal(twin.body[0].weight.numpy(), net.body[0].weight.numpy())
    assert len(stopped(net)) == 7


def test_freezing_outlasts_the_mode_and_never_unfreezes_buffers():
    net = Net().eval().requires_grad_(False).train()
    assert len(stopped(net)) == 7
    assert stopped(net.requires_grad_()) == RUNNING


def test_buffers_are_stopped_and_may_stay_out_of_the_state():
    module = nn.Module()
    module.register_buffer("kept", jt.ones(1))
    module.register_buffer("scratch", jt.ones(1), persistent=False)
    assert stopped(module) == [name for name, _ in module.named_buffers()] == ["kept", "scratch"]
    assert list(module.state_dict()) == ["kept"]
    with pytest.raises(TypeError, match="Var"):
        module.register_buffer("list", [1])


def test_casting_keeps_the_vars_and_leaves_integers_alone(device):
    net = Net()
    net.steps = jt.array([3])
    weight = net.body[0].weight
    assert net.half() is net
    assert {str(p.dtype) for p in net.parameters()} == {"float16", "int32"}
    assert net.body[0].weight is weight
    assert stopped(net) == ["steps", *RUNNING]
    assert net(jt.ones(3, 2).half()).dtype == "float16"
    assert net.bfloat16().gain.dtype == "bfloat16"
    assert net.float32().gain.tolist() == [1, 1]


def test_hooks_run_in_order_may_replace_values_and_come_off():
    echo, seen = Echo(), []
    echo.register_pre_forward_hook(lambda module, args, *_: args[0] + "<")
    echo.register_forward_hook(lambda *call: seen.append(call))
    with echo.register_forward_hook(lambda module, args, output, *_: output + ">"):
        assert echo("x") == "x<>"
    assert echo("x", suffix="!") == "x<!"
    assert seen == [(echo, ("x<",), "x<"), (echo, ("x<",), "x<!", {"suffix": "!"})]
    assert Echo()("x") == "x"
    echo.remove_pre_forward_hook()
    echo.remove_forward_hook()
    assert echo("x") == "x"
    assert len(seen) == 2


def test_a_module_without_execute_says_what_to_do():
    class Ported(nn.Module):
        def forward(self):
            return 1

    with pytest.raises(NotImplementedError, match="Rename its forward"):
        Ported()()


def test_sequential_takes_lists_names_and_functions():
    layers = nn.Sequential([Echo(), str.upper], OrderedDict(last=lambda x: x + "?"))
    layers.append(lambda x: x * 2)
    assert list(layers.keys()) == ["0", "1", "last", "3"]
    assert layers("a") == "A?A?"
    assert layers[1:2] == [str.upper]
    layers.last, layers[-1] = nn.Identity(1, any=2), str.lower
    assert (layers("a"), len(layers), layers["last"]) == ("a", 4, layers.children()[1])
    with pytest.raises(TypeError, match="call it"):
        nn.Sequential(nn.ReLU)
    with pytest.raises(TypeError, match="cannot hold None"):
        nn.Sequential(None)


def test_parameter_lists_hold_parameters():
    module, source = nn.Module(), jt.ones(2).stop_grad()
    module.scales = nn.ParameterList([nn.Parameter(source), nn.Parameter(source, False)])
    assert list(module.state_dict()) == ["scales.0", "scales.1"]
    assert stopped(module) == ["scales.1"]
    assert source.is_stop_grad()


def test_make_module_appends_its_arguments():
    def joined(a, b, separator, end=""):
        return a + separator + b + end

    layer = jt.make_module(joined, 2)("-", end=".")
    assert layer("a", "b") == "a-b."
    assert str(layer) == "joined('-', end='.')"


def test_a_lone_process_is_its_own_root():
    Net().mpi_param_broadcast()
    with pytest.raises(ValueError, match="root=1"):
        Net().mpi_param_broadcast(1)
