"""Parametrizations, and the other helpers that replace a module's tensors, beside PyTorch's."""

import pytest
from differential import agree
from module_twins import filled, normal

pytestmark = pytest.mark.usefixtures("on_reference")
X = normal(4, 3)


def linear(torch):
    return filled(torch, torch.nn.Linear(3, 2))


def doubled(torch, **methods):
    step = type("Doubled", (torch.nn.Module,), {"forward": lambda self, w: w * 2, **methods})()
    return torch.nn.utils.parametrize.register_parametrization(linear(torch), "weight", step)


def refusal(self, weight):
    raise NotImplementedError


def test_an_inverse_that_refuses_counts_as_the_identity_at_first():
    agree(lambda torch: doubled(torch, right_inverse=refusal).weight)


@pytest.mark.parametrize(
    ("methods", "dtype"),
    [
        ({}, "float32"),
        ({"right_inverse": refusal}, "float32"),
        ({"right_inverse": lambda self, w: w / 2}, "float64"),
    ],
)
def test_a_weight_that_could_not_be_read_back_cannot_be_set(methods, dtype):
    def run(torch):
        doubled(torch, **methods).weight = torch.ones(2, 3, dtype=getattr(torch, dtype))

    agree(run, raises=True)


def test_setting_a_weight_sets_its_original():
    def run(torch):
        halved = doubled(torch, right_inverse=lambda self, w: w / 2)
        spectral = torch.nn.utils.parametrizations.spectral_norm(linear(torch))
        halved.weight = spectral.weight = torch.tensor(X[:2])
        return halved.state_dict(), spectral.parametrizations.weight.original

    agree(run)


def test_training_goes_on_after_a_weight_norm_is_removed():
    def run(torch):
        layer = torch.nn.utils.parametrizations.weight_norm(linear(torch))
        layer(torch.tensor(X)).sum().backward()
        torch.nn.utils.parametrize.remove_parametrizations(layer, "weight")
        layer(torch.tensor(X)).sum().backward()
        return layer.weight, layer.weight.grad

    agree(run)


def test_a_removed_spectral_norm_leaves_nothing_in_the_state_dict():
    def run(torch):
        utils = torch.nn.utils
        state = utils.remove_spectral_norm(utils.spectral_norm(linear(torch))).state_dict()
        return list(state), dict(state._metadata)

    agree(run)


def test_a_fused_norm_keeps_a_frozen_bias_frozen():
    def run(torch):
        layer, norm = linear(torch).eval(), filled(torch, torch.nn.BatchNorm1d(2)).eval()
        layer.bias.requires_grad_(False)
        return list(torch.nn.utils.fuse_linear_bn_eval(layer, norm).parameters())

    agree(run)
