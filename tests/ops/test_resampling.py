from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from layer_table import check_sizes_generalise
from op_table import OpCase, check_case, integers, normal, uniform

import jitloom as jt
from jitloom import nn


def resized(mode, shape, size, *, dtype="float32", order=1, **settings):
    ours, theirs = (partial(side.interpolate, size=size, mode=mode, **settings) for side in (nn, F))
    name = f"{mode} {shape} to {size} {settings or ''}"
    return OpCase(name, ours, theirs, [normal(*shape, dtype=dtype)], order, dtype)


def sampled(mode, padding, align, shape=(2, 3, 4, 5), points=(3, 4), dtype="float32"):
    settings = {"mode": mode, "padding_mode": padding, "align_corners": align}
    ours, theirs = (partial(side.grid_sample, **settings) for side in (nn, F))
    grid = uniform(-2.5, 2.5, shape[0], *points, len(points), dtype=dtype)
    name = f"{mode} {padding} {align} {shape}"
    return OpCase(name, ours, theirs, [normal(*shape, dtype=dtype), grid], dtype=dtype)


def grid(size, align):
    ours, theirs = (partial(s.affine_grid, size=size, align_corners=align) for s in (nn, F))
    return OpCase(
        f"affine_grid {size}", ours, theirs, [normal(size[0], len(size) - 2, len(size) - 1)]
    )


def first_pixels_aligned(x):
    return torch.stack([x[..., 0], x.mean(-1), x[..., 1], x[..., 1]], -1)


CASES = [
    sampled("bilinear", "zeros", True, shape=(2, 17, 4, 5)),  # channels go last
    resized("nearest", (2, 2, 3, 4), (6, 8), order=2),
    resized("nearest", (1, 2, 7, 5), (3, 8)),
    resized("nearest", (0, 2, 6, 6), (3, 4)),
    resized("bilinear", (2, 2, 3, 4), (6, 7), order=2),
    resized("bilinear", (1, 2, 9, 8), (4, 1), dtype="float64"),
    resized("bilinear", (1, 2, 4, 5), (7, 1), align_corners=True),
    resized("bilinear", (1, 2, 1, 3), (4, 3), dtype="float16"),
    resized("linear", (2, 2, 5), (8,)),
    resized("trilinear", (1, 1, 2, 3, 4), (3, 5, 2)),
    resized("bicubic", (1, 2, 4, 6), (7, 4)),
    resized("bicubic", (1, 1, 4, 3), (6, 5), align_corners=True),
    resized("area", (1, 2, 8, 5), (3, 7)),
    OpCase(
        "tf_mode",
        lambda x: nn.resize(x, 4, "linear", tf_mode=True),
        first_pixels_aligned,
        [normal(1, 2, 2)],
    ),
    OpCase(
        "Upsample by a tuple",
        nn.Upsample((2, 1.5)),
        torch.nn.Upsample(scale_factor=(2, 1.5)),
        [normal(1, 2, 3, 4)],
    ),
    OpCase(
        "Resize of integers",
        nn.Resize((4, 4)),
        lambda x: F.interpolate(x.double(), 4).long(),
        [integers(0, 255, 1, 1, 3, 2, dtype="uint8")],
        dtype="uint8",
    ),
    OpCase(
        "bilinear by default",
        partial(nn.interpolate, scale_factor=2),
        partial(F.interpolate, scale_factor=2, mode="bilinear"),
        [normal(1, 1, 2, 3)],
    ),
    *(
        sampled("bilinear", padding, align)
        for padding in ("zeros", "border", "reflection")
        for align in (False, True)
    ),
    sampled("nearest", "reflection", False),
    sampled("nearest", "zeros", True, dtype="float64"),
    sampled("bicubic", "reflection", False, (1, 1, 4, 5), dtype="float64"),
    sampled("bilinear", "zeros", False, (1, 2, 3, 2, 4), (4, 3, 5)),
    sampled("bilinear", "reflection", True, (1, 2, 1, 1)),
    sampled("bilinear", "zeros", False, (0, 2, 3, 3)),
    grid((2, 3, 4, 5), False),
    grid((2, 1, 2, 3, 4), True),
]

IMAGE = partial(jt.ones, 1, 1, 4, 4)
BAD_CALLS = [
    (lambda: nn.resize(IMAGE(), (2, 2), "lanczos"), ValueError, "lanczos"),
    (lambda: nn.resize(IMAGE(), (0, 2)), jt.ShapeError, "cannot turn"),
    (lambda: nn.resize(IMAGE(), (2, 2, 2)), jt.ShapeError, "one size or 2"),
    (lambda: nn.resize(jt.ones(4, 4), 2), jt.ShapeError, "batch, channels"),
    (lambda: nn.interpolate(IMAGE()), ValueError, "either"),
    (lambda: nn.interpolate(IMAGE(), 2, 2), ValueError, "not both"),
    (lambda: nn.Upsample(), ValueError, "scale_factor"),
    (lambda: nn.grid_sample(IMAGE(), jt.ones(1, 2, 2, 3)), jt.ShapeError, "grid"),
    (lambda: nn.grid_sample(IMAGE(), jt.ones(1, 2, 2, 2), padding_mode="wrap"), ValueError, "wrap"),
    (lambda: nn.affine_grid(jt.ones(2, 2, 3), (1, 1, 4, 4)), jt.ShapeError, "theta"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_points_that_are_not_finite_read_no_stray_memory(device):
    points = jt.array([[[[np.nan, 0], [1e30, 0], [-np.inf, 0], [0, 0]]]])
    got = nn.grid_sample(IMAGE(), points, "nearest").numpy()
    np.testing.assert_array_equal(got.ravel(), [0, 0, 0, 1])


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("settings", [{"scale_factor": 2}, {"size": (7, 4)}], ids=str)
def test_resizing_shares_a_trace_between_sizes(mode, settings, device, rng):
    ours, theirs = (partial(side.interpolate, mode=mode, **settings) for side in (nn, F))
    check_sizes_generalise(ours, theirs, [(1, 2, 3, 5), (1, 2, 5, 9), (1, 2, 6, 11)], rng)
