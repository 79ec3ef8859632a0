"""Fused updates, where a subclass or a mode expects to see the ops."""

import importlib
from contextlib import nullcontext

import pytest
from differential import agree

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")

UPDATES = "add_", "mul_", "lerp_", "addcmul_", "addcdiv_"


def damped(func, args, kwargs):
    """Each in-place update of a vector adds or multiplies by half as much."""
    is_update = getattr(func, "__name__", "") in UPDATES and args[0].ndim
    return func(*((args[0], args[1] * 0.5, *args[2:]) if is_update else args), **(kwargs or {}))


def damping_mode(torch):
    class Damping(importlib.import_module(f"{torch.__name__}.overrides").TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return damped(func, args, kwargs)

    return torch.Tensor, Damping()


def damping_subclass(torch):
    class Damped(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if getattr(func, "__name__", "") not in UPDATES:
                return super().__torch_function__(func, types, args, kwargs)
            with torch._C.DisableTorchFunctionSubclass():
                return damped(func, args, kwargs)

    return Damped, nullcontext()


def damping_methods(torch):
    class Damped(torch.nn.Parameter):
        def add_(self, other, alpha=1):
            return super().add_(other, alpha=alpha / 2)

        def addcdiv_(self, first, second, value=1):
            return super().addcdiv_(first, second, value=value / 2)

    return Damped, nullcontext()


def idle_subclass(torch):
    return type("Idle", (torch.Tensor,), {}), nullcontext()


def device_mode(torch):
    return torch.Tensor, torch.device("cpu")


def idle_mode(torch):
    overrides = importlib.import_module(f"{torch.__name__}.overrides")
    return torch.Tensor, overrides.BaseTorchFunctionMode()


def prepared(torch, setting, source):
    kind, block = setting(torch)
    weight = torch.Tensor._make_subclass(kind, torch.tensor([1.0, -2.0, 3.0]), True)
    return weight, eval(source, {**vars(torch.optim), "p": [weight]}), block


def trained(torch, setting, source):
    weight, optimizer, block = prepared(torch, setting, source)
    for step in range(3):
        weight.grad = torch.tensor([0.5, 1.0 - step, -2.0])
        with block:
            optimizer.step()
    return weight, dict(sorted(optimizer.state[weight].items()))


@pytest.mark.parametrize("setting", [damping_mode, damping_subclass, damping_methods])
@pytest.mark.parametrize(
    "source",
    [
        "SGD(p, 0.1)",
        "SGD(p, 0.1, 0.9, 0.2, weight_decay=0.1, maximize=True)",
        "SGD(p, 0.1, 0.9, nesterov=True)",
        "Adam(p, 0.1, weight_decay=0.1, amsgrad=True)",
        "AdamW(p, 0.1, weight_decay=0.5)",
    ],
)
def test_an_override_changes_the_update_as_in_pytorch(setting, source):
    agree(lambda torch: trained(torch, setting, source))


@pytest.mark.parametrize("setting", [damping_mode, damping_subclass])
@pytest.mark.parametrize("name", ["RMSprop", "NAdam", "LBFGS"])
def test_the_other_optimisers_refuse_and_change_nothing(setting, name):
    weight, optimizer, block = prepared(ours, setting, f"{name}(p)")
    weight.grad = ours.ones(3)
    with block, pytest.raises(NotImplementedError, match=f"{name} updates .* one fused op"):
        optimizer.step(lambda: 1.0)
    assert weight.tolist() == [1, -2, 3]
    assert optimizer.state[weight].get("step", 0) == 0
    with block, ours._C.DisableTorchFunction():
        optimizer.step(lambda: 1.0)
    assert weight.tolist() != [1, -2, 3]


@pytest.mark.parametrize("setting", [idle_subclass, idle_mode, device_mode])
def test_what_overrides_nothing_is_not_refused(setting):
    agree(lambda torch: trained(torch, setting, "RMSprop(p, momentum=0.5)"))


def test_a_mode_sees_gradients_clipped():
    def clipped(torch):
        weight, _, block = prepared(torch, damping_mode, "None")
        weight.grad = torch.tensor([3.0, 0.0, -4.0])
        with block:
            total = torch.nn.utils.clip_grad_norm_([weight], 1.0, foreach=False)
        return total, weight.grad

    agree(clipped)


@pytest.mark.parametrize("layer", ["MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d"])
def test_a_pooling_layer_keeps_the_subclass_and_the_memory_format(layer):
    def pooled(torch):
        images = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last)
        result = getattr(torch.nn, layer)(2)(images.as_subclass(idle_subclass(torch)[0]))
        return type(result).__name__, result.stride()

    agree(pooled)
