import numpy as np
import pytest
import torch
from array_cases import REFUSED, assert_all_equal
from numpy.testing import assert_allclose
from op_table import OpCase, check_case, given, integers, normal, positive, uniform

import jitloom as jt
from jitloom.distributions import Bernoulli, Categorical, Normal, OneHotCategorical, Uniform

DRAWS = 20_000


def row(kind, names, parameters, value):
    """Two distributions of one kind, and a value."""

    def measures(module, value, *given):
        halves = given[: len(given) // 2], given[len(given) // 2 :]
        make = getattr(module, kind)
        p, q = (make(**dict(zip(names, h, strict=True))) if names else make(*h) for h in halves)
        return [p.log_prob(value), p.entropy(), module.kl_divergence(p, q)]

    return OpCase(
        " ".join([kind, *names]),
        lambda *inputs: measures(jt.distributions, *inputs),
        lambda *inputs: measures(torch.distributions, *inputs),
        [value, *parameters],
    )


LIMITS = [(-1, 0), (1, 2), (-3, -2), (3, 4)]
CASES = [
    row("Normal", [], [normal(2, 3), positive(3)] * 2, normal(4, 1, 3)),
    row("Uniform", [], [uniform(*each, 3) for each in LIMITS], uniform(0, 1, 2, 3)),
    row("Bernoulli", ["probs"], [uniform(0.1, 0.9, 5)] * 2, given([0, 1, 1, 0, 1])),
    row("Bernoulli", ["logits"], [normal(5)] * 2, given([0, 1, 1, 0, 1])),
    row("Categorical", ["probs"], [positive(3, 4)] * 2, integers(0, 4, 2, 3)),
    row("Categorical", ["logits"], [normal(4)] * 2, integers(0, 4, 5)),
    row("OneHotCategorical", ["logits"], [normal(2, 3)] * 2, given(np.eye(3)[:2], "int32")),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


def test_samples_have_the_right_means(device):
    probs = [[0.2, 0.8, 0], [0.5, 0, 0.5]]
    pairs = [
        (Normal([1, -2], 0.5).sample((DRAWS, 2)), [1, -2]),
        (Uniform(2, 3).sample([DRAWS]), 2.5),
        (Bernoulli([0.1, 1]).sample((DRAWS, 2)), [0.1, 1]),
        (Categorical(probs).sample([DRAWS]), [0.8, 1]),
        (OneHotCategorical(probs).sample([DRAWS]), probs),
    ]
    for samples, mean in pairs:
        assert samples.shape == (DRAWS, *np.shape(mean))
        assert_allclose(samples.numpy().mean(0), mean, atol=5 / DRAWS**0.5)
    assert (Categorical(probs).sample().shape, Categorical(probs[0]).sample().shape) == ([2], [1])


def test_impossible_outcomes_give_infinities_and_no_nan(device):
    logits = jt.array([0, -np.inf])
    sure, fair = Categorical(logits=logits), Categorical([1, 1])
    assert_all_equal(
        [
            (sure.entropy(), 0),
            (jt.grad(sure.entropy(), logits), [0, 0]),
            (sure.log_prob(1), -np.inf),
            (jt.distributions.kl_divergence(fair, sure), np.inf),
            (Bernoulli([0, 1]).entropy(), [0, 0]),
            (Uniform(0, 1).log_prob([-1, 0, 1]), [-np.inf, 0, -np.inf]),
        ]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Normal(0, 0), "positive sigma"),
        (lambda: Uniform(1, 1), "low < high"),
        (lambda: Bernoulli(1.5), "from 0 to 1"),
        (lambda: Categorical([0, 0]), "probs"),
        (lambda: Categorical([1], [1]), "either"),
        (lambda: Categorical([1, 1]).log_prob(2).item(), "index 2"),
        (lambda: Normal([0, 0], 1).sample([3]), "broadcast"),
        (lambda: jt.distributions.kl_divergence(Normal(0, 1), Uniform(0, 1)), "one kind"),
    ],
)
def test_bad_arguments(call, message, device):
    with pytest.raises(REFUSED, match=message):
        call()


def test_a_negative_category_does_not_count_from_the_end(device):
    with pytest.raises(IndexError, match="-1"):
        jt.distributions.Categorical(jt.array([0.2, 0.8])).log_prob(jt.array([-1])).item()
