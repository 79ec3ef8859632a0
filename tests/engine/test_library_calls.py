"""The CPU's library calls: GEMM, Winograd's method and split-K."""

import numpy as np
import pytest
from library_calls import library_calls

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.runtime.flush import clear_plans


def convolved_both_ways(x, weight, seed, padding):
    x, weight = jt.array(x), jt.array(weight)
    y = nn.conv2d(x, weight, padding=padding)
    return [y, *jt.grad(y * jt.array(seed), [x, weight])]


def exactly(x, weight, seed, padding):
    torch = pytest.importorskip("torch")
    x, weight = (torch.tensor(each, dtype=torch.float64).requires_grad_() for each in (x, weight))
    y = torch.conv2d(x, weight, padding=padding)
    return [
        each.detach().numpy()
        for each in (y, *torch.autograd.grad(y, (x, weight), torch.tensor(seed)))
    ]


@pytest.mark.parametrize(
    "sizes",
    [
        [(3, 64, 72, 22, 19, 1), (2, 41, 67, 30, 33, 1), (4, 130, 90, 12, 15, 1)],
        [(2, 64, 64, 26, 26, 0), (2, 64, 64, 22, 22, 3)],
        [(2, 256, 200, 6, 6, 1)],
    ],
    ids=["sizes that become symbols", "other padding", "small patches"],
)
def test_winograd_gives_a_convolution_and_both_gradients(sizes, rng):
    clear_plans()
    for batch, channels, filters, height, width, padding in sizes:
        x = rng.standard_normal((batch, channels, height, width), np.float32)
        weight = rng.standard_normal((filters, channels, 3, 3), np.float32)
        grown = 2 * padding - 2
        seed = rng.standard_normal((batch, filters, height + grown, width + grown), np.float32)
        ours = convolved_both_ways(x, weight, seed, padding)
        calls = library_calls(*ours)
        assert (calls["Winograd"], calls["WinogradGradient"]) == (2, 1)
        jt.sync(ours)
        for got, want in zip(ours, exactly(x, weight, seed, padding), strict=True):
            assert np.abs(got.numpy() - want).max() < 2e-5 * want.std()


@pytest.mark.parametrize("special", [np.nan, np.inf, 3e38])
def test_winograd_keeps_a_special_value_within_its_windows(special, rng):
    x = rng.standard_normal((2, 64, 24, 24), np.float32)
    x[1, 5, 9, 10] = special
    weight = rng.uniform(-1, 1, (64, 64, 3, 3)).astype(np.float32)
    y = nn.conv2d(jt.array(x), jt.array(weight), padding=1)
    assert "Winograd" in library_calls(y)
    want = exactly(x, weight, x, 1)[0]
    np.testing.assert_allclose(y.numpy(), want, rtol=1e-5, atol=3e-4)


@pytest.mark.parametrize(("length", "taps"), [(3, 4), (9, 3)])
@pytest.mark.parametrize("infinite", [0, 1])
def test_a_depthwise_transposed_convolution_keeps_an_infinity_in_place(length, taps, infinite):
    operands = np.ones((1, 2, 1, length), "float32"), np.ones((2, 1, 1, taps), "float32")
    operands[infinite].flat[-1] = np.inf
    found = nn.conv_transpose2d(*map(jt.array, operands), groups=2).numpy()
    rows = zip(*(each.reshape(2, -1) for each in operands), strict=True)
    np.testing.assert_array_equal(found[0, :, 0], [np.convolve(x, w) for x, w in rows])


@pytest.mark.parametrize(
    ("call", "dtype", "image", "kernel", "stride"),
    [
        ("Gemm", "float32", (2, 5, 6, 7), (5, 7, 3, 3), 1),
        ("Gemm", "float32", (1, 150, 9, 9), (150, 70, 4, 4), 2),
        ("Gemm", "float64", (3, 4, 2, 2), (4, 5, 9, 9), 1),
        ("Gemm", "bfloat16", (2, 5, 6, 7), (5, 7, 3, 3), 1),
        ("Winograd", "float32", (2, 70, 22, 23), (70, 64, 3, 3), 1),
        (None, "float32", (8, 4, 12, 12), (4, 16, 3, 3), 1),
        (None, "float32", (1, 64, 32, 32), (64, 3, 4, 4), 2),
    ],
)
def test_a_transposed_convolution_multiplies_no_padding(call, dtype, image, kernel, stride, rng):
    x, weight = (rng.integers(-2, 3, shape).astype("float32") for shape in (image, kernel))
    x[0, 0, 0, 0], x[-1, 1, -1, -1] = -0.0, np.inf
    weight[0, 0, 0, 0], weight[1, 1, -1, 0], weight[2, -1, -1, -1] = np.inf, np.nan, -np.inf
    clear_plans()
    y = nn.conv_transpose2d(jt.array(x).cast(dtype), jt.array(weight).cast(dtype), stride=stride)
    assert set(library_calls(y)) - {"PackRhs", "TransformFilters"} == ({call} if call else set())
    want = np.zeros(y.shape)
    for i, j in np.ndindex(kernel[2:]):
        with np.errstate(invalid="ignore"):
            reached = want[:, :, i::stride, j::stride][:, :, : image[2], : image[3]]
            reached += (x[:, :, None] * weight[:, :, i, j, None, None]).sum(1)
    np.testing.assert_allclose(y.float32().numpy(), want, atol=1e-3)


def test_winograd_can_be_switched_off(monkeypatch):
    x, weight = jt.rand(2, 64, 23, 24).sync(), jt.rand(64, 64, 3, 3).sync()
    monkeypatch.setattr(SETTINGS, "allow_winograd", False)
    assert "Winograd" not in library_calls(nn.conv2d(x, weight, padding=1))


def test_a_small_result_of_a_long_sum_gets_split_k(rng):
    for length in (4096, 6000, 4099):
        a, b = (rng.standard_normal((length, n), np.float32) for n in (7, 20))
        clear_plans()
        y = jt.array(a).transpose() @ jt.array(b)
        assert len(jt.explain(y).kernels) == (2 if length == 4099 else 3)
        np.testing.assert_allclose(y.numpy(), a.T.astype(float) @ b, atol=2e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_product_may_end_anywhere_in_a_panel(dtype, is_transposed, rng):
    for rows, columns in [(51, 24), (50, 32), (53, 33), (52, 80), (49, 96), (200, 97), (57, 160)]:
        left = rng.integers(-4, 5, (300, rows) if is_transposed else (rows, 300)).astype(dtype)
        right = rng.integers(-4, 5, (300, columns)).astype(dtype)
        x = jt.array(left, dtype)
        product = (x.t() if is_transposed else x) @ jt.array(right, dtype)
        assert "Gemm" in library_calls(product)
        np.testing.assert_array_equal(product.numpy(), (left.T if is_transposed else left) @ right)


def test_a_tile_whose_windows_lie_wholly_in_the_padding(rng):
    shapes = (8, 1, 1, 6), (1, 8, 1, 3), (8, 8, 1, 4)
    arrays = [rng.standard_normal(shape, "f") for shape in shapes]

    def result():
        x, first, second = map(jt.array, arrays)
        wide = nn.conv_transpose2d(x + 0, first, stride=2)
        y = nn.conv2d(wide, second, stride=3, padding=2, dilation=2)
        del wide
        return y.numpy()

    with jt.flag_scope(device="reference"):
        expected = result()
    np.testing.assert_array_equal(result(), expected)
