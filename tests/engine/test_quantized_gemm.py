"""Products whose factors are decoded from bytes, written as users write them."""

import numpy as np
import pytest
from processes import run

import jitloom as jt
from jitloom._engine.backends.cpu import host, microkernels
from jitloom._engine.backends.cpu.quantized_gemm import QuantizedGemm
from jitloom._engine.runtime.flush import clear_plans

N, K, GROUPS = 37, 192, 6


@pytest.fixture(autouse=True)
def _on_the_cpu():
    clear_plans()  # so that no size is a symbol
    with jt.flag_scope(device="cpu"):
        yield


def variants(result):
    calls = [kernel.library_call for kernel in jt.explain(result).kernels]
    return [call.variant for call in calls if isinstance(call, QuantizedGemm)]


def check(function, *arrays):
    """Gives the variant of the one call. Small integers and powers of two have exact sums."""
    with jt.flag_scope(device="reference"):
        expected = function(*[jt.array(x, x.dtype.name) for x in arrays]).numpy()
    result = function(*[jt.array(x, x.dtype.name) for x in arrays])
    (variant,) = variants(result)
    np.testing.assert_array_equal(result.numpy(), expected)
    return variant


def codes(rng, *shape, dtype="int8"):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def powers(rng, *shape):
    return (2.0 ** rng.integers(-1, 2, shape)).astype("float32")


def by_group(values, scales):
    return (values.reshape(*scales.shape, -1) * scales[..., None]).reshape(values.shape[0], -1)


def halves(q):
    q = q.reshape(N, GROUPS, 16)
    return jt.concat([q & 15, q >> 4], -1).reshape(N, K)


def interleaved(q):
    return jt.stack([q >> 4, q & 15], -1).reshape(N, K)


def with_zeros(q, scales, zeros):
    return ((q.float32().reshape(N, GROUPS, -1) - zeros[..., None]) * scales[..., None]).flatten(1)


def with_minima(q, scales, minima):
    return (q.float32().reshape(N, GROUPS, -1) * scales[..., None] + minima[..., None]).flatten(1)


def quarters(q):
    shifts = jt.array([6, 4, 2, 0], "uint8")
    return ((q[..., None] >> shifts) & 3).reshape(N, K)


SCHEMES = {
    "by group": ("int8", 1, lambda q, s, z: by_group(q.float32(), s)),
    "by row": ("int8", 1, lambda q, s, z: q.float32() * s[:, :1].float16()),
    "zero points": ("uint8", 1, lambda q, s, z: with_zeros(q, s, z.uint8())),
    "halves": ("uint8", 2, lambda q, s, z: by_group((halves(q).int8() - 8).float32(), s)),
    "wrapping": ("uint8", 2, lambda q, s, z: by_group((halves(q) - 8).float32(), s)),
    "interleaved": ("uint8", 2, lambda q, s, z: with_minima(interleaved(q), s, z)),
    "two bits": ("uint8", 4, lambda q, s, z: by_group((quarters(q).int32() - 2).float32(), s)),
}


@pytest.mark.parametrize(("scheme", "rows"), list(zip(SCHEMES, [1, 9, 3, 1, 1, 7, 1], strict=True)))
def test_floats_times_a_decoded_weight_are_exact_and_read_only_its_bytes(scheme, rows, rng):
    dtype, fields, decode = SCHEMES[scheme]
    x = rng.integers(-3, 4, (rows, K)).astype("float32") + np.float32(1 / 4)
    weight = codes(rng, N, K // fields, dtype=dtype), powers(rng, N, GROUPS)
    zeros = rng.integers(0, 9, (N, GROUPS)).astype("float32")
    variant = check(lambda x, *weight: x @ decode(*weight).t(), x, *weight, zeros)
    assert (variant.is_integer, variant.fields) == (False, fields)


@pytest.mark.parametrize(
    ("scheme", "rows", "groups"),
    [("by group", 14, 1), ("by row", 1, 6), ("zero points", 1, 6), ("interleaved", 8, 12)],
)
def test_bytes_times_bytes_are_summed_in_integers(scheme, rows, groups, rng):
    dtype, fields, decode = SCHEMES[scheme]
    lhs = codes(rng, rows, K) // 8, powers(rng, rows, groups)
    weight = codes(rng, N, K // fields, dtype=dtype), powers(rng, N, GROUPS)
    zeros = rng.integers(0, 9, (N, GROUPS)).astype("float32")

    def product(x, scales, *weight):
        return (by_group(x.float32(), scales) @ decode(*weight).t() + 1).abs()

    assert check(product, *lhs, *weight, zeros).is_integer


def test_a_weight_is_rounded_where_the_program_rounds_it(rng):
    def product(x, q, scales):
        return x.bfloat16().float32() @ by_group(q.bfloat16(), scales.bfloat16()).float32().t()

    scales = rng.uniform(0.5, 1, (N, GROUPS)).astype("float32")
    x = np.eye(K, dtype="float32")[::40]
    assert not check(product, x, codes(rng, N, K), scales).is_integer


@pytest.mark.parametrize("is_transposed", [False, True])
def test_int8_products_are_exact_at_any_size(is_transposed, rng):
    def product(a, b):
        return a.int32() @ (b.transpose(-1, -2) if is_transposed else b).int32()

    for *batch, m, k, n in [(5, 67, 70), (400, 130, 33), (13, 19, 300), (1, 45, 9), (3, 7, 33, 20)]:
        a, b = codes(rng, *batch, m, k), codes(rng, *batch, *((n, k) if is_transposed else (k, n)))
        a[..., 0, :], b[..., 0], b[..., 0, :] = -128, -128, -128  # which `vpmaddubsw` would clip
        assert not check(product, a, b).is_scaled


def test_scales_that_are_not_finite_give_what_the_program_does(rng):
    x, q = codes(rng, 4, K), codes(rng, N, K)
    x[2], q[:5] = 1, 1
    own, scales = powers(rng, 4, GROUPS), powers(rng, N, GROUPS)
    own[0, 1], own[1, 2], own[2, 3], scales[7, 0] = np.nan, np.inf, -np.inf, np.inf

    def product(x, own, q, scales):
        return by_group(x.float32(), own) @ by_group(q.float32(), scales).t()

    assert check(product, x, own, q, scales).is_integer


def test_a_signed_shift_is_no_field(rng):
    x, q = jt.array(np.ones((3, K), "float32")), codes(rng, N, K // 2)
    result = x @ interleaved(jt.array(q, "int8")).float32().t()
    expected = (q >> 4).sum(1) + (q & 15).sum(1)
    np.testing.assert_array_equal(result.numpy(), np.tile(expected, (3, 1)))


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [(host.AVX512, "VPDPBUSD"), (host.AVX2, "DOT_BY_VPMADDWD"), (host.NEON, "SDOT")],
)
def test_each_processor_has_a_row_for_bytes(instructions, expected, monkeypatch):
    monkeypatch.setattr(microkernels, "instruction_set", lambda: instructions)
    assert microkernels.select_byte_microkernel().multiply_add == expected


NARROWER = """
import numpy as np
from jitloom._engine.backends.cpu import host
host.instruction_set = lambda: host.{instructions}
import jitloom as jt

rng = np.random.default_rng(0)
a, b = rng.integers(-128, 128, (2, 21, 70), "int8")
a[0] = b[0] = -128
found = jt.array(a, "int8").int32() @ jt.array(b, "int8").int32().t()
assert "QuantizedGemm" in str(jt.explain(found))
assert (found.numpy() == a.astype(int) @ b.T).all()
with jt.flag_scope(device="reference"):
    layer, x = jt.quantize(jt.nn.Linear(96, 21), "int4"), jt.randn(1, 96).sync()
    expected = layer(x).numpy()
np.testing.assert_allclose(layer(x).numpy(), expected, atol=1e-5)
"""


@pytest.mark.parametrize("instructions", ["AVX2", "BASELINE"])
def test_the_other_rows_give_the_same(instructions):
    if instructions == "AVX2" and "AVX2" not in host.instruction_set().extensions:
        pytest.skip("needs AVX2")
    run(NARROWER.format(instructions=instructions))
