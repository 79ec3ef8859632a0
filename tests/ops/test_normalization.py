from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from layer_table import check_sizes_generalise, layer_case
from op_table import OpCase, check_case, normal, positive

import jitloom as jt
from jitloom import nn


def layer(name, kind, x, *args, order=1, dtype="float32", **settings):
    ours, theirs = (partial(getattr(side, kind), *args, **settings) for side in (nn, torch.nn))
    return layer_case(name, ours, theirs(), [normal(*x, dtype=dtype)], dtype=dtype, order=order)


CASES = [
    layer("batch", "BatchNorm2d", (3, 4, 2, 5), 4, order=2),
    layer(
        "batch of vectors",
        "BatchNorm1d",
        (6, 3),
        3,
        eps=0.5,
        affine=False,
        dtype="float64",
        order=2,
    ),
    layer("batch float16", "BatchNorm3d", (2, 3, 2, 2, 3), 3, dtype="float16"),
    layer("layer", "LayerNorm", (2, 3, 7), 7, order=2),
    layer("layer of two axes", "LayerNorm", (2, 3, 4), (3, 4), elementwise_affine=False),
    layer("layer bfloat16", "LayerNorm", (3, 20), 20, dtype="bfloat16"),
    layer("layer empty", "LayerNorm", (0, 4), 4),
    layer("layer of one", "LayerNorm", (3, 1), 1),
    layer("instance", "InstanceNorm2d", (2, 3, 4, 3), 3, affine=True, order=2),
    layer("instance plain", "InstanceNorm1d", (2, 3, 6), 3, affine=False),
    layer("group", "GroupNorm", (2, 6, 3, 2), 2, 6, order=2),
    layer("group for each channel", "GroupNorm", (2, 3, 5), 3, 3, dtype="float64"),
    layer("group of vectors", "GroupNorm", (3, 8), 2, 8),
    layer("group empty", "GroupNorm", (0, 4, 3), 2, 4),
    OpCase(
        "batch inference",
        lambda x, w, b, m, v: nn.batch_norm(x, m, v, w, b),
        lambda x, w, b, m, v: (
            (x - m[:, None]) / (v[:, None] + 1e-5).sqrt() * w[:, None] + b[:, None]
        ),
        [normal(2, 3, 4), normal(3), normal(3), normal(3), positive(3)],
        order=2,
    ),
    OpCase(
        "numbers as weight and bias",
        lambda x: (
            nn.layer_norm(x, [4], 2, 0.5),
            nn.group_norm(x, 1, 3),
            nn.instance_norm(x, bias=1),
        ),
        lambda x: (F.layer_norm(x, [4]) * 2 + 0.5, F.group_norm(x, 1) * 3, F.instance_norm(x) + 1),
        [normal(2, 3, 4)],
    ),
]

BAD_CALLS = [
    (lambda: nn.BatchNorm(3)(jt.ones(2, 4, 5)), jt.ShapeError, "3 channels"),
    (lambda: nn.BatchNorm(3)(jt.ones(0, 3)), jt.ShapeError, "no statistics"),
    (
        lambda: nn.batch_norm(jt.ones(2, 3), jt.ones(3), jt.ones(1), training=True),
        jt.ShapeError,
        "variance",
    ),
    (lambda: nn.LayerNorm(3)(jt.ones(3, 4)), jt.ShapeError, r"ends in \[3\]"),
    (lambda: nn.layer_norm(jt.ones(3, 4), 4, jt.ones(3)), jt.ShapeError, "weight"),
    (lambda: nn.GroupNorm(4, 6), jt.ShapeError, "4 groups"),
    (lambda: nn.GroupNorm(2, 6, affine=False)(jt.ones(1, 4, 2)), jt.ShapeError, "6 channels"),
    (lambda: nn.group_norm(jt.ones(1, 5, 2), 2), jt.ShapeError, "2 groups"),
    (lambda: nn.InstanceNorm(3, affine=None)(jt.ones(1, 4, 2)), jt.ShapeError, "3 channels"),
    (lambda: nn.InstanceNorm(3)(jt.ones(2, 3)), jt.ShapeError, "space"),
    (lambda: nn.instance_norm(jt.ones(1, 2, 3), jt.ones(2), jt.ones(2)), ValueError, "tracks no"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_batch_norm_tracks_the_biased_variance_and_uses_it_in_eval(device, rng):
    data = rng.standard_normal((4, 3, 5)).astype(np.float32) * 2 + 1
    norm = nn.BatchNorm(3, eps=0.25, momentum=0.5, affine=None)
    norm(jt.array(data))
    mean, variance = data.mean((0, 2)) / 2, (1 + data.var((0, 2))) / 2
    want = (data - mean[:, None]) / np.sqrt(variance[:, None] + 0.25)
    np.testing.assert_allclose(norm.eval()(jt.array(data)).numpy(), want, atol=1e-5)
    np.testing.assert_allclose(norm.running_var.numpy(), variance, rtol=1e-5)
    assert list(norm.state_dict()) == ["running_mean", "running_var"]


def test_a_large_mean_leaves_the_variance_intact(device):
    norm = nn.BatchNorm(1, momentum=1)
    y = norm(jt.array([[4095.0], [4097.0]] * 8))
    np.testing.assert_allclose(y.numpy().ravel(), [-1, 1] * 8, rtol=1e-4)
    assert norm.running_var.item() == 1


def test_norms_share_a_trace_between_sizes(device, rng):
    check_sizes_generalise(
        lambda x: nn.group_norm(x, 2) + nn.layer_norm(x, x.shape[-1:]) * x,
        lambda x: F.group_norm(x, 2) + F.layer_norm(x, x.shape[-1:]) * x,
        [(3, 4, 5), (6, 4, 7), (5, 4, 9)],
        rng,
    )


@pytest.mark.parametrize("centre", [0.0, 1e3, 1e5, 1e7])
def test_batch_statistics_are_exact_at_any_mean(centre, device, rng):
    data = (rng.standard_normal((64, 3, 48, 48)) + centre).astype(np.float32)
    data[:, 2] = centre + 0.1
    norm = nn.BatchNorm(3, momentum=1)
    x = jt.array(data).sync()
    norm(x).sync()
    exact = data.astype(np.float64)
    np.testing.assert_allclose(norm.running_mean.numpy(), exact.mean((0, 2, 3)), rtol=1e-7)
    np.testing.assert_allclose(norm.running_var.numpy(), exact.var((0, 2, 3)), rtol=2e-7)


def test_batch_statistics_do_not_depend_on_the_first_element_being_typical(device, rng):
    data = rng.standard_normal((4096, 3)).astype(np.float32)
    data[0] = 1e6, -1e15, np.inf
    norm = nn.BatchNorm(3, momentum=1)
    norm(jt.array(data)).sync()
    exact = data.astype(np.float64)
    np.testing.assert_allclose(norm.running_mean.numpy(), exact.mean(0), rtol=2e-7)
    np.testing.assert_allclose(norm.running_var.numpy()[:2], exact[:, :2].var(0), rtol=2e-7)
