from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from layer_table import check_sizes_generalise, layer_case
from op_table import OpCase, check_case, integers, normal

import jitloom as jt
from jitloom import nn


def row(name, function, x, weight, outputs, *, dtype="float32", order=1, **settings):
    inputs = [normal(*shape, dtype=dtype) for shape in (x, weight, (outputs,))]
    ours, theirs = (partial(getattr(side, function), **settings) for side in (nn, F))
    return OpCase(name, ours, theirs, inputs, order, dtype)


def layer(name, x, *args, **settings):
    ours, theirs = (partial(getattr(side, name), *args, **settings) for side in (nn, torch.nn))
    return layer_case(name, ours, theirs(), [normal(*x)])


SPREAD = "conv_transpose2d"
CASES = [
    row("plain", "conv2d", (2, 3, 6, 5), (4, 3, 3, 3), 4, padding=1, order=2),
    row(
        "uneven",
        "conv2d",
        (2, 2, 9, 8),
        (3, 2, 3, 2),
        3,
        stride=(2, 3),
        padding=(2, 1),
        dilation=(1, 2),
    ),
    row("grouped", "conv2d", (2, 4, 5, 5), (6, 2, 3, 3), 6, groups=2, stride=2, order=2),
    row("depthwise", "conv2d", (1, 3, 5, 5), (3, 1, 3, 3), 3, groups=3, padding=1),
    row("wide", "conv2d", (2, 16, 7, 7), (24, 16, 3, 3), 24, stride=2, padding=1),
    row("one element", "conv2d", (1, 1, 1, 1), (1, 1, 1, 1), 1),
    row("empty", "conv2d", (0, 2, 4, 4), (3, 2, 3, 3), 3),
    row("float16", "conv2d", (2, 3, 5, 5), (4, 3, 3, 3), 4, dtype="float16"),
    row("float64", "conv1d", (2, 4, 9), (6, 2, 3), 6, groups=2, dilation=2, dtype="float64"),
    row("3-d", "conv3d", (2, 2, 4, 5, 4), (3, 2, 2, 3, 2), 3, stride=(1, 2, 1), padding=1),
    row("spread", SPREAD, (2, 3, 4, 3), (3, 2, 4, 4), 2, stride=2, padding=1, order=2),
    row(
        "spread wide",
        SPREAD,
        (2, 24, 4, 4),
        (24, 16, 3, 3),
        16,
        stride=2,
        padding=1,
        output_padding=1,
    ),
    row(
        "spread uneven",
        SPREAD,
        (2, 4, 3, 4),
        (4, 3, 2, 3),
        6,
        groups=2,
        stride=(3, 1),
        padding=(0, 2),
        output_padding=(2, 1),
        dilation=(1, 2),
    ),
    row("spread from a point", SPREAD, (2, 5, 1, 1), (5, 3, 4, 4), 3, dtype="bfloat16"),
    row("spread empty", SPREAD, (0, 2, 3, 3), (2, 3, 2, 2), 3, stride=2),
    layer("Conv1d", (2, 3, 7), 3, 4, 3, stride=2, padding=1),
    layer("Conv2d", (2, 4, 5, 5), 4, 2, (1, 3), groups=2, bias=False),
    layer("Conv3d", (1, 2, 3, 3, 3), 2, 2, 2),
    layer("ConvTranspose1d", (2, 3, 4), 3, 2, 3, stride=2, output_padding=1),
    layer("ConvTranspose2d", (1, 4, 3, 3), 4, 6, 2, stride=2, groups=2),
    layer("ConvTranspose3d", (1, 2, 2, 3, 2), 2, 3, 3, stride=2, padding=1),
    layer("Linear", (2, 3, 5), 5, 4),
    OpCase("linear", nn.linear, F.linear, [normal(5), normal(3, 5), normal(3)], order=2),
    OpCase("linear empty", nn.linear, F.linear, [normal(0, 5), normal(3, 5)]),
    OpCase(
        "matmul_transpose",
        nn.matmul_transpose,
        lambda a, b: a @ b.T,
        [normal(2, 3, 4), normal(5, 4)],
    ),
    OpCase(
        "integer image",
        nn.conv,
        lambda x, w: F.conv2d(x.double(), w),
        [integers(0, 9, 1, 1, 3, 3), normal(1, 1, 2, 2)],
        dtype="float32",
    ),
]

BAD_CALLS = [
    (lambda: nn.Conv(3, 4, 3)(jt.ones(1, 2, 5, 5)), jt.ShapeError, r"\[1, 2, 5, 5\]"),
    (lambda: nn.Conv(3, 4, 3)(jt.ones(3, 5, 5)), jt.ShapeError, "batch, channels"),
    (lambda: nn.Conv(3, 4, 7)(jt.ones(1, 3, 5, 5)), jt.ShapeError, "cannot fit"),
    (lambda: nn.Conv(3, 4, 3, groups=2), jt.ShapeError, "2 groups"),
    (lambda: nn.Conv(3, 4, 3, stride=0), jt.ShapeError, "positive"),
    (lambda: nn.Conv(3, 4, 3, padding=-1), jt.ShapeError, "negative padding"),
    (lambda: nn.Conv(3, 4, (3, 3, 3)), jt.ShapeError, "one kernel_size or 2"),
    (lambda: nn.Conv(3, 4, 2.5), TypeError, "integers"),
    (
        lambda: nn.conv2d(jt.ones(1, 1, 3, 3), jt.ones(2, 1, 1, 1), jt.ones(3)),
        jt.ShapeError,
        "bias",
    ),
    (lambda: nn.ConvTranspose(3, 4, 3)(jt.ones(1, 4, 5, 5)), jt.ShapeError, "conv_transpose2d"),
    (
        lambda: nn.ConvTranspose(1, 1, 3, 2, 0, 2)(jt.ones(1, 1, 2, 2)),
        jt.ShapeError,
        "output_padding",
    ),
    (lambda: nn.ConvTranspose(1, 1, 1, padding=2)(jt.ones(1, 1, 2, 2)), jt.ShapeError, "nothing"),
    (lambda: nn.Linear(3, 4)(jt.ones(2, 5)), jt.ShapeError, r"\[2, 5\]"),
    (lambda: nn.linear(jt.ones(2, 5)), TypeError, "weight"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_layers_keep_jittors_class_names_and_attributes():
    layers = nn.Conv2d(2, 2, 1), nn.ConvTranspose2d(2, 2, 1, groups=2), nn.BatchNorm2d(2)
    assert [type(each).__name__ for each in layers] == ["Conv", "ConvTranspose", "BatchNorm"]
    assert layers[1].groups == 2
    assert not isinstance(nn.Conv1d(2, 2, 1), nn.Conv)


def test_transposed_convolution_shares_a_trace_between_sizes(device, rng):
    weight = rng.standard_normal((2, 3, 3, 3)).astype(np.float32)
    check_sizes_generalise(
        partial(nn.conv_transpose2d, weight=jt.array(weight), stride=2, padding=1),
        partial(F.conv_transpose2d, weight=torch.tensor(weight).double(), stride=2, padding=1),
        [(4, 2, 5, 6), (5, 2, 7, 9), (6, 2, 8, 4)],
        rng,
    )
