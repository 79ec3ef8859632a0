import operator

import numpy as np
import pytest
import torch
from array_cases import REFUSED, assert_all_equal, both
from op_table import OpCase, booleans, check_case, given, integers, normal, positive, uniform

import jitloom as jt

N = 37
"""More than a vector, with a tail."""

UNARY = {
    "anywhere": (normal, "negative abs sign exp expm1 erf sigmoid tanh sinh cosh asinh"),
    "angles": (normal, "sin cos atan deg2rad rad2deg floor ceil round"),
    "positive": (positive, "sqrt rsqrt log log2 log1p"),
    "inside 1": (lambda *s, **k: uniform(-0.9, 0.9, *s, **k), "asin acos atanh erfinv tan"),
    "above 1": (lambda *s, **k: uniform(1.2, 9, *s, **k), "acosh"),
}
BINARY = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "atan2": torch.atan2,
    "hypot": torch.hypot,
}
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def torch_unary(name):
    return getattr(torch, name) if name != "round" else lambda x: (x + x.sign() / 2).trunc()


def unary_row(domain, dtype, order):
    sample, names = UNARY[domain][0], UNARY[domain][1].split()
    return OpCase(
        f"{domain} {dtype}",
        lambda *xs: [getattr(jt, name)(x) for name, x in zip(names, xs, strict=True)],
        lambda *xs: [torch_unary(name)(x) for name, x in zip(names, xs, strict=True)],
        [sample(N, dtype=dtype)] * len(names),
        order=order,
        dtype=dtype,
    )


def binary_row(name, a, b, dtype="float32", order=1):
    return OpCase(
        name,
        lambda x, y: [getattr(jt, name)(x, y) for name in BINARY],
        lambda x, y: [op(x, y) for op in BINARY.values()],
        [normal(*a, dtype=dtype), positive(*b, dtype=dtype)],
        order=order,
        dtype=dtype,
    )


def with_numbers(x):
    return [
        2 + x,
        0.5 - x,
        x * 3,
        2 / x,
        x / 4,
        1.5**x,
        *(x**n for n in (0, 1, 2, 3, -2, 0.5, 2.5)),
    ]


CASES = [
    *[unary_row(domain, "float32", 2 if domain != "angles" else 1) for domain in UNARY],
    *[unary_row(domain, "float64", 0) for domain in UNARY],
    unary_row("anywhere", "float16", 1),
    unary_row("positive", "bfloat16", 1),
    binary_row("binary", (N,), (N,), order=2),
    binary_row("binary broadcast", (3, 1, 9), (2, 1), "float64"),
    binary_row("binary of one and none", (0, 3), (1,)),
    binary_row("binary float16", (N,), (1,), "float16", order=0),
    both("power", lambda x, y: x**y, [positive(N), normal(N)], order=2),
    both("Python numbers", with_numbers, [positive(N)]),
    both("remainder", lambda x, y: [x % y, x % -y], [normal(N), positive(N)]),
    both("floor division", lambda x, y: [x // y, x // -y], [normal(N), positive(N)], order=0),
    both(
        "compare",
        lambda x, y: [op(x, y) for op in COMPARISONS],
        [integers(0, 3, N)] * 2,
        dtype="bool",
    ),
    OpCase(
        "logical",
        lambda x, y: [x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not()],
        lambda x, y: [x.bool() & y, x.bool() | y, x.bool() ^ y, ~x.bool()],
        [integers(-1, 3, N), booleans(N)],
        dtype="bool",
    ),
    both(
        "masks",
        lambda x, y: [x & y, x | y, x ^ y, ~x, x * y, x + y],
        [booleans(N)] * 2,
        dtype="bool",
    ),
    both(
        "clamp",
        lambda x, y: [x.clamp(-0.5, 1), x.clamp(None, 0), x.clamp(-y, y)],
        [normal(2, N), positive(N)],
    ),
    both("clamp on a bound", lambda x: x.clamp(0, 1), [given([0, 1, 2, -1])]),
    OpCase("maximum at a tie", jt.maximum, lambda x, y: y + x * 0, [given([1]), given([1])]),
    OpCase("hypot at a tie", jt.hypot, torch.hypot, [given([2]), given([-2])]),
    OpCase(
        "safe_clip",
        lambda x: x.safe_clip(0, 1),
        lambda x: x + (x.clamp(0, 1) - x).detach(),
        [normal(N)],
    ),
    OpCase("safe_log", jt.safe_log, lambda x: x.clamp(1e-30).log(), [given([0, 2, -1])], order=0),
    OpCase(
        "ternary",
        lambda c, x: [jt.ternary(c, x, 0), jt.ternary(c, 1.5, 0)],
        lambda c, x: [torch.where(c, x, 0), torch.where(c, 1.5, 0)],
        [booleans(N), normal(N)],
    ),
    OpCase(
        "by name",
        lambda x: [x.unary("exp"), x.unary("float64"), jt.binary(x, x, "multiply")],
        lambda x: [x.exp(), x, x * x],
        [normal(3)],
    ),
    both(
        "floats of integers",
        lambda x: [x.sqrt(), x / 2, x.erfinv(), x.log2(), x * 0.5],
        [integers(1, 99, N)],
        dtype="float32",
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


def test_halves_round_away_from_zero(device):
    x = jt.array([0.5, 1.5, 2.5, -2.5, 0.49999997, 8388609, -np.inf])
    assert x.round().tolist() == [1, 2, 3, -3, 0, 8388609, -np.inf]
    y = jt.array([-1.5, 2.5])
    assert_all_equal([(y.floor_int(), [-2, 2]), (y.ceil_int(), [-1, 3]), (y.round_int(), [-2, 3])])
    assert y.round_int().dtype == "int32"


def test_log2_is_exact_at_powers_of_two(device):
    exponents = np.arange(-149, 128)
    assert_all_equal([(jt.log2(np.exp2(exponents)), exponents)])


@pytest.mark.parametrize(("dtype", "digits"), [("float32", 24), ("float64", 40)])
def test_erfinv_holds_in_the_tails(dtype, digits, device):
    x = jt.array([*(1 - 2.0 ** -np.arange(digits + 1)), 1e-20, 1, -1, 2], dtype)
    want = torch.erfinv(torch.tensor(x.numpy()).double())
    np.testing.assert_allclose(x.erfinv().numpy(), want, rtol=2e-6)


def test_comparing_with_an_integer_that_the_dtype_cannot_hold(device):
    x = jt.array([0, 44, 255], "uint8")
    assert_all_equal(
        [
            (x < 256, [1, 1, 1]),
            (x == 300, [0, 0, 0]),
            (x > np.int64(-1), [1, 1, 1]),
            (x.clamp(-5, 300), [0, 44, 255]),
            (x.uint64() >= -1, [1, 1, 1]),
            (510 / x[2], [2]),
        ]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + jt.zeros(3), "cannot broadcast"),
        (lambda x: x & x, "takes integers"),
        (lambda x: -x.bool(), "takes numbers"),
        (lambda x: x.uint8() + 256, "does not fit"),
        (lambda x: np.int64(300) * x.int8(), "does not fit"),
        (lambda x: x.int8().clamp(200), "does not fit"),
        (lambda x: jt.where(x, x.int8(), 200), "does not fit"),
        (lambda x: x + "a", "real numbers"),
        (lambda x: x.cast("complex64"), "no dtype"),
        (lambda x: x.unary("add"), "no element-wise op"),
        (lambda x: jt.binary(x, x, "sum"), "no element-wise op"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(REFUSED, match=message):
        call(jt.zeros(3, 4))
