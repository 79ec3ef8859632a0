"""Every dtype at the edges of its range, against NumPy, and how dtypes combine, against PyTorch."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
import torch
from array_cases import assert_all_equal

import jitloom as jt

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
IN_TORCH = [name for name in DTYPES if name not in ("uint16", "uint32", "uint64")]
NAN, INF = np.nan, np.inf


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def all_pairs(values, dtype):
    edges = np.array(values, numpy_dtype(dtype))
    return np.repeat(edges, len(edges)), np.tile(edges, len(edges))


def assert_same_floats(got, want, what, ulps=0):
    """NaN in the same places, and zeros and infinities of the same sign."""
    info = ml_dtypes.finfo(got.dtype)
    got, want = got.astype(np.float64), want.astype(np.float64)
    tolerance = ulps * float(info.eps), ulps * float(info.smallest_subnormal)
    np.testing.assert_allclose(got, want, *tolerance, err_msg=what)
    exact = (want == 0) & (got == 0)
    np.testing.assert_array_equal(np.signbit(got[exact]), np.signbit(want[exact]), err_msg=what)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_never_trap(dtype, device):
    """Division by zero gives 0, and a shift past the width shifts everything out."""
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, info.bits - 1, info.bits, info.max, info.max // 2 + 1]
    a, b = all_pairs([*values, -1, -7, info.min] if info.min else values, dtype)
    x, y = jt.array(a, dtype), jt.array(b, dtype)
    names = "add sub mul floordiv mod and_ or_ xor lshift rshift lt le eq ne"
    pairs = [(op(x, y), op(a, b)) for op in map(operator.__dict__.get, names.split())]
    pairs += [(x.maximum(y), np.maximum(a, b)), (x.minimum(y), np.minimum(a, b))]
    pairs += [(-x, -a), (abs(x), abs(a)), (~x, ~a), (x.sign(), np.sign(a)), (x.round(), a)]
    pairs += [(x ** (y & 7), a ** (b & 7)), (x // 3, a // 3), (x >> 2, a >> 2)]
    total = np.int64 if info.bits < 32 else dtype
    pairs += [(x.sum(), a.sum(dtype=total)), (x.max(), a.max()), (x.min(), a.min())]
    pairs += [((x | 1).prod(), (a | 1).prod(dtype=total)), (x.cumsum(), a.cumsum(dtype=total))]
    assert_all_equal(pairs)
    assert [got.numpy().dtype for got, _ in pairs] == [want.dtype for _, want in pairs]


def float_edges(dtype):
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    sizes = [0.0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 2, 3, 80.5, info.max, INF]
    return [NAN, *(sign * float(size) for size in sizes for sign in (1, -1))]


@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_ops_on_special_floats(dtype, device):
    a, b = all_pairs(float_edges(dtype), dtype)
    x, y = jt.array(a, dtype), jt.array(b, dtype)
    working = np.float64 if dtype == "float64" else np.float32
    exact = ["add", "subtract", "multiply", "divide", "mod", "floor_divide"]
    compared = ["less", "less_equal", "equal", "not_equal", "maximum", "minimum"]
    results = {n: getattr(jt, n)(x, y) for n in (*exact, *compared, "pow", "atan2", "hypot")}
    jt.sync(results.values())
    for name, result in results.items():
        got = result.numpy()
        want = getattr(np, name)(a.astype(working), b.astype(working)).astype(got.dtype)
        if name in compared:
            np.testing.assert_array_equal(got.astype(float), want.astype(float), err_msg=name)
        else:
            assert_same_floats(got, want, name, ulps=0 if name in exact else 4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_unary_ops_on_special_floats(dtype, device):
    a = np.array([*float_edges(dtype), 88.5, -100, 710, 1e4, 1e-5, -1e-5], numpy_dtype(dtype))
    x, wide = jt.array(a, dtype), torch.tensor(a.astype(np.float64))
    names = (
        "negative abs sqrt rsqrt exp expm1 log log2 log1p sin cos tan asin acos atan sinh cosh "
        "tanh asinh acosh atanh erf floor ceil isnan isinf isfinite isposinf isneginf"
    )
    results = {name: getattr(jt, name)(x) for name in names.split()}
    jt.sync(results.values())
    for name, result in results.items():
        got = result.numpy()
        want = getattr(np, name, lambda _, name=name: getattr(wide, name)().numpy())(wide.numpy())
        if name.startswith("is"):
            np.testing.assert_array_equal(got, want, err_msg=name)
        else:
            assert_same_floats(got, want.astype(got.dtype), name, ulps=4)


@pytest.mark.parametrize("source", DTYPES)
def test_casts_to_every_dtype(source, device):
    values = [0, 1, 2.75, 100, 127.5] * 4
    if source in INTEGERS:
        values += [np.iinfo(source).max, np.iinfo(source).min, np.iinfo(source).max // 3]
    data = np.array([int(v) for v in values] if source in INTEGERS else values, numpy_dtype(source))
    x = jt.array(data, source)
    assert_all_equal([(x.cast(target), data.astype(numpy_dtype(target))) for target in DTYPES])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_widens_and_rounds_to_even(dtype, device):
    every = np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(dtype))
    wide = every.astype(np.float32)
    middles = wide[:-1] / 2 + wide[1:] / 2
    edges = np.float32([65519.996, 65520, 3.4e38, -3.4e38])
    near = np.concatenate([np.nextafter(middles, to) for to in (-INF, middles, INF)] + [edges])
    assert_same_floats(jt.array(every).float32().numpy(), wide, "widening")
    assert_same_floats(jt.array(near).cast(dtype).numpy(), near.astype(every.dtype), "rounding")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_round_after_each_op_but_sum_in_32_bits(dtype, device):
    ones = jt.array(np.ones(4096), dtype)
    assert_all_equal([(ones * 4096 + 1 - 4096, np.zeros(4096)), (ones.sum().float(), 4096)])


def test_promotion_is_that_of_pytorch():
    for a, b in itertools.product(IN_TORCH, [*IN_TORCH, True, 2, 2.5]):
        x, t = jt.ones(2, dtype=a), torch.ones(2, dtype=getattr(torch, a))
        y, u = b, b
        if isinstance(b, str):
            y, u = jt.ones(2, dtype=b), torch.ones(2, dtype=getattr(torch, b))
        for op in (operator.add, operator.mul, operator.truediv, operator.lt):
            assert f"torch.{op(x, y).dtype}" == str(op(t, u).dtype), (a, b, op)
            assert op(y, x).dtype == op(x, y).dtype


def test_wide_unsigned_integers_promote_to_what_holds_both():
    assert (jt.ones(1, dtype="uint32") + jt.ones(1, dtype="int8")).dtype == "int64"
    assert (jt.ones(1, dtype="uint16") + jt.ones(1, dtype="uint64")).dtype == "uint64"
    with pytest.raises(jt.DTypeError, match="holds both"):
        jt.ones(1, dtype="uint64") + jt.ones(1, dtype="int8")


def test_a_dtype_is_a_name_and_a_cast():
    assert jt.float32 == "float32" == jt.dtype("float32")
    assert jt.float == np.float32 != jt.double
    assert jt.int64([1 << 40]).tolist() == [1 << 40]
    assert jt.ones(1).long().dtype == jt.ones(1).cast("int").dtype == jt.int32
    assert jt.ones(1).type_as(jt.uint8([1])).dtype == "uint8"
    assert (jt.finfo("bfloat16").eps, jt.iinfo(jt.int8).min) == (2**-7, -128)
