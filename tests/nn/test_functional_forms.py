"""Weight norm, Jacobian products, and attention as a function."""

import numpy as np
import pytest
import torch
from array_cases import REFUSED
from op_table import OpCase, booleans, check_case, normal

import jitloom as jt
from jitloom import attention, gradfunctional, nn
from jitloom.weightnorm import remove_weight_norm, weight_norm


@pytest.fixture(autouse=True)
def _uncompiled():
    """All of these are made of ops that are tested on every device."""
    with jt.flag_scope(device="reference"):
        yield


def normed(x, length, direction):
    layer = weight_norm(nn.Linear(3, 2, bias=False), "weight", 1)
    layer.weight_g, layer.weight_v = length, direction
    return layer(x)


def curve(x, y):
    return (x * y).sin(), (x * x).sum(0)


def product(name):
    def run(module, x, y, *v):
        outputs, products = getattr(module, name)(curve, (x, y), v, create_graph=True)
        return *outputs, *products

    inputs = [normal(2, 3), normal(3)] * 2
    oracle = torch.autograd.functional
    return OpCase(name, lambda *a: run(gradfunctional, *a), lambda *a: run(oracle, *a), inputs)


def attending(name, extra, options):
    def run(module, q, k, weight, bias, out, *more):
        settings = dict.fromkeys(("bias_k", "bias_v", "out_proj_bias")) | options(*more)
        return module.multi_head_attention_forward(
            q,
            k,
            k * 2,
            4,
            2,
            weight,
            bias,
            add_zero_attn=True,
            dropout_p=0.5,
            training=False,
            out_proj_weight=out,
            **settings,
        )

    inputs = [normal(3, 2, 4), normal(5, 2, 4), normal(12, 4), normal(12), normal(4, 4), *extra]
    oracle = torch.nn.functional
    return OpCase(name, lambda *a: run(attention, *a), lambda *a: run(oracle, *a), inputs)


CASES = [
    OpCase(
        "weight_norm",
        normed,
        lambda x, g, v: x @ torch._weight_norm(v, g, 0).T,
        [normal(4, 3), normal(2, 1), normal(2, 3)],
    ),
    product("vjp"),
    product("jvp"),
    attending(
        "attention with biases",
        [normal(1, 1, 4), booleans(2, 5)],
        lambda b, mask: {"bias_k": b, "bias_v": -b, "key_padding_mask": mask},
    ),
    attending(
        "attention with static keys",
        [normal(4, 5, 2), normal(3, 5)],
        lambda s, mask: {"static_k": s, "static_v": s * 3, "attn_mask": mask},
    ),
    attending(
        "attention with separate weights",
        [normal(4, 4)],
        lambda w: {
            "use_separate_proj_weight": True,
            "q_proj_weight": w,
            "k_proj_weight": -w,
            "v_proj_weight": w * w,
        },
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, rng):
    check_case(case, rng)


def test_weight_norm_trains_and_comes_off_again():
    layer, x = nn.Linear(3, 2), jt.randn(4, 3)
    before = layer(x).numpy()
    np.testing.assert_allclose(weight_norm(layer)(x).numpy(), before, 0, 1e-6)
    optimizer = nn.SGD(layer.parameters(), 0.1)
    for _ in range(2):
        optimizer.step(layer(x).sqr().mean())
    remove_weight_norm(layer)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert layer(x).sqr().mean().item() < np.square(before).mean()


def test_weight_norm_keeps_a_frozen_weight_frozen_and_no_other():
    frozen = weight_norm(nn.Linear(3, 2).requires_grad_(False))
    assert not any(each.requires_grad for each in frozen.parameters())
    assert not remove_weight_norm(frozen).weight.requires_grad
    evaluated = weight_norm(nn.Linear(3, 2).eval()).train()
    assert evaluated.weight_g.requires_grad
    assert evaluated.weight_v.requires_grad


def test_jacobian_products_of_unused_and_repeated_inputs():
    x = jt.array([3.0]).stop_grad()
    with jt.no_grad():
        _, grads = gradfunctional.vjp(lambda a, b, c: a * a * b, (x, x, x))
    assert [grad.item() for grad in grads] == [18, 9, 0]
    assert gradfunctional.jvp(lambda a: a * a, x)[1].item() == 6
    with pytest.raises(jt.GradientError, match="an input, number 1"):
        gradfunctional.vjp(lambda a, b: a, (x, x), strict=True)
    with pytest.raises(jt.GradientError, match="a result, number 1"):
        gradfunctional.jvp(lambda a: (a, jt.ones(1)), x, strict=True)


def attend(width=4, weight=(12, 4), bias_k=None, **options):
    x, weight = jt.ones(2, 1, 4), weight and jt.ones(weight)
    return nn.multi_head_attention_forward(
        x, x, x, width, 2, weight, None, bias_k, None, False, 0, jt.ones(4, 4), None, **options
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: weight_norm(nn.ReLU()), "no Var 'weight'"),
        (lambda: weight_norm(weight_norm(nn.Linear(1, 1))), "already"),
        (lambda: remove_weight_norm(nn.Linear(1, 1)), "no weight_norm"),
        (lambda: gradfunctional.vjp(jt.exp, jt.ones(2)), "needs a v"),
        (lambda: gradfunctional.jvp(lambda x: 1, jt.ones(1)), "float Vars"),
        (lambda: attend(width=6), "width of 6"),
        (lambda: attend(weight=None), "in_proj_weight"),
        (lambda: attend(bias_k=jt.ones(1, 1, 4)), "both"),
        (lambda: attend(static_k=jt.ones(2, 2)), "static_k"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(REFUSED, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, count: nn.conv1d(x, jt.ones(2, 1, 1), groups=count),
        lambda x, count: nn.conv_transpose1d(x, jt.ones(2, 1, 1), groups=count),
        lambda x, count: nn.group_norm(x, count),
        lambda x, count: nn.one_hot(x[..., 0].int32(), count),
    ],
)
def test_a_count_may_be_a_float_but_not_a_fraction(call):
    assert call(jt.ones(1, 2, 2), 2.0).shape == [1, 2, 2]
    with pytest.raises(ValueError, match="whole number"):
        call(jt.ones(1, 2, 2), 2.5)


def test_batch_norm_names_what_it_cannot_do_without():
    with pytest.raises(TypeError, match="running_mean"):
        nn.batch_norm(jt.ones(2, 3), None, None, training=True)
    with pytest.raises(TypeError, match="momentum"):
        nn.BatchNorm(3, momentum=None)(jt.ones(2, 3))
