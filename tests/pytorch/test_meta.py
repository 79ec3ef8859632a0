"""Tensors that have a shape and a dtype but no data, and giving modules data afterwards."""

import copy
import gc
import pickle

import numpy as np
import pytest
from differential import agree

import jitloom as jt
import jitloom.torch as torch
from jitloom._engine.backends.base import META

pytestmark = pytest.mark.usefixtures("on_reference")


def described(result):
    if isinstance(result, tuple | list):
        return [described(each) for each in result]
    return str(result.device), tuple(result.shape), str(result.dtype), result.requires_grad


def evaluated(torch, source):
    names = {"x": torch.empty(3, 4, device="meta"), "real": torch.ones(3, 4), "np": np}
    names |= {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "copy": copy}
    return eval(source, names | {"pickle": pickle})


@pytest.mark.parametrize(
    "source",
    [
        "x + 1, x * torch.tensor(2.0), x @ x.T, x.sum(0), x.long(), x > 0, x.max(1), x.sort()",
        "x[0], x[:, [0, 2]], x[torch.tensor([1])], x.view(-1)[2:].add_(1), torch.cat([x] * 5)",
        "x.copy_(real), x.fill_(1), x[1].copy_(real[0]), x.__setitem__(0, real[0]) or x",
        "F.conv1d(x[None], x.new_ones(2, 3, 2)), F.dropout(x), F.pdist(x), x.bernoulli(0.5)",
        "torch.fft.rfft(x).abs(), x.to(torch.complex64).real, torch.linalg.svd(x), x[:, 1:].det()",
        "real.to('meta'), torch.tensor([1], device='meta'), torch.arange(5, device='meta')",
        "torch.eye(2, device='meta'), torch.linspace(0, 1, 3, device='meta'), real.to(x)",
        "torch.ones_like(x, device='cpu'), x.detach(), x.data, nn.Parameter(x), x.clone()",
        "copy.deepcopy([x, x[1], nn.Parameter(x)]), pickle.loads(pickle.dumps(x))",
        "nn.LSTM(4, 2, device='meta')(x)[0], nn.BatchNorm1d(4, device='meta')(x)",
    ],
)
def test_ops_give_meta_tensors(source):
    agree(lambda torch: described(evaluated(torch, source)))


@pytest.mark.parametrize(
    "source",
    [
        *("x.sum().item()", "x.tolist()", "x.numpy()", "np.asarray(x)", "bool(x[0, 0])"),
        *("x.cpu()", "x.to('cpu', torch.half)", "x.nonzero()", "real.copy_(x)", "real + x"),
        *("real.__setitem__(0, x[0])", "torch.cat([real, x])", "real.long() * x.long()"),
        "nn.Linear(2, 2, device='meta').to('cpu')",
        "nn.Linear(2, 2).load_state_dict(nn.Linear(2, 2, device='meta').state_dict())",
    ],
)
def test_no_data_comes_out_of_one(source):
    agree(lambda torch: evaluated(torch, source), raises=True)


def test_a_layer_that_was_never_loaded_refuses_real_input():
    with pytest.raises(RuntimeError, match="same device"):
        torch.nn.Linear(2, 2, device="meta")(torch.ones(1, 2))


def test_a_block_concerns_only_factories_without_a_device():
    def snippet(torch):
        real = torch.tensor([3.0, 1.0, 2.0])
        with torch.device("meta"):
            made = torch.ones(2), torch.randn(2), torch.as_tensor([1]), torch.Tensor(2)
            kept = real[[0, 2]], torch.vander(real), real.quantile(0.5), torch.ones(1, device="cpu")
            drawn = [torch.nn.init.normal_(real.clone()).tolist() for _ in range(2)]
        return described(made), repr(made[0]), kept, drawn[0] != drawn[1]

    agree(snippet)


def test_a_huge_model_trains_at_no_cost():
    """Its weight would take four terabytes."""
    state = torch.get_rng_state().tolist()
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(1 << 20, 1 << 20), torch.nn.Dropout())
        torch.nn.init.orthogonal_(model[0].weight)
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.randn(8, 1 << 20, device="meta")).sum().backward()
        optimiser.step()
    jt.sync_all()
    assert described(model[0].weight.grad) == ("meta", (1 << 20, 1 << 20), "torch.float32", False)
    assert torch.get_rng_state().tolist() == state


def test_ops_stop_looking_once_the_last_one_is_gone():
    x = torch.empty(1, device="meta")
    assert META.is_in_use
    del x
    gc.collect()
    assert not META.is_in_use


def test_modules_get_new_parameters_on_the_way_to_and_from_meta():
    def snippet(torch):
        layer = torch.nn.Linear(2, 1)
        weight, state = layer.weight, {"weight": torch.ones(1, 2), "bias": torch.zeros(1)}
        layer.to("meta").half()
        steps = [described([weight, layer.weight])]
        with pytest.warns(UserWarning, match="no-op"):
            layer.load_state_dict(state)
        steps.append(described(layer.weight))
        steps.append(described(copy.deepcopy(layer).to_empty(device="cpu").weight))
        layer.load_state_dict(state, assign=True)
        skipped = torch.nn.utils.skip_init(torch.nn.Linear, 2, 3)
        return steps, layer(torch.ones(2)), described(skipped.weight)

    agree(snippet)


def test_a_compiled_function_takes_both_kinds():
    compiled = torch.compile(lambda x: x.sum(0) + 1)
    results = [compiled(torch.ones(2, 3, device=place)) for place in ("cpu", "meta", "cpu")]
    assert [(x.is_meta, x.shape) for x in results] == [(False, (3,)), (True, (3,)), (False, (3,))]
    assert results[2].tolist() == [3, 3, 3]


def test_a_living_meta_tensor_does_not_hinder_other_compiled_functions():
    def doublings(x):
        seen = [x]
        while seen[-1].sum() < 4:
            seen.append(seen[-1] * 2)
        return torch.stack(seen).sum(1)

    bystander = torch.empty(1, device="meta")
    assert torch.compile(doublings, fullgraph=True)(torch.ones(1)).tolist() == [1, 2, 4]
    assert bystander.is_meta


def test_tensors_swap_all_that_they_are():
    def snippet(torch):
        weight = torch.nn.Parameter(torch.empty(3, device="meta"))
        loaded, other = torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([1j])
        loaded.note, loaded.grad, alias = "loaded", torch.ones(2), loaded.detach()
        torch.utils.swap_tensors(weight, loaded)
        weight.square().sum().backward()
        alias.add_(1)
        torch.utils.swap_tensors(loaded, other)
        kinds = [type(x).__name__ for x in (weight, loaded, other)]
        return kinds, weight, weight.grad, weight.note, loaded * 2, described(other)

    agree(snippet)


def test_a_copied_parameter_has_storage_of_its_own_and_no_gradient():
    def snippet(torch):
        flat = torch.zeros(4)
        weight = torch.nn.Parameter(flat[:2])
        weight.grad = torch.ones(2)
        copied_flat, copied = copy.deepcopy([flat, weight])
        copied_flat += 1
        return copied, copied.grad, torch.nn.Linear(1, 1).share_memory().weight.is_shared()

    agree(snippet)
