import math

import numpy as np
import pytest

import jitloom as jt

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 3.4e38, -3.4e38, 88.7, 88.8, -103.9]


@pytest.mark.parametrize(
    ("name", "exact", "ulps"),
    [
        ("exp", np.exp, 2),
        ("log", np.log, 1),
        ("tanh", np.tanh, 2),
        ("erf", np.vectorize(math.erf), 2),
    ],
)
def test_inline_functions_are_accurate(name, exact, ulps, rng, device):
    every_magnitude = rng.integers(0, 1 << 32, 200_001, dtype=np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate([every_magnitude, rng.uniform(-5, 5, 200_000), SPECIAL]).astype("f")
        want = exact(x.astype(np.float64))
        rounded = want.astype(np.float32)
    got = getattr(jt, name)(jt.array(x)).numpy()
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert (np.abs(got[finite] - want[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= ulps


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_converts_both_ways(dtype, rng, device):
    narrow = jt.zeros(1, dtype=dtype).numpy().dtype
    every = np.arange(1 << 16, dtype=np.uint16).view(narrow)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        halfway = (wide[:-1] / 2 + wide[1:] / 2).astype(np.float32)
        sample = np.concatenate([halfway, rng.integers(0, 1 << 32, 99_999, np.uint32).view("f")])
        rounded = sample.astype(narrow).astype(np.float32)
    np.testing.assert_array_equal(jt.array(every).float32().numpy(), wide)
    np.testing.assert_array_equal(jt.array(sample).cast(dtype).float32().numpy(), rounded)


def test_long_sums_do_not_drift(device):
    x = jt.array(np.full((1 << 22, 6), 0.7, np.float32))
    np.testing.assert_allclose(x.mean().numpy(), 0.7, rtol=2e-6)
    np.testing.assert_allclose(x.mean(0).numpy(), 0.7, rtol=2e-6)
    assert jt.ones(100_000_000).sum().item() == 1e8


def test_variance_survives_a_large_mean(rng, device):
    data = (rng.standard_normal(10_000) + 1e4).astype(np.float32)
    assert jt.array(data).var().item() == pytest.approx(data.astype(np.float64).var(), rel=1e-4)


def test_random_numbers_are_the_same_on_every_device(device):
    def draw():
        jt.seed(5)
        return jt.rand(3, 1001).numpy(), jt.randn(777).numpy()

    uniform, normal = draw()
    with jt.flag_scope(device="reference"):
        expected = draw()
    np.testing.assert_array_equal(uniform, expected[0])
    np.testing.assert_allclose(normal, expected[1], atol=2e-6)
    assert abs(uniform.mean() - 0.5) < 0.02
    assert abs(normal.std() - 1) < 0.1
