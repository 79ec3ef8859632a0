import importlib
import sys

import einops as library
import numpy as np
import pytest
from op_table import OpCase, booleans, check_case, normal

import jitloom as jt
from jitloom import einops, nn
from jitloom.einops.layers.jittor import EinMix, Rearrange, Reduce

OPS = {
    "rearrange": lambda e, x: e.rearrange(x, "b (h i) w -> w h (i b)", i=2),
    "two axes stay": lambda e, x: e.rearrange(x[0], "(a b) c -> a b c", a=2),
    "a list": lambda e, x: e.rearrange([x, x * 2], "n b h w -> b (n h) w"),
    "repeat": lambda e, x: e.repeat(x, "b h w -> b r (h s) w", r=2, s=3),
    "mean": lambda e, x: e.reduce(x, "b (h i) w -> b h 1", "mean", i=2),
    "max of all": lambda e, x: e.reduce(x, "... ->", "max"),
    "einsum": lambda e, x: e.einsum(x, x, "batch row k, batch column k -> row column"),
    "pack": lambda e, x: e.unpack(*e.pack([x, x[:, 0]], "b * w"), "b * w"),
}
CASES = [
    OpCase(name, lambda x, op=op: op(einops, x), lambda x, op=op: op(library, x), [normal(2, 4, 3)])
    for name, op in OPS.items()
]
CASES += [
    OpCase(
        "any", lambda x: einops.reduce(x, "a b -> b", "any"), lambda x: x.any(0), [booleans(2, 9)]
    ),
    OpCase(
        "layers",
        nn.Sequential(Rearrange("a b c -> c (a b)"), Reduce("c d -> c", "sum")),
        lambda x: x.sum((0, 1)),
        [normal(2, 4, 3)],
    ),
]


@pytest.fixture(autouse=True)
def _uncompiled():
    with jt.flag_scope(device="reference"):
        yield


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, rng):
    check_case(case, rng)


def test_einmix_is_a_linear_layer():
    layer, x = EinMix("b (t c) -> b t d", "c d", "d", c=3, d=2), jt.randn(5, 12)
    weight, bias = (each.numpy() for each in layer.parameters())
    np.testing.assert_allclose(
        layer(x).numpy(), x.numpy().reshape(5, 4, 3) @ weight + bias, 0, 1e-5
    )


def test_shapes_and_errors():
    x = jt.ones(2, 3)
    assert einops.parse_shape(x, "a _") == {"a": 2}
    assert einops.asnumpy(x).tolist() == x.tolist()
    with pytest.raises(einops.EinopsError, match="divide"):
        einops.rearrange(x, "a (b c) -> a b c", c=2)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "einops", None)
    monkeypatch.delitem(sys.modules, "jitloom.einops")
    monkeypatch.delitem(sys.modules, "jitloom._jittor.einops")
    with pytest.raises(ModuleNotFoundError, match=r"jitloom\[einops\]"):
        importlib.import_module("jitloom.einops")
