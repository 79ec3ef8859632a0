from collections import OrderedDict

import numpy as np
import pytest
import torch

import jitloom as jt
from jitloom import nn


@pytest.fixture
def model(device):
    return nn.Sequential(OrderedDict(project=nn.Linear(2, 3), norm=nn.BatchNorm1d(3)))


def sevens(model):
    return {key: np.full(v.shape, 7.0) for key, v in model.state_dict().items()}


def count_sevens(model):
    return sum(bool((v == 7).all()) for v in model.state_dict(to="numpy").values())


@pytest.mark.parametrize(
    "convert",
    [
        jt.array,
        np.ndarray.tolist,
        np.float16,
        lambda x: torch.nn.Parameter(torch.tensor(x)),
        lambda x: torch.tensor(x).bfloat16(),
    ],
)
def test_values_of_any_kind_fill_the_same_vars_in_their_own_dtype(convert, model):
    before = model.parameters()
    model.load_parameters({key: convert(v) for key, v in sevens(model).items()})
    assert count_sevens(model) == 6
    assert all(
        a is b and a.dtype == "float32" for a, b in zip(before, model.parameters(), strict=True)
    )
    assert [p.requires_grad for p in before] == [True] * 4 + [False] * 2


def test_pytorchs_state_loads_without_its_batch_counter(model):
    theirs = torch.nn.Sequential(
        OrderedDict(project=torch.nn.Linear(2, 3), norm=torch.nn.BatchNorm1d(3))
    )
    x = torch.randn(5, 2)
    theirs(x)
    model.load_state_dict(theirs.state_dict(), strict=True)
    want = theirs.eval()(x).detach().numpy()
    np.testing.assert_allclose(model.eval()(jt.array(x.numpy())).numpy(), want, atol=1e-5)
    assert torch.equal(model.state_dict(to="torch")["norm.running_var"], theirs.norm.running_var)


@pytest.mark.parametrize("strict", [None, False, True])
def test_a_wrong_shape_raises_with_every_mismatch_and_changes_nothing(strict, model):
    state = sevens(model) | {"norm.bias": np.ones(4), "extra": np.ones(1)}
    del state["norm.weight"]
    message = (
        r"(?s)missing \(1\): norm.weight.*unexpected \(1\): extra.*norm.bias is \[4\], not \[3\]"
    )
    with pytest.raises(jt.ShapeError, match=message):
        model.load_parameters(state, strict)
    assert count_sevens(model) == 0


def test_a_partial_state_is_refused_or_warned_of_or_accepted_as_strict_says(model):
    state = {"project.bias": [7, 7, 7], "epoch": 3}
    with pytest.raises(ValueError, match=r"missing \(5\)"):
        model.load_parameters(state, strict=True)
    assert count_sevens(model) == 0
    with pytest.warns(UserWarning, match="epoch") as warnings:
        model.load_parameters(state)
    assert [each.filename for each in warnings] == [__file__]
    assert count_sevens(model) == 1
    assert model.load_parameters(state, strict=False).unexpected_keys == ["epoch"]


def test_a_state_of_which_nothing_fits_gets_advice(model):
    state = sevens(model)
    with pytest.raises(ValueError, match=r"Removing the prefix 'module\.' .* 6 of"):
        model.load_parameters({f"module.{key}": v for key, v in state.items()})
    with pytest.raises(ValueError, match=r"Adding the prefix '0\.'"):
        nn.Sequential(model).load_parameters(state)
    with pytest.raises(ValueError, match="one level down, under 'model'"):
        model.load_parameters({"model": state, "epoch": 3})
    with pytest.raises(TypeError, match="dict"):
        model.load_parameters(list(state.values()))
    assert count_sevens(model) == 0


def test_a_value_that_does_not_convert_changes_nothing(model):
    model.norm.count = jt.array([0])
    for huge in np.array(1 << 40), jt.array([1 << 40], "int64"):
        with pytest.raises(OverflowError):
            model.load_parameters(sevens(model) | {"norm.count": huge})
    with pytest.raises(ValueError, match=r"missing \(1\): norm.count"):
        model.load_parameters(sevens(model) | {"norm.count": "text"}, strict=True)
    assert count_sevens(model) == 0


def test_a_tied_var_loads_from_any_of_its_names(device):
    tied = nn.Sequential(nn.Embedding(2, 1), nn.Linear(1, 2, bias=False))
    tied[1].weight = tied[0].weight
    assert list(tied.state_dict()) == ["0.weight"]
    tied.load_parameters({"1.weight": [[1], [2]]}, strict=True)
    assert tied[0].weight.tolist() == [[1], [2]]
    tied.load_parameters(
        {"0.weight": [[3], [4]], "1.weight": jt.array([[3.0], [4.0]])}, strict=True
    )
    with pytest.raises(ValueError, match="tied"):
        tied.load_parameters({"0.weight": [[5], [6]], "1.weight": [[7], [8]]})
    assert tied[1].weight.tolist() == [[3], [4]]


def test_loaded_parameters_are_independent_of_their_source(model):
    source, data = nn.Linear(2, 3), np.ones((3, 2), np.float32)
    source.load_parameters({"weight": data}, strict=False)
    model.project.load_parameters(source.state_dict())
    data[:] = 5
    nn.SGD(source.parameters(), 1).step(source.weight.sum())
    assert (source.weight.numpy() == 0).all()
    assert (model.project.weight.numpy() == 1).all()


@pytest.mark.parametrize("name", ["model.safetensors", "model.pkl"])
def test_saving_and_loading_round_trip(name, model, tmp_path):
    other = nn.Sequential(OrderedDict(project=nn.Linear(2, 3), norm=nn.BatchNorm1d(3)))
    other.load_parameters(sevens(other))
    other.save(tmp_path / name)
    model.load(tmp_path / name)
    assert count_sevens(model) == 6


@pytest.mark.filterwarnings("ignore:.*placeholder")
def test_a_file_of_a_whole_pytorch_module_or_of_float8_loads(device, tmp_path):
    ours, theirs = nn.Linear(2, 1, bias=False), torch.nn.Linear(2, 1, bias=False)
    torch.save(theirs, tmp_path / "whole.pt")
    ours.load(tmp_path / "whole.pt")
    assert ours.weight.tolist() == theirs.weight.tolist()
    torch.save({"weight": torch.tensor([[0.5, -2]]).to(torch.float8_e4m3fn)}, tmp_path / "tiny.pt")
    ours.load(tmp_path / "tiny.pt")
    assert ours.weight.tolist() == [[0.5, -2]]
