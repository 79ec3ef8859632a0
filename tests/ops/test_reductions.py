import numpy as np
import pytest
import torch
from array_cases import REFUSED, assert_all_equal, both
from op_table import OpCase, booleans, check_case, given, integers, normal, uniform
from torch.linalg import vector_norm

import jitloom as jt

NAN, INF = np.nan, np.inf
AXES = [((0, 1, 2), False), (0, False), (-1, True), ((0, 2), True)]
ORDERS = [1, 2, 3, 1.5, INF, -INF]


def over_axes(name, reference, dtype="float32", **options):
    return OpCase(
        f"{name} {dtype}",
        lambda x: [getattr(x, name)(dim, keepdims=keep) for dim, keep in AXES],
        lambda x: [reference(x, dim, keepdim=keep) for dim, keep in AXES],
        [normal(3, 4, 19, dtype=dtype)],
        dtype=dtype,
        **options,
    )


CASES = [
    over_axes("sum", torch.sum),
    over_axes("sum", torch.sum, "bfloat16"),
    over_axes("mean", torch.mean),
    over_axes("mean", torch.mean, "float16"),
    over_axes("max", torch.amax),
    over_axes("min", torch.amin, "float64"),
    over_axes("var", lambda x, dim, keepdim: x.var(dim, correction=0, keepdim=keepdim), order=2),
    over_axes("std", torch.std),
    over_axes("logsumexp", torch.logsumexp),
    both(
        "unbiased variance",
        lambda x: x.var(1, unbiased=True),
        [uniform(1000, 1001, 2, 50)],
        tolerance=1e-3,
    ),
    both("prod", lambda x: [x.prod(), x.prod(0), x.prod(1, keepdim=True)], [normal(3, 5)], order=2),
    both("prod at zeros", lambda x: x.prod(1), [given([[2, 0, 3], [0, 0, 4], [1, 2, 3]])]),
    both(
        "of nothing", lambda x: [x.sum(), x.sum(0), x.prod(0), x.mean(0), x.sum(1)], [normal(0, 3)]
    ),
    both("of one", lambda x: [x.sum(), x.max(), x.mean(), x.prod()], [normal(1, 1)]),
    both("counting a mask", lambda x: [x.sum(), x.sum(0)], [booleans(300, 3)], dtype="int32"),
    OpCase(
        "mean of integers",
        jt.mean,
        lambda x: x.double().mean(),
        [integers(100, 127, 50, dtype="int8")],
        dtype="float32",
    ),
    both(
        "any and all",
        lambda x: [x.any(), x.all(), x.any(0), x.all(-1), x[:0].all()],
        [integers(-1, 2, 19, 2)],
        dtype="bool",
    ),
    OpCase(
        "argmax",
        lambda x: [*x.argmax(1), *x.argmin(0, keepdims=True)],
        lambda x: [*x.max(1)[::-1], *x.min(0, keepdim=True)[::-1]],
        [normal(5, 37)],
        dtype="int32",
    ),
    OpCase(
        "argmax of ties and NaN",
        lambda x: x.argmax(1),
        lambda x: x.max(1)[::-1],
        [given([[1, 3, 3], [2, NAN, NAN], [-INF, -INF, -INF]])],
        order=0,
    ),
    OpCase(
        "norm",
        lambda x: [x.norm(p) for p in ORDERS] + [x.norm(dim=None), x.norm(k=1, dim=0)],
        lambda x: [vector_norm(x, p, -1) for p in ORDERS] + [x.norm(), x.abs().sum(0)],
        [normal(3, 9)],
    ),
    OpCase(
        "norm at zero",
        lambda x: [x.norm(p) for p in (2, 1, 3, 0)],
        lambda x: [*(vector_norm(x, p, -1) for p in (2, 1, 3)), (x != 0).sum(-1) + x[:, 0] * 0],
        [given([[0, 0], [0, 2]])],
    ),
    OpCase(
        "norm with a floor",
        lambda x: x.norm(eps=4.0),
        lambda x: x.norm(dim=-1).clamp(2),
        [given([[0, 1], [3, 4]])],
    ),
    OpCase(
        "normalize",
        lambda x: [x.normalize(), x.normalize(1, 0)],
        lambda x: [x / x.norm(dim=1, keepdim=True), x / x.abs().sum(0)],
        [normal(3, 9)],
        order=2,
    ),
    OpCase(
        "softmax",
        lambda x: [x.softmax(), x.softmax(0), x.softmax(-1, log=True)],
        lambda x: [x.flatten().softmax(0).view(3, 9), x.softmax(0), x.log_softmax(-1)],
        [normal(3, 9)],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


def test_every_tied_extreme_gets_the_whole_gradient(device):
    x = jt.array([1.0, 3.0, 3.0])
    assert_all_equal([(jt.grad(x.max(), x), [0, 1, 1]), (jt.grad(x.argmax(0)[1], x), [0, 1, 0])])


def test_no_spread_gives_zeros_rather_than_a_floor(device):
    x, zeros = jt.ones(4), jt.zeros(1, 4).half()
    assert_all_equal([(x.std(), 0), (jt.grad(x.std(), x), [0] * 4), (zeros.normalize(), zeros)])


def test_nan_wins_an_extreme_from_any_position(device):
    x = jt.array(np.where(np.eye(37), NAN, 1))
    assert_all_equal([(op(axis), [NAN] * 37) for op in (x.max, x.min) for axis in (0, 1)])


def test_a_long_sum_does_not_drift(device):
    x = jt.array(np.full((1 << 19, 2), 0.7))
    np.testing.assert_allclose([x.mean().item(), *x.mean(0).numpy()], 0.7, rtol=1e-5)


def test_reducing_by_name_and_with_either_keyword(device):
    x = jt.array([[1, 3], [5, 7]])
    assert_all_equal(
        [
            (x.reduce("bitwise_xor", 0), [4, 4]),
            (x.reduce("maximum", dims=[1]), [3, 7]),
            (x.sum(dims=(0, 1), keepdim=True), [[16]]),
            (x.any_(0), [1, 1]),
        ]
    )
    assert (jt.all_equal(x, x), jt.all_equal(x, x.t())) == (True, False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.sum(2), "axis 2"),
        (lambda x: x.sum([0, -2]), "twice"),
        (lambda x: x.sum(0, dims=[1]), "not both"),
        (lambda x: x[:0].max(0), "no elements"),
        (lambda x: x[:0].argmax(0), "no elements"),
        (lambda x: x.reduce("median"), "cannot reduce"),
        (lambda x: x.reduce("bitwise_or"), "integers or booleans"),
        (lambda x: x.norm("fro"), "a number as p"),
        (lambda x: x.norm(1, k=3), "p or k"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(REFUSED, match=message):
        call(jt.zeros(3, 4))
