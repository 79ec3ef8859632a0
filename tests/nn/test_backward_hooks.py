import pytest

import jitloom as jt
from jitloom import nn


class Product(nn.Module):
    def execute(self, x, factor):
        return x * factor


def numbers(grads):
    return [None if grad is None else grad.item() for grad in grads]


def test_a_hook_sees_both_ends_of_each_call(device):
    layer, seen, x = Product(), [], jt.array([1.0])
    layer.register_backward_hook(lambda *args: seen.append([*map(numbers, args[1:])]))
    assert jt.grad(layer(layer(x, 2), 3) * 5, x).item() == 30
    assert seen == [[[15, None], [5]], [[30, None], [15]]]
    layer.remove_backward_hook()
    jt.grad(layer(x, 2), x)
    assert len(seen) == 2


def test_hooks_replace_gradients_until_they_are_removed(device):
    layer, x = Product(), jt.array([1.0])
    layer.register_output_backward_hook(lambda grads: grads[0] + 1)
    layer.register_input_backward_hook(lambda grads: (grads[0] * 10, None))
    assert jt.grad(layer(x, 3), x).item() == 60
    layer.remove_input_backward_hook()
    assert jt.grad(layer(x, 3), x).item() == 6
    layer.remove_output_backward_hook()
    assert jt.grad(layer(x, 3), x).item() == 3


def test_several_results_keep_their_container(device):
    layer, seen, x = jt.make_module(lambda x: [x * 2, x * 3])(), [], jt.array([1.0])
    with layer.register_output_backward_hook(lambda grads: seen.append(numbers(grads))):
        results = layer(x)
    assert isinstance(results, list)
    assert jt.grad(results[1], x).item() == 3
    assert seen == [[None, 1]]


def test_a_hook_must_be_callable():
    with pytest.raises(TypeError, match="callable"):
        Product().register_backward_hook(3)


def test_float_auto_follows_the_flags():
    layer = nn.Linear(2, 2)
    with jt.flag_scope(amp_level=5):
        assert layer.float_auto().weight.dtype == "float16"
    assert layer.float_auto().weight.dtype == "float32"
