"""The gamma function's family, and the distributions that need it or count trials."""

import math

import mpmath
import pytest
import torch
from numpy.testing import assert_allclose
from op_table import OpCase, check_case, given, integers, positive, uniform

import jitloom as jt
from jitloom import distributions

WIDE = [1e-8, 0.3, 1, 1.4616, 2, 9.9, 10.1, 1e3, 1e12, -1e-5, -0.5, -2.7, -40.2]
INF = math.inf


def measures(ours, theirs, count):
    def all_of(kind, divergence, x, *parameters):
        first, second = kind(*parameters[:count]), kind(*parameters[count:])
        return first.log_prob(x), first.entropy(), divergence(first, second)

    return (
        lambda *args: all_of(ours, distributions.kl_divergence, *args),
        lambda *args: all_of(theirs, torch.distributions.kl_divergence, *args),
    )


CASES = [
    OpCase(
        "at the poles",
        lambda x: (jt.lgamma(x), jt.digamma(x)),
        lambda x: (x.lgamma(), x.digamma()),
        [given([0, -1, -7, INF, math.nan])],
        order=0,
    ),
    OpCase("of integers", jt.lgamma(), torch.lgamma, [integers(1, 9, 4)], dtype="float32"),
    OpCase(
        "igamma",
        jt.igamma,
        lambda a, x: torch.igamma(a, x),
        [given([0, 1, 2, -1, INF]), given([[0], [3], [INF]])],
        order=0,
    ),
    OpCase(
        "Gamma",
        *measures(distributions.GammaDistribution, torch.distributions.Gamma, 2),
        [positive(2, 3), positive(3), positive(1), positive(3), positive(3)],
    ),
    OpCase(
        "Geometric",
        *measures(distributions.Geometric, torch.distributions.Geometric, 1),
        [integers(0, 5, 2, 3), uniform(0.1, 0.9, 3), uniform(0.1, 0.9, 3)],
    ),
    OpCase(
        "Geometric by logits",
        lambda z: distributions.Geometric(logits=z).log_prob(2),
        lambda z: torch.distributions.Geometric(logits=z).log_prob(torch.tensor(2)),
        [uniform(-30, 30, 5)],
    ),
]


@pytest.fixture
def uncompiled():
    with jt.flag_scope(device="reference"):
        yield


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, uncompiled, rng):
    check_case(case, rng)


def test_lgamma_and_its_derivatives_to_full_precision(device):
    x = jt.array(WIDE, "float64")
    results = [jt.lgamma.apply(x)]
    for _ in range(3):
        results.append(jt.grad(results[-1], x))
    jt.sync(results)
    assert_allclose(results[0].numpy(), list(map(math.lgamma, WIDE)), 1e-13, 1e-14)
    for order, result in enumerate(results[1:]):
        assert_allclose(result.numpy(), [float(mpmath.psi(order, v)) for v in WIDE], 1e-12, 1e-13)


@pytest.mark.parametrize(("a", "x"), [(0.01, 1e-9), (0.5, 0.3), (3, 4), (2, 30), (900, 880)])
def test_igamma_and_both_of_its_gradients(a, x, uncompiled):
    inputs = jt.array(a, "float64"), jt.array(x, "float64")
    result = jt.igamma(*inputs)
    with mpmath.workdps(40):
        exact = [
            mpmath.diff(lambda a, x: mpmath.gammainc(a, 0, x, regularized=True), (a, x), orders)
            for orders in ((0, 0), (1, 0), (0, 1))
        ]
    got = [each.item() for each in (result, *jt.grad(result, inputs))]
    assert_allclose(got, list(map(float, exact)), 1e-6)
    assert got[0] == pytest.approx(float(exact[0]), 1e-11)


def test_gamma_samples_and_their_gradients_have_the_right_moments(uncompiled):
    shape, rate = jt.array([0.3, 4.0]), jt.array([2.0])
    gamma = distributions.GammaDistribution(shape, rate)
    drawn = gamma.sample((20000, 2))
    assert_allclose(drawn.mean(0).numpy(), gamma.mean().numpy(), 0.04)
    assert_allclose(drawn.var(0).numpy(), gamma.variance().numpy(), 0.1)
    assert_allclose(gamma.cdf(drawn).mean(0).numpy(), 0.5, 0.02)
    assert_allclose(jt.grad(drawn.mean(0), shape).numpy(), 0.5, 0.03)
    assert gamma.mode().tolist() == [0, 1.5]
    assert (gamma.sample() != gamma.sample()).all()


def test_geometric_samples(uncompiled):
    drawn = distributions.Geometric([0.2, 1]).sample((20000, 2))
    assert drawn.dtype == "int32"
    assert_allclose(drawn.mean(0).numpy(), [4, 0], 0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jt.polygamma(1.0, -1), "order"),
        (lambda: jt.igamma([1, 2], [1, 2, 3]), "broadcast"),
        (lambda: distributions.GammaDistribution(0, 1), "positive"),
        (lambda: distributions.Geometric(0), "positive"),
    ],
)
def test_bad_arguments(call, message, uncompiled):
    with pytest.raises(ValueError, match=message):
        call()
