"""Ops of floats that PyTorch also takes integers for, where its steps wrap or round."""

import numpy as np
import pytest
import torch

import jitloom as jt
import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("device")


def assert_identical(compute):
    got, expected = compute(ours), compute(torch)
    assert str(got.dtype) == str(expected.dtype)
    np.testing.assert_array_equal(got.double().numpy(), expected.double().numpy())


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_narrow_integers_wrap(dtype):
    def compute(t):
        y, x, ones = (
            t.tensor(a).to(getattr(t, dtype))
            for a in ([200, 100, 250, 90], [1, 9, 4, 100], [1] * 4)
        )
        rank = t.nn.functional.margin_ranking_loss
        areas = t.trapezoid(y), t.trapezoid(y, dx=3), t.trapezoid(y, x), t.trapezoid(y, x.float())
        losses = [rank(y, x, sign, 1.5, reduction="none") for sign in (ones, -ones.float())]
        return t.cat([t.stack([*areas, t.trapezoid(y[:0]), t.trapezoid(y[:1])]), *losses])

    assert_identical(compute)


def test_a_hinge_embedding_loss_refuses_integers():
    with pytest.raises(jt.DTypeError, match="takes floats"):
        ours.nn.functional.hinge_embedding_loss(ours.tensor([200]).byte(), ours.tensor([-1]))


@pytest.mark.parametrize(
    ("dtype", "weights"), [("bfloat16", "float32"), ("float32", "float64"), ("int64", "float64")]
)
def test_a_covariance_is_promoted_with_its_weights(dtype, weights):
    def compute(t):
        x = t.tensor([[1, 3, 6], [0, 2, 7]]).to(getattr(t, dtype))
        return t.cov(x, correction=0, aweights=t.tensor([1, 1, 2]).to(getattr(t, weights)))

    assert_identical(compute)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "how",
    [
        {"size": (5, 7)},
        {"size": (20, 11)},
        {"size": (1, 17), "align_corners": True},
        {"scale_factor": (0.7, 1.9)},
    ],
    ids=str,
)
def test_an_image_of_bytes_is_resized_to_the_same_bytes(mode, antialias, how, rng):
    image = rng.integers(0, 256, (2, 3, 9, 11), dtype=np.uint8)
    assert_identical(
        lambda t: t.nn.functional.interpolate(
            t.tensor(image), mode=mode, antialias=antialias, **how
        )
    )
