import operator

import numpy as np
import pytest

import jitloom as jt
import jitloom.torch

SPECIAL = np.array(
    [
        0.0,
        np.inf,
        np.nan,
        1e-45,
        1.1754944e-38,
        3.4028235e38,
        1,
        2,
        3,
        0.5,
        1.5,
        2.5,
        0.99999994,
        88.7,
        88.8,
        89.4,
        89.5,
        103.9,
        8388607.5,
        16777216,
        131072,
        1e-20,
    ],
    np.float32,
)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])

INLINE = {
    "exp": (np.exp, 2),
    "expm1": (np.expm1, 2),
    "log": (np.log, 1),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 2),
    "erf": (lambda x: pytest.importorskip("torch").tensor(x).erf().numpy(), 2),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "sqrt": (np.sqrt, 0.5),
    "tan": (np.tan, 4),
    "asin": (np.arcsin, 3),
    "acos": (np.arccos, 2),
    "atan": (np.arctan, 2),
    "sinh": (np.sinh, 3),
    "cosh": (np.cosh, 2),
    "asinh": (np.arcsinh, 3),
    "acosh": (np.arccosh, 4),
    "atanh": (np.arctanh, 3),
    "floor": (np.floor, 0),
    "ceil": (np.ceil, 0),
    "round": (np.rint, 0),
    "trunc": (np.trunc, 0),
}
"""The exact function, and the most ULP that ours may be from it. docs/promises.md has the same."""


def error_in_ulps(ours, exact, *operands, wider=np.float64):
    """NaNs, infinities and the signs of zeros must be those of the exact result, rounded."""
    got = ours(*map(jitloom.torch.tensor, operands)).numpy()
    with np.errstate(all="ignore"):
        want = exact(*(x.astype(wider) for x in operands))
        rounded = want.astype(got.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
        spacing = np.spacing(np.minimum(np.abs(rounded[finite]), np.finfo(got.dtype).max * 0.9))
    return (np.abs(got[finite] - want[finite]) / spacing).max(initial=0)


def any_floats(rng, count):
    return rng.integers(0, 1 << 32, count, dtype=np.uint32).view(np.float32)


@pytest.mark.parametrize("name", INLINE)
def test_inline_functions_are_accurate(name, rng, device):
    exact, most = INLINE[name]
    near_zeros = (np.arange(1, 100_000) * (np.pi / 2)).astype("f")
    ordinary = rng.uniform(-5, 5, 200_000).astype("f")
    x = np.concatenate([any_floats(rng, 200_001), ordinary, near_zeros, SPECIAL])
    assert error_in_ulps(getattr(jitloom.torch, name), exact, x) <= most


@pytest.mark.slow
@pytest.mark.parametrize("name", INLINE)
def test_inline_functions_over_every_61st_float(name):
    exact, most = INLINE[name]
    starts, ours = range(0, 1 << 32, 1 << 26), getattr(jitloom.torch, name)
    blocks = (np.arange(start, start + (1 << 26), 61).astype(np.uint32) for start in starts)
    worst = max(error_in_ulps(ours, exact, block.view(np.float32)) for block in blocks)
    print(f"{name}: {worst:.2f} ULP")
    assert worst <= most


def test_angles_of_points_are_accurate(rng, device):
    pairs = [
        [each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL)],
        (any_floats(rng, 200_000), any_floats(rng, 200_000)),
        rng.uniform(-3, 3, (2, 400_000)).astype("f"),
    ]
    y, x = map(np.concatenate, zip(*pairs, strict=True))
    assert error_in_ulps(jitloom.torch.atan2, np.arctan2, y, x) <= 3


@pytest.mark.parametrize("dtype", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)])
def test_integers_divide_exactly_at_every_size(dtype, rng, device):
    info = np.iinfo(dtype)
    ends = [n + step for n in (0, 1 << 30, 1 << 31, info.max) for step in (-1, 0, 1)]
    edges = np.array(
        [n for each in ends for n in (each, -each) if info.min <= n <= info.max], dtype
    )
    anything = rng.integers(info.min, info.max, (2, info.bits, 512), dtype, endpoint=True)
    shifts = np.arange(info.bits, dtype=dtype)[:, None]
    pairs = [
        [np.repeat(each.ravel(), 32) for each in np.meshgrid(edges, edges)],  # whole vectors
        (anything >> shifts).reshape(2, -1),
        ((anything[0] >> shifts // 2).ravel(), (anything[1] >> shifts).ravel()),
    ]
    a, b = map(np.concatenate, zip(*pairs, strict=True))
    x, y = jt.array(a, dtype=dtype), jt.array(b, dtype=dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal((x // y).numpy(), a // b)
        np.testing.assert_array_equal((x % y).numpy(), a % b)


def test_floats_divide_exactly_as_in_numpy(rng, device):
    divisors = any_floats(rng, 1 << 17)
    divisors = divisors[(abs(divisors) < 1e30) & (divisors != 0)]
    sizes = 2 ** np.linspace(0, 25, len(divisors))  # neighbours are alike, as in a vector
    multiples = (divisors * np.rint(rng.uniform(-1, 1, len(divisors)) * sizes)).astype("f")
    pairs = [
        [np.repeat(each.ravel(), 32) for each in np.meshgrid(SPECIAL, SPECIAL)],
        rng.standard_normal((2, 100_000), "f"),
        (multiples, divisors),
        *[(np.nextafter(multiples, np.float32(end)), divisors) for end in (np.inf, -np.inf)],
    ]
    a, b = map(np.concatenate, zip(*pairs, strict=True))
    for divide in (operator.floordiv, operator.mod):
        assert error_in_ulps(divide, divide, a, b, wider=np.float32) == 0


def test_powers_are_accurate_and_exact_where_they_can_be(rng, device):
    count, ours = 100_000, jitloom.torch.pow
    bases = any_floats(rng, count)
    with np.errstate(all="ignore"):
        in_range = rng.uniform(-160, 140, count) / np.log2(np.abs(bases))
    pairs = [
        [each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL)],
        (any_floats(rng, count), any_floats(rng, count)),
        (np.abs(bases), in_range),
        (rng.uniform(0.9, 1.1, count), rng.uniform(-2000, 2000, count)),
        (rng.uniform(-9, 9, count), rng.integers(-30, 30, count)),
    ]
    with np.errstate(all="ignore"):
        x, y = (np.concatenate(each).astype("f") for each in zip(*pairs, strict=True))
    assert error_in_ulps(ours, np.power, x, y) <= (0.6 if device == "cpu" else 4)
    x, y = (each.ravel().astype("f") for each in np.meshgrid(range(-15, 16), range(7)))
    assert error_in_ulps(ours, np.power, x, y) <= (0 if device == "cpu" else 4)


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


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_choice_among_16_bit_floats_is_rounded_only_where_it_must_be(dtype, device):
    x = np.arange(1 << 16, dtype=np.uint16).view(jt.array(0.0).cast(dtype).numpy().dtype)
    found = []
    for each in (device, "reference"):
        with jt.flag_scope(device=each), np.errstate(all="ignore"):
            a = jt.array(x, dtype)
            choices = -a.abs(), a.maximum(a[::-1]), a.float32().minimum(0.1).cast(dtype)
            found.append(
                [(y.float32() * 3).numpy() for y in choices] + [choices[1].numpy().astype("f")]
            )
    np.testing.assert_array_equal(*found)


def test_bfloat16_wraps_into_a_narrow_integer_as_float32_does():
    with jt.flag_scope(device="reference"):
        assert jt.array([-5.0, 300.0]).cast("bfloat16").uint8().numpy().tolist() == [251, 44]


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


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="there is no wider float to ask")
@pytest.mark.parametrize(
    ("name", "most"),
    [
        *[("exp", 1), ("log", 1), ("log1p", 2), ("atan", 2), ("erf", 2), ("expm1", 3)],
        *[("tanh", 3), ("sin", 3), ("cos", 3), ("asin", 3), ("acos", 3), ("cosh", 2)],
        *[("sinh", 3), ("asinh", 3), ("acosh", 3), ("atanh", 3), ("tan", 4)],
    ],
)
def test_inline_functions_of_float64_are_accurate(name, most, rng):
    anything = rng.integers(0, 1 << 64, 200_000, dtype=np.uint64).view(np.float64)
    ordinary = [rng.uniform(-limit, limit, 200_000) for limit in (0.7, 3, 750)]
    edges = [709.78, 709.79, 710.47, 710.48, -745.1, -745.2, 5e-324, 2.3e-308, 1.7e308, 19.1]
    near_zeros = np.arange(1, 100_000) * (np.pi / 2)
    x = np.concatenate([anything, *ordinary, near_zeros, edges, SPECIAL])
    ours = getattr(jitloom.torch, name)
    exact, wider = (INLINE[name][0], float) if name == "erf" else (getattr(np, name), np.longdouble)
    assert error_in_ulps(ours, exact, x, wider=wider) <= most


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="there is no wider float to ask")
def test_angles_of_float64_points_are_accurate(rng):
    edges = np.array([5e-324, 1e-323, 2.3e-308, 1e308, 1.7e308])
    pairs = [
        [each.ravel() for each in np.meshgrid(*[np.concatenate([SPECIAL, edges, -edges])] * 2)],
        rng.integers(0, 1 << 64, (2, 100_000), dtype=np.uint64).view(np.float64),
        rng.uniform(-3, 3, (2, 400_000)),
    ]
    y, x = map(np.concatenate, zip(*pairs, strict=True))
    assert error_in_ulps(jitloom.torch.atan2, np.arctan2, y, x, wider=np.longdouble) <= 2
