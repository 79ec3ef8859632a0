import copy
import importlib

import pytest
from differential import agree
from module_twins import filled, normal

import jitloom.torch
from jitloom.torch.nn.utils import prune

pytestmark = pytest.mark.usefixtures("on_reference")


def pruning(torch):
    return importlib.import_module(f"{torch.__name__}.nn.utils.prune")


def conv(torch):
    return filled(torch, torch.nn.Conv1d(4, 5, 2))


@pytest.mark.parametrize(
    "steps",
    [
        [("identity",)],
        [("l1_unstructured", 0.3)],
        [("l1_unstructured", 7), ("l1_unstructured", 0.5), ("l1_unstructured", 0)],
        [("ln_structured", 2, 2, 0), ("ln_structured", 0.5, 1, 1), ("l1_unstructured", 3)],
        [("l1_unstructured", 0.4), ("ln_structured", 1, float("inf"), -1)],
    ],
    ids=str,
)
def test_masks_gradients_and_removal(steps):
    def snippet(torch):
        layer, prune = conv(torch), pruning(torch)
        original = layer.weight
        for method, *args in steps:
            getattr(prune, method)(layer, "weight", *args)
        layer(torch.tensor(normal(2, 4, 3))).square().sum().backward()
        pruned = copy.deepcopy(layer.state_dict()), original.grad, prune.is_pruned(layer)
        prune.remove(layer, "weight")
        return pruned, layer.state_dict(), layer.weight is original, prune.is_pruned(layer)

    agree(snippet)


def test_global_pruning_with_scores():
    def snippet(torch):
        layer, prune = conv(torch), pruning(torch)
        places = [(layer, "weight"), (layer, "bias")]
        prune.global_unstructured(places, prune.L1Unstructured, amount=0.3)
        scores = {(layer, "bias"): torch.arange(5.0) / 9}
        prune.global_unstructured(places, prune.L1Unstructured, scores, amount=10)
        return layer.state_dict(), layer.weight, layer.bias

    agree(snippet)


def test_random_pruning_takes_the_amount():
    layer = prune.random_structured(conv(jitloom.torch), "weight", 2, 0)
    assert sorted(layer.weight_mask.sum((1, 2)).tolist()) == [0, 0, 8, 8, 8]
    assert prune.random_unstructured(layer, "weight", 0.25).weight_mask.sum().item() == 18


@pytest.mark.parametrize("amount", [-1, 1.5, 41])
def test_a_bad_amount_changes_nothing(amount):
    layer = conv(jitloom.torch)
    with pytest.raises(ValueError, match="amount"):
        prune.l1_unstructured(layer, "weight", amount)
    assert (list(layer.state_dict()), prune.is_pruned(layer)) == (["weight", "bias"], False)
