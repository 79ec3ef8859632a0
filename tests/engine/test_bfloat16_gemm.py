"""Products of 16-bit factors, which are multiplied as they are or widened in registers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from library_calls import library_calls
from processes import run

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends.cpu import host, microkernels
from jitloom._engine.backends.cpu.gemm import Gemm
from jitloom._engine.backends.memory import HOST_POOL
from jitloom._engine.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from jitloom._engine.runtime.flush import clear_plans

needs_instruction = pytest.mark.skipif(
    "AVX512BF16" not in host.instruction_set().extensions, reason="needs AVX-512 BF16"
)


def bfloat16(array):
    return jt.array(np.asarray(array, np.float32)).bfloat16().sync()


def factor_types(*results):
    calls = [kernel.library_call for kernel in jt.explain(*results).kernels]
    return [call.kernel.rhs for call in calls if isinstance(call, Gemm)]


def assert_like_reference(function, shapes, rng, dtype=BFLOAT16):
    """Small integers have exact sums in any order. Gives the GEMMs' types."""
    arrays = [rng.integers(-3, 4, shape) for shape in shapes]

    def operands():
        return [jt.array(each, "float32").cast(dtype.name).sync() for each in arrays]

    with jt.flag_scope(device="reference"):
        expected = [each.float32().numpy() for each in function(*operands())]
    results = function(*operands())
    types = factor_types(*results)
    jt.sync(results)
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(found.float32().numpy(), wanted, err_msg=str(shapes))
    return types


@pytest.mark.parametrize(
    ("instructions", "rhs", "expected"),
    [
        (host.AVX512, BFLOAT16, BFLOAT16),
        (host.AVX512, FLOAT16, FLOAT32),
        (host.AVX512, FLOAT32, FLOAT32),
        (host.AVX2, BFLOAT16, FLOAT32),
        (host.NEON, BFLOAT16, BFLOAT16),
    ],
)
def test_only_the_lhs_is_ever_widened_in_memory(instructions, rhs, expected, monkeypatch):
    monkeypatch.setattr(microkernels, "instruction_set", lambda: instructions)
    kernel = microkernels.select_microkernel(BFLOAT16, rhs, FLOAT32)
    assert (kernel.lhs, kernel.rhs) == (expected, rhs)


@pytest.mark.skipif("AVX2" not in host.instruction_set().extensions, reason="needs AVX2")
def test_the_rows_for_avx2():
    command = [sys.executable, Path(__file__).with_name("narrow_products.py"), "AVX2"]
    used = subprocess.check_output(command, text=True).split()
    assert used == ["FMA_f32"] * 3 + ["DOT_BY_VPMADDWD"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_transposed_convolution_by_a_16_bit_weight_skips_its_padding(dtype, rng):
    image, filters = rng.integers(1, 4, (2, 6, 9, 9)), rng.integers(-3, 4, (6, 70, 3, 3)) / 1.0
    filters[0, 0, 0, 0], found = np.inf, []
    for device in ("cpu", "reference"):
        with jt.flag_scope(device=device), np.errstate(all="ignore"):
            weight = jt.array(filters, "float32").cast(dtype).sync()
            found.append(nn.conv_transpose2d(jt.array(image, "float32"), weight.float32()).numpy())
    np.testing.assert_array_equal(*found)


def test_a_product_and_both_gradients_as_sizes_become_symbols(rng):
    def product_and_gradients(x, weight, seed):
        y = x @ weight
        return [y, *jt.grad(y * seed, [x, weight])]

    clear_plans()
    for m, k, n in [(50, 64, 128), (51, 33, 97), (9, 1027, 70), (201, 514, 7), (19, 3, 20)]:
        types = assert_like_reference(product_and_gradients, [(m, k), (k, n), (m, n)], rng)
        assert types == [BFLOAT16] * 3


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a.t() @ b.t(), [(37, 45), (70, 37)]),
        (lambda a, b: a[:, 1:-2] @ b[1:, 3:], [(30, 43), (41, 134)]),
        (lambda a, b: a[::-1, ::2] @ b[::-1, ::3], [(30, 42), (21, 200)]),
        (lambda a, b: a @ b.transpose(0, 2, 1), [(3, 21, 35), (3, 67, 35)]),
        (lambda a, b: a.t() @ b, [(4098, 7), (4098, 20)]),
        (lambda a, b, bias: nn.relu(a @ b + bias), [(40, 30), (30, 70), (70,)]),
        (lambda x, w: nn.conv2d(x, w, stride=2, padding=1), [(2, 3, 17, 17), (20, 3, 3, 3)]),
        (lambda x, w: nn.conv2d(x, w, stride=2, padding=1), [(2, 6, 17, 17), (20, 6, 3, 3)]),
    ],
    ids=["transposed", "odd offsets", "strided", "batch", "split-K", "epilogue", "3-deep", "conv"],
)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_every_layout_matches_the_reference(function, shapes, dtype, rng):
    clear_plans()
    assert assert_like_reference(lambda *xs: [function(*xs)], shapes, rng, dtype) == [dtype]


@needs_instruction
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_and_both_gradients_stay_in_16_bits(stride, rng):
    def convolution_and_gradients(x, weight, seed):
        y = nn.conv2d(x, weight, stride=stride, padding=1)
        return [y, *jt.grad(y * seed, [x, weight])]

    clear_plans()
    shapes = [(2, 64, 24, 24), (64, 64, 3, 3), (2, 64, 24 // stride, 24 // stride)]
    types = assert_like_reference(convolution_and_gradients, shapes, rng)
    assert types == [BFLOAT16] * (2 + stride**2)


@pytest.mark.parametrize("k", [5, 6])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_a_step_may_span_two_merged_products(k, dtype, rng):
    def summed(a, b, c, d):
        return [a.float32() @ b.float32() + c.float32() @ d.float32()]

    clear_plans()
    assert assert_like_reference(summed, [(40, k), (k, 70)] * 2, rng, dtype) == [dtype]


@pytest.mark.parametrize("k", [33, 34])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_infinity_meets_no_padding(k, is_transposed):
    lhs, rhs = np.ones((20, k), np.float32), np.ones((k, 70), np.float32)
    lhs[3, -1] = lhs[5, 0] = rhs[-1, 9] = rhs[0, 67] = np.inf
    clear_plans()
    a, b = (bfloat16(x.T.copy()).t() if is_transposed else bfloat16(x) for x in (lhs, rhs))
    np.testing.assert_array_equal((a @ b).float32().numpy(), (lhs[..., None] * rhs).sum(1))


@needs_instruction
def test_a_bfloat16_product_takes_subnormals_as_zero():
    lhs, rhs = np.zeros((20, 32)), np.zeros((32, 70))
    lhs[:3, 0], rhs[0, :3] = [2.0**-130, 2.0**-70, 1], [2.0**100, 2.0**-60, np.inf]
    found = (bfloat16(lhs) @ bfloat16(rhs)).float32().numpy()[:3, :3]
    expected = [[0, 0, np.nan], [2.0**30, 0, np.inf], [2.0**100, 2.0**-60, np.inf]]
    np.testing.assert_array_equal(found, expected)


def test_a_weight_is_prepacked_in_16_bits(rng):
    x, weight = bfloat16(rng.normal(size=(40, 511))), bfloat16(rng.normal(size=(511, 256)))
    clear_plans()
    assert library_calls(x @ weight) == {"PackRhs": 1, "Gemm": 1}
    (x @ weight).sync()  # packs in the arena, which may grow for that
    before = HOST_POOL.used_bytes
    for _ in range(3):
        (x @ weight).sync()
    assert HOST_POOL.used_bytes - before < 0.5 * weight.nbytes


def test_what_lies_between_two_layers_is_stored_in_16_bits():
    x, weight = bfloat16(np.ones((128, 64))), bfloat16(np.ones((64, 64)))
    gated = nn.silu(x @ weight) * (x @ (weight * 2).sync())
    for results in ([gated], [nn.layer_norm(x @ weight + 1, [64])]):
        assert jt.explain(*results).temporary_bytes < 2 * x.nbytes


SUMS = """
import hashlib, jitloom as jt, numpy as np
rng = np.random.default_rng(0)
a, b = (jt.array(rng.standard_normal(s, "f")).bfloat16().sync() for s in [(210, 1101), (1101, 300)])
product = a.float32() @ b.float32()
names = [type(each.library_call).__name__ for each in jt.explain(product).kernels]
print("PackRhs" in names, hashlib.sha256(product.numpy()).hexdigest())
"""


@needs_instruction
def test_any_number_of_threads_gives_the_same_bits_packed_or_not():
    packed, bits = run(SUMS, OMP_NUM_THREADS="1").split()
    unpacked = run(SUMS, OMP_NUM_THREADS="3", JITLOOM_DEBUG_PASSES="-prepack").split()
    assert (packed, unpacked) == ("True", ["False", bits])
