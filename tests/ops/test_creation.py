import random

import numpy as np
import pytest
from array_cases import REFUSED, assert_all_equal, ramp
from numpy.testing import assert_allclose

import jitloom as jt

DRAWS = 40_000
SLACK = 5 / DRAWS**0.5
"""Five standard errors, for a statistic whose own deviation is at most 1."""


def test_array_narrows_unless_told_otherwise():
    wide = np.arange(6.0).reshape(2, 3)
    made = [jt.array(wide), jt.array(wide.T), jt.array([1]), jt.array(True), jt.array(np.uint64(1))]
    assert [x.dtype for x in made] == ["float32", "float32", "int32", "bool", "uint64"]
    assert jt.array(wide, "float64").dtype == jt.array64(wide).dtype == "float64"
    assert jt.array(3.0).shape == [1]


def test_array_is_a_snapshot_of_any_view(device):
    base = ramp(4, 6)
    views = [base.T[1:], base[::-1, ::2], np.broadcast_to(base[0], (2, 6)), base.astype(">f4")]
    pairs = [(jt.array(view) * 2, view * 2) for view in views]
    base[:] = -1
    assert_all_equal(pairs)


def test_constants(device):
    x = jt.ones(2, 1, dtype="int8")
    made = [
        jt.zeros(2, 1),
        jt.empty((2, 1), "int64"),
        jt.full([2, 1], 2.5),
        jt.ones_like(x),
        jt.full_like(x, 7, "float16"),
        x.new_zeros((2, 1)),
        x.new_ones(2, 1),
        x.new_full([2, 1], 3),
    ]
    values = [0, 0, 2.5, 1, 7, 0, 1, 3]
    assert_all_equal([(got, np.full((2, 1), v)) for got, v in zip(made, values, strict=True)])
    assert [str(each.dtype) for each in made] == [
        "float32",
        "int64",
        "float32",
        "int8",
        "float16",
        "int8",
        "int8",
        "int8",
    ]


def test_coordinates_and_ranges(device):
    rows, columns = jt.index((2, 3))
    bounds = [(5,), (2, 9, 3), (5, -2, -2), (3, 1), (0.0, 1, 0.125), (1, 0, -0.25), (0,)]
    assert_all_equal(
        [
            *zip((rows, columns), np.indices((2, 3)), strict=True),
            (rows.index(-1), np.indices((2, 3))[1]),
            *[(jt.arange(*each), np.arange(*each)) for each in bounds],
            (jt.arange(jt.array(3)), [0, 1, 2]),
            (jt.arange(1 << 60, (1 << 60) + 2, dtype="int64"), [1 << 60, (1 << 60) + 1]),
            (jt.arange(0, 1000, 0.1), np.arange(0, 1000, 0.1).astype(np.float32)),
            *[
                (jt.linspace(-0.7, 0, n), np.linspace(-0.7, 0, n, dtype=np.float32))
                for n in (0, 1, 50)
            ],
        ]
    )
    assert (jt.arange(2).dtype, jt.arange(2.0).dtype, rows.dtype) == ("int32", "float32", "int32")


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_uniform_and_normal_numbers(dtype, device):
    uniform, normal = jt.rand(DRAWS, dtype=dtype), jt.randn(DRAWS, dtype=dtype)
    jt.sync([uniform, normal])
    assert uniform.dtype == normal.dtype == dtype
    u, n = uniform.numpy().astype(float), normal.numpy().astype(float)
    assert 0 <= u.min() < u.max() < 1
    assert_allclose([u.mean(), u.var(), n.mean(), n.std()], [0.5, 1 / 12, 0, 1], atol=SLACK)
    assert_allclose([np.mean(abs(n) > 2), np.corrcoef(u, n)[0, 1]], [0.0455, 0], atol=SLACK)


def frequencies(x, count):
    return np.bincount(x.numpy().ravel(), minlength=count) / x.numel()


def test_randint_covers_its_range_evenly(device):
    assert_allclose(frequencies(jt.randint(-2, 3, [DRAWS]) + 2, 5), 0.2, atol=SLACK / 2)
    assert jt.randint(1).tolist() == [0]
    whole = jt.randint(-(1 << 63), 1 << 63, (DRAWS,), "int64").numpy()
    assert abs(np.mean(whole < 0) - 0.5) < SLACK


def test_randperm_is_a_permutation(device):
    first, second = jt.randperm(99).tolist(), jt.randperm(99).tolist()
    assert sorted(first) == list(range(99))
    assert first != second


def test_multinomial_follows_the_weights(device):
    weights = jt.array([0, 1, 0, 3, 4, 0.0])
    want = weights.numpy() / 8
    replaced = frequencies(jt.multinomial(weights, DRAWS, replacement=True), 6)
    distinct = jt.multinomial(weights.repeat(DRAWS, 1), 3)
    assert_allclose([replaced, frequencies(distinct[:, 0], 6)], [want, want], atol=SLACK / 2)
    assert not replaced[want == 0].any()
    assert (np.sort(distinct.numpy()) == [1, 3, 4]).all()


def test_bernoulli_follows_the_probabilities(device):
    means = jt.bernoulli(jt.array([0, 0.3, 1]).repeat(DRAWS, 1)).mean(0).tolist()
    assert means == [0, pytest.approx(0.3, abs=SLACK / 2), 1]


def test_normal_is_differentiable_in_its_parameters(device):
    mean, std = jt.array([10.0, -10.0]), jt.array([2.0])
    drawn = jt.normal(mean, std, (DRAWS, 2))
    by_mean, by_std = jt.grad(drawn, [mean, std])
    noise = (drawn.numpy() - [10, -10]) / 2
    assert_allclose([noise.mean(), noise.std()], [0, 1], atol=SLACK)
    assert by_mean.tolist() == [DRAWS, DRAWS]
    assert by_std.item() == pytest.approx(noise.sum(), abs=0.1)


def test_a_draw_is_fixed_when_it_is_recorded(device):
    def draws():
        jt.set_global_seed(7)
        return [jt.rand(9), jt.randint(99, shape=9), jt.randn_like(jt.ones(9))], random.random()

    (first, python_first), (second, python_second) = draws(), draws()
    jt.seed(8)
    assert [x.tolist() for x in first] == [x.tolist() for x in second[::-1]][::-1]
    assert (python_first, jt.get_seed()) == (python_second, 8)
    assert jt.rand(9).tolist() != first[0].tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jt.array([1 << 40]), "does not fit in int32"),
        (lambda: jt.array(["a"]), "real numbers"),
        (lambda: jt.zeros(5, -2), "negative"),
        (lambda: jt.zeros(2.5), "integers"),
        (lambda: jt.zeros([2], "int32", dtype="int8"), "two dtypes"),
        (lambda: jt.full([1], np.int64(-1), "uint8"), "does not fit"),
        (lambda: jt.index([2], 1), "axis 1"),
        (lambda: jt.arange(0, 1, 0), "cannot count"),
        (lambda: jt.arange(300, dtype="uint8"), "does not fit"),
        (lambda: jt.linspace(0, 1, -1), "negative"),
        (lambda: jt.rand(2, dtype="int32"), "makes floats"),
        (lambda: jt.random([2], type="beta"), "uniform"),
        (lambda: jt.randint(3, 3), "low < high"),
        (lambda: jt.randint(0, 257, dtype="uint8"), "does not fit"),
        (lambda: jt.randperm(-1), "negative"),
        (lambda: jt.index([129], 0, "int8"), "below 129 as int8"),
        (lambda: jt.sync([1]), "sync takes Vars"),
        (lambda: jt.normal(0, -1), "at least 0"),
        (lambda: jt.normal(0, np.float32(-1)), "at least 0"),
        (lambda: jt.normal(jt.zeros(2, 3), 1, (3,)), "cannot draw"),
        (lambda: jt.multinomial([1, -1], 1), "negative"),
        (lambda: jt.multinomial([1, 0], 2), "1 positive"),
        (lambda: jt.multinomial([0, 0], 1, replacement=True), "0 positive"),
    ],
)
def test_bad_arguments(call, message, device):
    with pytest.raises(REFUSED, match=message):
        call()
