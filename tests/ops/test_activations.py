from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from layer_table import layer_case
from op_table import OpCase, check_case, given, normal, uniform

import jitloom as jt
from jitloom import nn

PAIRS = {
    "ReLU": (nn.ReLU(), F.relu),
    "ReLU6": (nn.ReLU6(), F.relu6),
    "LeakyReLU": (nn.LeakyReLU(), F.leaky_relu),
    "LeakyReLU(0.2)": (nn.Leaky_relu(scale=0.2), lambda x: F.leaky_relu(x, 0.2)),
    "ELU": (nn.ELU(0.5), lambda x: F.elu(x, 0.5)),
    "GELU": (nn.GELU(), F.gelu),
    "GELU(tanh)": (nn.GELU("tanh"), partial(F.gelu, approximate="tanh")),
    "SiLU": (nn.SiLU(), F.silu),
    "Mish": (nn.Mish(), F.mish),
    "Sigmoid": (nn.Sigmoid(), torch.sigmoid),
    "Tanh": (nn.Tanh(), torch.tanh),
    "Softplus": (nn.Softplus(2, 5), lambda x: F.softplus(x, 2, 5)),
    "hardtanh": (lambda x: nn.hardtanh(x, -2, 1), lambda x: F.hardtanh(x, -2, 1)),
    "log_sigmoid": (nn.log_sigmoid, F.logsigmoid),
}


def together(name, x, dtype):
    """All of `PAIRS` in one flush."""
    ours, theirs = zip(*PAIRS.values(), strict=True)
    return OpCase(
        name, lambda x: [f(x) for f in ours], lambda x: [f(x) for f in theirs], [x], 1, dtype
    )


CASES = [
    *(OpCase(name, *pair, [uniform(-8, 8, 3, 11)], order=2) for name, pair in PAIRS.items()),
    *(
        together(dtype, normal(19, dtype=dtype), dtype)
        for dtype in ("float16", "bfloat16", "float64")
    ),
    together("extremes and corners", given([-1000, -100, -2, 0, 1, 6, 100, 1000]), "float32"),
    together("empty", normal(0, 3), "float32"),
    OpCase("softmax", nn.Softmax(1), lambda x: x.softmax(1), [normal(2, 5, 3)], order=2),
    OpCase(
        "softmax of all", nn.softmax, lambda x: x.flatten().softmax(0).reshape(2, 3), [normal(2, 3)]
    ),
    OpCase(
        "softmax float16",
        nn.Softmax(-1),
        lambda x: x.softmax(-1),
        [normal(3, 9, dtype="float16")],
        dtype="float16",
    ),
    OpCase(
        "softmax masked",
        nn.Softmax(0),
        lambda x: x.softmax(0),
        [given([1e4, 1e4 - 1, -np.inf])],
        order=0,
    ),
    OpCase(
        "log_softmax",
        nn.LogSoftmax(-1),
        lambda x: x.log_softmax(-1),
        [uniform(-90, 90, 3, 7)],
        order=2,
    ),
    OpCase(
        "logsumexp",
        lambda x: nn.logsumexp(x, 1),
        lambda x: x.logsumexp(1),
        [uniform(90, 99, 2, 4, 3)],
        order=2,
    ),
    OpCase(
        "logsumexp infinite",
        lambda x: nn.logsumexp(x, 1, True),
        lambda x: x.logsumexp(1, True),
        [given([[-np.inf, -np.inf], [np.inf, 0]])],
        order=0,
    ),
    layer_case("PReLU", nn.PReLU, torch.nn.PReLU(), [normal(7)], order=2),
    layer_case("PReLU by channel", partial(nn.PReLU, 3), torch.nn.PReLU(3), [normal(2, 3, 4)]),
]

BAD_CALLS = [
    (lambda: nn.gelu(jt.ones(2), "fast"), ValueError, "fast"),
    (lambda: nn.softmax(jt.ones(2, 3), 2), jt.AxisError, "axis 2"),
    (lambda: nn.PReLU(3)(jt.ones(2, 4)), jt.ShapeError, "3 channels"),
    (lambda: nn.hardtanh(jt.ones(2), 1, 0), ValueError, "above"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
