import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from layer_table import check_sizes_generalise
from op_table import OpCase, check_case, given, normal

import jitloom as jt
from jitloom import nn


def row(name, layer, x, *args, order=1, dtype="float32", **settings):
    ours, theirs = (getattr(side, layer)(*args, **settings) for side in (nn, torch.nn))
    return OpCase(name, ours, theirs, [normal(*x, dtype=dtype)], order, dtype)


def unpooled(side):
    def op(x):
        values, indices = side.MaxPool2d(2, return_indices=True)(x)
        return side.MaxUnpool2d(2)(values, indices, output_size=x.shape)

    return op


CASES = [
    row("max", "MaxPool2d", (2, 3, 7, 6), 3, 2, 1, order=2),
    row("max indices", "MaxPool2d", (2, 2, 8, 9), (3, 2), (2, 3), 1, (1, 2), True, True),
    row("max of the whole", "MaxPool2d", (1, 2, 3, 3), 3),
    row("max float16", "MaxPool2d", (2, 4, 4), 2, dtype="float16"),
    row("max empty", "MaxPool2d", (0, 2, 4, 4), 2),
    row("max 1-d", "MaxPool1d", (2, 3, 9), 3, 2),
    row("max 3-d", "MaxPool3d", (1, 2, 4, 5, 4), 2, 2, 1, 1, True),
    row("mean", "AvgPool2d", (2, 3, 7, 6), 3, 2, 1, order=2),
    row("mean without padding", "AvgPool2d", (2, 2, 5, 6), 3, 2, 1, count_include_pad=False),
    row("mean ceil", "AvgPool2d", (1, 2, 6, 8), 3, 2, 1, ceil_mode=True, dtype="float64"),
    row("mean bfloat16", "AvgPool1d", (2, 3, 8), 2, dtype="bfloat16"),
    row("mean 3-d", "AvgPool3d", (1, 2, 4, 4, 5), 2, ceil_mode=True),
    row("global mean", "AdaptiveAvgPool2d", (2, 3, 5, 4), 1),
    row("adaptive mean", "AdaptiveAvgPool2d", (2, 3, 6, 5), (3, None)),
    row("adaptive mean 3-d", "AdaptiveAvgPool3d", (0, 2, 4, 4, 2), 2),
    row("adaptive max", "AdaptiveMaxPool2d", (2, 3, 6, 4), (2, 1), True, order=2),
    OpCase(
        "adaptive windows are fixed",
        nn.AdaptiveAvgPool2d(3),
        lambda x: F.avg_pool2d(x, (4, 3), (2, 1)),
        [normal(1, 2, 8, 5)],
    ),
    OpCase(
        "min",
        lambda x: nn.pool(x, 3, "minimum", 1, 2),
        lambda x: -F.max_pool2d(-x, 3, 2, 1),
        [normal(1, 2, 5, 5)],
    ),
    OpCase(
        "functions",
        lambda x: (nn.max_pool2d(x, 2), nn.avg_pool2d(x, 2, 1)),
        lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 2, 1)),
        [normal(1, 2, 4, 4)],
    ),
    OpCase("ties", nn.MaxPool2d(2, 1), torch.nn.MaxPool2d(2, 1), [given(np.ones((1, 1, 3, 3)))]),
    OpCase(
        "ties with padding",
        nn.MaxPool2d(3, 1, 1, 1, True),
        torch.nn.MaxPool2d(3, 1, 1, 1, True),
        [given(np.zeros((1, 1, 3, 3)), "uint8")],
    ),
    OpCase(
        "nan",
        nn.MaxPool2d(2),
        torch.nn.MaxPool2d(2),
        [given([[[1, np.nan, 5, 0], [3, 2, 1, 7]]])],
        order=0,
    ),
    OpCase("unpool", unpooled(nn), unpooled(torch.nn), [normal(2, 2, 5, 4)]),
]

BAD_CALLS = [
    (lambda: nn.Pool(2, op="median"), ValueError, "median"),
    (lambda: nn.Pool(2, op="mean", return_indices=True), ValueError, "indices"),
    (lambda: nn.Pool(4)(jt.ones(1, 1, 3, 3)), jt.ShapeError, "cannot fit"),
    (lambda: nn.Pool(2, padding=2)(jt.ones(1, 1, 3, 3)), jt.ShapeError, "half"),
    (lambda: nn.Pool(2, stride=-1)(jt.ones(1, 1, 3, 3)), jt.ShapeError, "positive"),
    (lambda: nn.Pool(2)(jt.ones(4, 4)), jt.ShapeError, "channels"),
    (lambda: nn.AdaptiveAvgPool2d((1, 2, 3)), jt.ShapeError, "one size or 2"),
    (lambda: nn.AdaptiveAvgPool2d(0)(jt.ones(1, 1, 3, 3)), jt.ShapeError, "cannot turn"),
    (lambda: nn.MaxUnpool2d(2)(jt.ones(1, 2, 2), jt.ones(1, 2, 3).int32()), jt.ShapeError, "index"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("layer", ["MaxPool2d", "AvgPool2d"])
def test_pools_share_a_trace_between_sizes(layer, device, rng):
    ours, theirs = (getattr(side, layer)(3, 2, 1) for side in (nn, torch.nn))
    check_sizes_generalise(ours, theirs, [(2, 3, 5, 6), (4, 3, 7, 9), (5, 3, 8, 11)], rng)


def test_the_old_module_path_has_the_same_layers():
    assert jt.pool.Pool is nn.Pool
