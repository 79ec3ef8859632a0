"""Attention for a few queries reads each key and value once, whatever their layout and length."""

import numpy as np
import pytest

import jitloom as jt
from jitloom import torch
from jitloom._engine.counters import COUNTERS
from jitloom.torch.nn import functional


def built_in(query, keys, values):
    return functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)


def written_out(query, keys, values):
    def repeated(x):
        batch, heads, length, width = x.shape
        wide = x[:, :, None].expand(batch, heads, query.shape[1] // heads, length, width)
        return wide.reshape(batch, -1, length, width)

    return (query @ repeated(keys).mT / 8).softmax(-1) @ repeated(values)


def operands(batch, heads, shared, queries, length, width, order):
    rng = np.random.default_rng(length)
    shapes = (batch, heads, queries, width), *[(batch, shared, length + 1, width)] * 2
    query, *cache = (torch.tensor(rng.normal(size=each), dtype=torch.float32) for each in shapes)
    cache = [x.permute(order).contiguous().permute(np.argsort(order).tolist()) for x in cache]
    jt.sync([x.as_var() for x in cache])
    return query, *(x[:, :, 1:] for x in cache)


@pytest.mark.parametrize("attend", [built_in, written_out])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 9, 3, 1, 131, 64, (2, 0, 1, 3)),
        (2, 2, 2, 1, 128, 80, (0, 1, 2, 3)),
        (4, 8, 4, 3, 333, 16, (0, 2, 1, 3)),
    ],
)
def test_against_the_reference_device(attend, sizes):
    with jt.flag_scope(device="reference"):
        wanted = attend(*operands(*sizes)).tolist()
    result = attend(*operands(*sizes))
    calls = [kernel.library_call for kernel in jt.explain(result.as_var()).kernels]
    assert sum("BatchedMatvec" in str(each) for each in calls) == 2
    np.testing.assert_allclose(result.tolist(), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("attend", [built_in, written_out])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_cache_is_read_where_it_lies(attend, dtype):
    def attended():
        arrays = [x.to(dtype) for x in operands(1, 9, 3, 1, 131, 64, (0, 1, 2, 3))]
        jt.sync([x.as_var() for x in arrays])
        return attend(*arrays).float()

    with jt.flag_scope(device="reference"):
        wanted = attended().tolist()
    result = attended()
    plan = jt.explain(result.as_var())
    assert sum("BatchedMatvec" in str(each.library_call) for each in plan.kernels) == 2
    assert plan.temporary_bytes < 3 * 131 * 64 * 2
    np.testing.assert_allclose(result.tolist(), wanted, atol=2e-3)


def test_one_plan_serves_every_length():
    rng, plans = np.random.default_rng(0), []
    for length in (5, 6, 7, 17, 64, 65, 300):
        query, keys, values = (rng.normal(size=(3, n, 32)) for n in (2, length, length))
        values[1, -1, 0] = np.inf
        q, k, v = (torch.tensor(x, dtype=torch.float32) for x in (query, keys, values))
        result = ((q @ k.mT).square() @ v).tolist()
        np.testing.assert_allclose(result, (query @ keys.mT) ** 2 @ values, rtol=1e-3, atol=1e-2)
        plans.append(COUNTERS.plans)
    assert plans[1] == plans[-1]


def test_a_linear_layer_of_few_rows_is_no_batch_of_matvecs():
    y = jt.nn.linear(jt.rand(1, 16, 384).sync(), jt.rand(384, 384).sync())
    assert "BatchedMatvec" not in str([kernel.library_call for kernel in jt.explain(y).kernels])


def test_a_linear_layer_is_no_batch_of_matrices():
    x, weight = jt.rand(4, 256).sync(), jt.rand(256, 128).sync()
    for product in (x @ weight, (x @ weight) @ weight.transpose()):
        assert not any("Matvec" in str(each.library_call) for each in jt.explain(product).kernels)
