import numpy as np
import pytest
import torch

import jitloom as jt
from jitloom import init, nn


@pytest.fixture(autouse=True)
def _fresh():
    yield
    jt.clean()


@jt.var_scope("model", unique=True)
def model(x):
    x = nn.conv(x, 2, 3, 3, 1, stride=2).reshape(x.shape[0], -1)
    return nn.linear(nn.linear(x, 5), n=1)


def test_the_forms_that_take_sizes_make_their_vars_once(device, rng):
    data = rng.standard_normal((2, 2, 4, 4)).astype(np.float32)
    with jt.no_grad():
        model(jt.array(data))
    y, found = model(jt.array(data)), jt.find_vars("model")
    assert [v.name() for v in found] == [
        "model/conv_0/var_0",
        "model/linear_0/var_0",
        "model/linear_0/var_1",
        "model/linear_1/var_0",
        "model/linear_1/var_1",
    ]
    assert all(v.requires_grad for v in found)
    jt.sync([y, *found])
    kernel, w0, b0, w1, b1 = (torch.tensor(v.numpy()) for v in found)
    hidden = torch.conv2d(torch.tensor(data), kernel, None, 2, 1).flatten(1)
    np.testing.assert_allclose(y.numpy(), (hidden @ w0.T + b0) @ w1.T + b1, atol=1e-5)


def test_only_unique_names_are_reached_again():
    def made(unique):
        with jt.var_scope("block", unique=unique):
            return jt.make_var([2], init=init.constant)

    assert made(True) is made(True)
    assert [made(False).name() for _ in "ab"] == ["block_0/var_0", "block_1/var_0"]
    assert len(jt.find_vars("block")) == 1
    assert len(jt.find_vars()) == 3


def test_a_scope_sets_flags_and_is_left_on_an_error():
    with jt.var_scope("outer", no_grad=1):
        assert jt.flags.no_grad
        with pytest.raises(ValueError, match="needs an init"), jt.var_scope("inner"):
            jt.make_var([1])
        assert jt.make_var(init=[1, 2], name="w", unique=True).name() == "outer_0/w"
    assert not jt.flags.no_grad


def test_a_var_cannot_be_reached_as_another_type():
    jt.make_var([2], init=nn.get_init_var_rand, name="w", unique=True)
    with pytest.raises(jt.ShapeError, match=r"\[3\]"):
        jt.make_var([3], name="w", unique=True)
    with pytest.raises(jt.DTypeError, match="float16"):
        jt.make_var([2], "float16", name="w", unique=True)
