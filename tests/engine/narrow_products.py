"""Runs each kind of kernel that has 16-bit or 8-bit factors, and compares it with NumPy.

It prints the instructions that they used, and needs no pytest, so an emulated Python can run it.
An argument names an instruction set to use in place of the host's.
"""

import sys

import numpy as np

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends.cpu import host
from jitloom._engine.backends.cpu.microkernels import select_byte_microkernel
from jitloom._engine.backends.memory import HOST_POOL

rng = np.random.default_rng(0)


def integers(dtype, *shape):
    """Their sums are exact in any order."""
    array = rng.integers(-3, 4, shape).astype(np.float32)
    return array, jt.array(array).cast(dtype).sync()


def library_call(result, kind):
    calls = [each.library_call for each in jt.explain(result).kernels]
    return next(call for call in calls if type(call).__name__ == kind)


def product_by_weight(lhs, rhs):
    """The weight is packed in 16 bits, and then held only so."""
    (a, x), (b, weight) = integers(lhs, 31, 258), integers(rhs, 260, 258)
    kernel = library_call(x.float32() @ weight.float32().t(), "Gemm").kernel
    assert kernel.rhs.name == rhs
    used = []
    for _ in range(3):
        np.testing.assert_array_equal((x.float32() @ weight.float32().t()).numpy(), a @ b.T)
        used.append(HOST_POOL.used_bytes)
    assert used[-1] - used[0] < weight.nbytes / 2
    np.testing.assert_array_equal(weight.float32().numpy(), b)
    return kernel.multiply_add


def product_of_transposed():
    (a, x), (b, y) = integers("bfloat16", 37, 21), integers("bfloat16", 37, 70)
    np.testing.assert_array_equal((x.t() @ y).float32().numpy(), a.T @ b)


def product_of_bytes():
    a, b = rng.integers(-128, 128, (2, 21, 70), "int8")
    a[0] = b[0] = -128
    found = jt.array(a, "int8").int32() @ jt.array(b, "int8").int32().t()
    library_call(found, "QuantizedGemm")
    np.testing.assert_array_equal(found.numpy(), a.astype(int) @ b.T)
    return select_byte_microkernel().multiply_add


def attention():
    arrays = [jt.array(rng.standard_normal((2, 67, 18), "f")).bfloat16().sync() for _ in range(3)]

    def results():
        attended = nn.scaled_dot_product_attention(*arrays, is_causal=True)
        return [attended, *jt.grad(attended.sqr(), arrays)]

    found = results()
    assert "attention_gradient" in str(jt.explain(*found))
    jt.sync(found)
    with jt.flag_scope(device="reference"):
        arrays = [jt.array(x.float32().numpy()) for x in arrays]
        for got, want in zip(found, results(), strict=True):
            error = got.numpy().astype(np.float32) - want.numpy()
            assert np.linalg.norm(error) < 0.01 * np.linalg.norm(want.numpy())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        host.cross_compile_for(getattr(host, name))
    product_of_transposed()
    attention()
    pairs = ("bfloat16", "bfloat16"), ("float32", "bfloat16"), ("float16", "float16")
    print(*(product_by_weight(*pair) for pair in pairs), product_of_bytes())
