"""Each result of Winograd's method is accurate for the products that it sums, whatever is near."""

import numpy as np
import pytest
from library_calls import library_calls
from numpy.lib.stride_tricks import sliding_window_view

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.runtime.flush import clear_plans

BOUND = 1e-3
"""Of the sum of the absolute values of a result's own products."""
IMAGE, WEIGHT, GRAD = (3, 70, 19, 18), (67, 70, 3, 3), (3, 67, 19, 18)


def ours(x, weight, grad):
    x, weight = jt.array(x), jt.array(weight)
    y = nn.conv2d(x, weight, padding=1)
    return [y, *jt.grad(y * jt.array(grad), [x, weight])]


def exact(x, weight, grad):
    def windows(image):
        padded = np.pad(image.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])
        return sliding_window_view(padded, (3, 3), (2, 3))

    weight = weight.astype(float)
    height, width = x.shape[2:]
    scattered = np.zeros((*x.shape[:2], height + 2, width + 2))
    with np.errstate(invalid="ignore"):
        for i, j in np.ndindex(3, 3):
            tap = np.tensordot(grad.astype(float), weight[..., i, j], [1, 0])
            scattered[..., i : i + height, j : j + width] += tap.transpose(0, 3, 1, 2)
        return [
            np.tensordot(windows(x), weight, [(1, 4, 5), (1, 2, 3)]).transpose(0, 3, 1, 2),
            scattered[..., 1:-1, 1:-1],
            np.tensordot(grad.astype(float), windows(x), [(0, 2, 3), (0, 2, 3)]),
        ]


def worst_errors(*arrays):
    """Relative to each result's own products. A result that is not finite must be the same."""
    arrays = [each.astype(np.float32) for each in arrays]
    results = ours(*arrays)
    jt.sync(results)
    worst = []
    for got, want, size in zip(results, exact(*arrays), exact(*map(abs, arrays)), strict=True):
        got, is_sized = got.numpy(), np.isfinite(size) & (size > 0)
        np.testing.assert_array_equal(got[~is_sized], want[~is_sized])
        worst.append(np.max(abs(got[is_sized] - want[is_sized]) / size[is_sized], initial=0))
    return worst


def normal(shape, rng):
    return rng.standard_normal(shape)


def level(shape, rng):
    return np.full(shape, 0.7)


def rectified(shape, rng):
    return np.maximum(rng.standard_normal(shape), 0)


def sparse(shape, rng):
    return rng.standard_normal(shape) * (rng.random(shape) < 0.02)


def boxed(shape, rng):
    """A mask, or a weight with a single tap."""
    box = np.zeros(shape)
    top, left = rng.integers(shape[2] - 1), rng.integers(shape[3] - 1)
    box[..., top : top + shape[2] // 3, left : left + shape[3] // 3] = 1
    return box


def faded(shape, rng):
    """Pixels or taps of very different sizes, all of one sign."""
    return rng.random(shape) * 10.0 ** rng.uniform(-3.5, 0, shape[2:])


def heavy_tailed(shape, rng):
    return rng.standard_normal(shape) * 10.0 ** rng.uniform(-6, 6, shape)


def tiny(shape, rng):
    """Their squares underflow."""
    return faded(shape, rng) * 1e-24


def with_outliers(shape, rng):
    """Each in all channels of a pixel, from harmless to overwhelming."""
    plain = rng.choice([normal, level, sparse])(shape, rng)
    for _ in range(12):
        sample, top, left = (rng.integers(shape[axis]) for axis in (0, 2, 3))
        plain[sample, :, top, left] = 10.0 ** rng.choice([1, 2, 2.5, 3, 3.5, 4, 9])
    return plain


KINDS = [normal, level, rectified, sparse, boxed, faded, heavy_tailed, with_outliers]


def test_these_sizes_take_the_method(rng):
    results = ours(*(normal(shape, rng).astype(np.float32) for shape in (IMAGE, WEIGHT, GRAD)))
    calls = library_calls(*results)
    assert (calls["Winograd"], calls["WinogradGradient"]) == (2, 1)


@pytest.mark.parametrize("of_image", [*KINDS, tiny])
def test_an_error_is_bounded_by_its_own_products(of_image, rng):
    for other in KINDS:
        errors = worst_errors(of_image(IMAGE, rng), other(WEIGHT, rng), other(GRAD, rng))
        assert max(errors) < BOUND, other.__name__


@pytest.mark.parametrize("special", [np.nan, np.inf, -1e30])
@pytest.mark.parametrize("operand", range(3))
def test_a_special_value_reaches_only_its_own_results(operand, special, rng):
    arrays = [1 + rng.random(shape) for shape in (IMAGE, WEIGHT, GRAD)]
    arrays[operand][1, 5, 0, 0] = arrays[operand][2, -1, -1, -1] = special
    assert max(worst_errors(*arrays)) < 1e-5


def test_one_pixel_of_a_gradient_beside_an_outlier(rng):
    """The weights' gradient then has a single product, and nothing to hide an error behind."""
    grad = np.zeros(GRAD)
    grad[0, :, 5, 5] = 1
    for outlier in (10, 30, 100, 300, 1e3, 3e3, 1e4):
        for top, left in [(3, 3), (7, 7), (8, 4), (8, 8)]:
            x = np.zeros(IMAGE)
            x[0, :, 4:7, 4:7], x[0, :, top, left] = 1 + rng.random((70, 3, 3)), outlier
            assert max(worst_errors(x, level(WEIGHT, rng), grad)) < BOUND


def test_ordinary_data_is_not_summed_directly(rng):
    """A plain sum of small integers is exact, and the method's seldom is."""
    kinds = (rectified, IMAGE), (normal, WEIGHT), (rectified, GRAD)
    arrays = [np.round(4 * kind(shape, rng)).astype(np.float32) for kind, shape in kinds]
    for got, want, axis in zip(ours(*arrays), exact(*arrays), (1, 1, 0), strict=True):
        assert (got.numpy() == want).take(range(16), axis).all(axis).mean() < 0.05


def test_any_number_of_threads_sums_the_same_results_directly(rng, monkeypatch):
    arrays = with_outliers(IMAGE, rng), faded(WEIGHT, rng), sparse(GRAD, rng)
    runs = []
    for threads in ("1", "5"):
        with monkeypatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", threads)
            thread_count.cache_clear()
            clear_plans()
            runs.append([each.numpy() for each in ours(*(x.astype(np.float32) for x in arrays))])
    thread_count.cache_clear()
    clear_plans()
    for one, many in zip(*runs, strict=True):
        np.testing.assert_array_equal(one, many)
