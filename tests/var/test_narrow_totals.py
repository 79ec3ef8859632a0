"""Sums and products of narrow integers do not wrap."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitloom as jt
from jitloom import nn


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_totals_are_numpys(dtype, rng):
    top = np.iinfo(dtype).max
    array = rng.integers(top // 2, top, (3, 300), dtype)
    x, few = jt.array(array), jt.array(array[:, :3])
    for name in ("sum", "cumsum"):
        assert_array_equal(getattr(x, name)(1).numpy(), getattr(array, name)(1))
    for name in ("prod", "cumprod"):
        assert_array_equal(getattr(few, name)(1).numpy(), getattr(array[:, :3], name)(1))
    for name in ("mean", "var"):
        assert_allclose(getattr(x, name)(1).numpy(), getattr(array, name)(1), rtol=1e-5)
    assert_allclose(x.norm(1).numpy(), array.sum(1), rtol=1e-5)
    pooled = nn.avg_pool2d(x.reshape(1, 1, 30, 30), 30)
    assert_allclose(pooled.item(), array.mean(), atol=1)
    assert (x.sum().dtype, x.max().dtype) == ("int64", dtype)


def test_a_batch_of_images_passes_32_bits():
    assert jt.full((9, 1000, 1000), 255, "uint8").sum().item() == 255 * 9_000_000
