"""What is fused, asserted on kernel counts and bytes rather than on time."""

import numpy as np
import pytest
from library_calls import library_calls

import jitloom as jt
from jitloom import nn


def normal(rng, *shape):
    return jt.array(rng.standard_normal(shape))


def test_a_ten_op_chain_is_one_kernel(rng, device):
    x, y = normal(rng, 1000), normal(rng, 1000)
    z = (((x * y + x) * 0.5 - y).abs().sqrt() + x * 2).tanh() * y
    (kernel,) = jt.explain(z).kernels
    assert kernel.ops == ["mul", "add", "mul", "sub", "abs", "sqrt", "mul", "add", "tanh", "mul"]
    assert [line.rpartition(":")[0] for line in kernel.lines] == [__file__]
    before = jt.stats()
    z.sync()
    assert (jt.stats() - before).launches == 1
    assert jt.explain(z).kernels == []


def test_explain_runs_and_compiles_nothing(rng):
    y = normal(rng, 77, 3).sinh().sum(0)
    before = jt.stats()
    assert "sinh" in str(jt.explain(y))
    assert len(jt.explain(y, device="reference").kernels) > 1
    assert ((jt.stats() - before).compiles, (jt.stats() - before).launches) == (0, 0)


def test_dependent_reductions_over_rows_share_a_kernel(rng, device):
    x = normal(rng, 64, 300)
    centred = x - x.mean(1, keepdims=True)
    y = nn.softmax(centred / (centred.sqr().mean(1, keepdims=True) + 1e-5).sqrt(), 1)
    del centred
    report = jt.explain(y)
    assert (len(report.kernels), report.temporary_bytes) == (1, 0)


def test_a_batch_norm_reads_its_input_twice_and_finishes_its_sums_together(rng, device):
    images = rng.standard_normal((8, 64, 64, 16)).astype(np.float32)
    x, norm = jt.array(images).sync().permute(0, 3, 1, 2), nn.BatchNorm(16)
    jt.sync_all()
    y = norm(x)
    assert len(jt.explain(y).kernels) == 3  # partial sums, statistics, result
    expected = (images - images.mean((0, 1, 2), float)) / images.std((0, 1, 2), float)
    np.testing.assert_allclose(y.numpy(), expected.transpose(0, 3, 1, 2), atol=1e-4)


def test_stop_fuse_divides_a_kernel(rng, device):
    x = normal(rng, 40, 50)
    assert len(jt.explain((x + 1).sum(1)).kernels) == 1
    assert len(jt.explain((x + 1).stop_fuse().sum(1)).kernels) == 2


def test_bias_and_activation_run_in_the_matmul(rng):
    y = nn.gelu(nn.linear(normal(rng, 32, 48), normal(rng, 64, 48), normal(rng, 64)))
    assert [kernel.ops for kernel in jt.explain(y).kernels] == [["linear", "gelu"]]


def by_hand(x, w, stride, padding, dilation):
    (n, c, height, width), (f, _, kh, kw) = x.shape, w.shape
    rows = (height + 2 * padding - dilation * (kh - 1) - 1) // stride + 1
    columns = (width + 2 * padding - dilation * (kw - 1) - 1) // stride + 1
    space = [n, f, c, rows, columns, kh, kw]
    at = [f"i{a}*{stride}-{padding}+i{b}*{dilation}" for a, b in ((3, 5), (4, 6))]
    windows = x.reindex(space, ["i0", "i2", *at])
    product = windows * w.broadcast(windows, [0, 3, 4])
    return product.sum(6).sum([2, 5]), (windows, product)


@pytest.mark.parametrize("geometry", [(1, 1, 1), (2, 1, 1), (1, 2, 2), (3, 0, 1)])
def test_a_hand_written_convolution_gets_the_built_in_kernels(geometry, rng, device):
    x, w = normal(rng, 2, 16, 12, 14), normal(rng, 32, 16, 3, 3)
    y, still_held = by_hand(x, w, *geometry)
    built_in = nn.conv2d(x, w, None, *geometry)
    ours, theirs = ([z, *jt.grad(z.tanh(), [x, w])] for z in (y, built_in))
    report, expected = jt.explain(*ours), jt.explain(*theirs)
    assert len(report.kernels) == len(expected.kernels)
    assert report.temporary_bytes <= expected.temporary_bytes < still_held[1].numel()
    jt.sync_all()
    assert all(jt.explain(each).kernels for each in still_held), "the 7-d arrays were stored"
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-3)


def test_the_gradient_of_a_plain_sum_is_still_a_contraction(rng):
    x, w = normal(rng, 2, 8, 9, 9), normal(rng, 16, 8, 3, 3)
    assert library_calls(*jt.grad(nn.conv2d(x, w).sum(), [x, w]))["Gemm"] == 2


def test_a_product_of_broadcasts_is_not_stored_whatever_its_op(rng, device):
    a, b = normal(rng, 300, 1, 3), normal(rng, 1, 400, 3)
    nearest = (a - b).sqr().sum(2).min(1)
    report = jt.explain(nearest, *jt.grad(nearest, [a, b]))
    assert report.temporary_bytes < 300 * 400 * 3 * 4


def test_the_gradients_of_many_slices_gather_in_one_buffer(rng, device):
    x = normal(rng, 4, 30, 64)
    grad = jt.grad(sum(step.sqr().sum() for step in x.unbind(1)), x)
    assert jt.explain(grad).temporary_bytes < x.nbytes
    np.testing.assert_allclose(grad.numpy(), 2 * x.numpy())


def test_temporaries_share_memory(rng, device):
    x, w = normal(rng, 256, 64), normal(rng, 64, 64)
    for _ in range(20):
        x = (x @ w).tanh()
    assert jt.explain(x).temporary_bytes <= 3 * 256 * 64 * 4


def test_a_layout_is_kept_from_one_flush_to_the_next(rng):
    x, w = normal(rng, 2, 8, 9, 9), normal(rng, 8, 8, 3, 3)
    y = nn.conv2d(x, w).sync()
    assert y._stored.order == (0, 2, 3, 1)
    assert nn.relu(y).sync()._stored.order == (0, 2, 3, 1)
    assert y.numpy().flags.c_contiguous


def test_a_scatter_that_two_masks_hide_is_dropped(device):
    scattered = jt.ones(3).reindex_reduce("add", [4], ["@e0(i0)"], extras=[jt.array([0, 0, 2])])
    hidden = scattered.reindex([8], ["i0"]).reindex([2], ["i0+5"])
    del scattered
    assert len(jt.explain(hidden).kernels) == 1
    assert hidden.tolist() == [0, 0]


def test_a_short_sum_is_written_out_inside_its_reader(rng, device):
    a, b = normal(rng, 300, 1, 3), normal(rng, 1, 400, 3)
    nearest = (a - b).sqr().sum(2).min(1)
    copy, reader = jt.explain(nearest).kernels
    assert not copy.schedule.nest.inner
    assert reader.schedule.nest.reduction_length == 400
    assert jt.explain(nearest).temporary_bytes < b.nbytes + 256
    want = ((a.numpy() - b.numpy()) ** 2).sum(2).min(1)
    np.testing.assert_allclose(nearest.numpy(), want, rtol=1e-5)


def test_a_few_rows_times_a_large_weight_do_not_copy_the_weight(rng):
    x, weight, bias = normal(rng, 5, 70), normal(rng, 300, 70), normal(rng, 300)
    y = nn.linear(x, weight, bias)
    assert jt.explain(y).temporary_bytes < weight.nbytes // 8
    want = x.numpy() @ weight.numpy().T + bias.numpy()
    np.testing.assert_allclose(y.numpy(), want, rtol=1e-4, atol=1e-4)


def test_a_long_chain_of_transposes_and_reshapes_stays_small(device):
    array = np.arange(360, dtype=np.float32).reshape(3, 4, 5, 6)
    x = jt.array(array)
    for shape in [(6, 5, 4, 3), (8, 9, 5), (10, 36), (3, 4, 5, 6)] * 4:
        x, array = x.transpose().reshape(shape), array.T.reshape(shape)
    assert max(len(kernel.source) for kernel in jt.explain(x).kernels) < 100_000
    np.testing.assert_array_equal(x.numpy(), array)
