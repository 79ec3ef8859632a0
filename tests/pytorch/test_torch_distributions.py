import importlib

import numpy as np
import pytest
from differential import agree, real_torch, with_gradients

import jitloom.torch as torch
from jitloom.torch import distributions

pytestmark = pytest.mark.usefixtures("on_reference")

_rng = np.random.default_rng(0)
X, Y = _rng.uniform(0.2, 0.9, (2, 3)), _rng.uniform(1, 2, 3)
SHARES, CHOICES = [0.2, 0.5, 0.3], [0, 1, 0]


def factor(x, y):
    return (x.unsqueeze(-1) * y).tril() + y.diag()


# How to build one from X and Y, and a value that it can take.
KINDS = {
    "Normal": (lambda d, x, y: d.Normal(x, y), SHARES),
    "LogNormal": (lambda d, x, y: d.LogNormal(y, x / 2), SHARES),
    "Uniform": (lambda d, x, y: d.Uniform(-x, y), SHARES),
    "Gamma": (lambda d, x, y: d.Gamma(x, y), SHARES),
    "Exponential": (lambda d, x, y: d.Exponential(x), SHARES),
    "Chi2": (lambda d, x, y: d.Chi2(x + y), SHARES),
    "HalfNormal": (lambda d, x, y: d.HalfNormal(x), SHARES),
    "Beta": (lambda d, x, y: d.Beta(x, y), SHARES),
    "Dirichlet": (lambda d, x, y: d.Dirichlet(x * y), SHARES),
    "Bernoulli": (lambda d, x, y: d.Bernoulli(x / 2), CHOICES),
    "Bernoulli by logits": (lambda d, x, y: d.Bernoulli(logits=x - y), CHOICES),
    "Geometric": (lambda d, x, y: d.Geometric(x / 2), CHOICES),
    "Categorical": (lambda d, x, y: d.Categorical(x + y), [[2], [0], [1]]),
    "Categorical by logits": (lambda d, x, y: d.Categorical(logits=x * y), 1),
    "OneHotCategorical": (lambda d, x, y: d.OneHotCategorical(x + y), CHOICES),
    "Independent": (lambda d, x, y: d.Independent(d.Normal(x, y), 1), SHARES),
    "MultivariateNormal": (
        lambda d, x, y: d.MultivariateNormal(y, factor(x, y) @ factor(x, y).mT),
        SHARES,
    ),
    "MultivariateNormal by its factor": (
        lambda d, x, y: d.MultivariateNormal(x, scale_tril=factor(y, y)),
        SHARES,
    ),
    "MultivariateNormal by its precision": (
        lambda d, x, y: d.MultivariateNormal(x, precision_matrix=y.diag() + 0.5),
        SHARES,
    ),
}


@pytest.mark.parametrize("name", KINDS)
def test_measures_and_their_gradients(name):
    build, value = KINDS[name]

    def snippet(torch):
        def measures(x, y):
            p, q = (build(torch.distributions, x * scale, y * scale) for scale in (1, 1.1))
            point, larger = torch.tensor(value, dtype=x.dtype), p.expand((4, *p.batch_shape))
            moments = () if name.startswith("Categorical") else (p.mean, p.stddev)
            drawn = p.sample((5,))
            return (
                p.log_prob(point),
                p.entropy(),
                torch.distributions.kl_divergence(p, q),
                *moments,
                p.event_shape,
                larger.entropy(),
                larger.sample().shape,
                p.has_rsample,
                drawn.shape,
                drawn.dtype,
                drawn.requires_grad,
            )

        return with_gradients(torch, measures, X, Y)

    agree(snippet)


@pytest.mark.parametrize("name", KINDS)
def test_samples_follow_the_density(name):
    torch.manual_seed(0)
    p = KINDS[name][0](distributions, torch.tensor(X), torch.tensor(Y))
    surprise = -p.log_prob(p.sample((1500,))).numpy()
    assert (abs(surprise.mean(0) - p.entropy().numpy()) <= 4 * surprise.std(0) / 38 + 1e-9).all()


# Those with no divergence, and the measures that they have besides `log_prob`.
OTHERS = {
    "d.HalfCauchy(x)": "entropy() cdf(v) icdf(v)",
    "d.InverseGamma(y + 4, x)": "mean variance mode entropy()",
    "d.Weibull(x, y)": "mean variance entropy() cdf(v) icdf(v)",
    "d.FisherSnedecor(y, x + 9)": "mean variance",
    "d.LowRankMultivariateNormal(x, x.T, y)": "mean variance scale_tril entropy()",
    "d.Wishart(x[:, 0] + 4, y.diag() + 0.5)": "mean variance entropy()",
    "d.NegativeBinomial(y * 3, x)": "mean variance mode",
    "d.NegativeBinomial(2, logits=x)": "mean variance",
    "d.Multinomial(5, x)": "mean variance",
    "d.OneHotCategoricalStraightThrough(x)": "mean entropy()",
    "d.RelaxedBernoulli(y[0], x)": "logits temperature",
    "d.RelaxedOneHotCategorical(y[0], logits=x)": "probs",
}


@pytest.mark.filterwarnings("ignore:Singular sample")  # from PyTorch's Wishart
@pytest.mark.parametrize("source", OTHERS)
def test_densities_and_draws(source):
    def build(torch, x, y):
        return eval(source, {"d": torch.distributions, "x": x, "y": y})

    def draws(torch):
        torch.manual_seed(0)
        return build(torch, torch.tensor(X), torch.tensor(Y)).sample((1000,)).numpy()

    ours, theirs = draws(torch), draws(real_torch)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    for level in np.quantile(theirs, [0.2, 0.5, 0.8], axis=0):
        np.testing.assert_allclose((ours <= level).mean(0), (theirs <= level).mean(0), atol=0.09)

    def snippet(torch):
        def measures(x, y):
            p, v = build(torch, x, y), torch.tensor(SHARES, dtype=x.dtype)
            larger = p.expand((4, *p.batch_shape))
            found = [eval(f"p.{each}", {"p": p, "v": v}) for each in OTHERS[source].split()]
            return *found, larger.log_prob(torch.tensor(theirs[0])), p.has_rsample

        return with_gradients(torch, measures, X, Y)

    agree(snippet)


def test_gradients_pass_through_samples():
    torch.manual_seed(0)
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    beta, normal = distributions.Beta(x[0], x[1]), distributions.Normal(x[0], x[1])
    (beta.rsample((4000,)).mean() + normal.rsample((4000,)).var() / 100).backward()
    np.testing.assert_allclose(x.grad.numpy(), [3 / 25, -2 / 25 + 6 / 100], atol=0.005)


def test_cumulative_probabilities_and_masked_categories():
    def snippet(torch):
        d, p = torch.distributions, torch.tensor(SHARES)
        kinds = d.Normal(1, 2), d.Uniform(0, 3), d.Exponential(2.0)
        masked = d.Categorical(logits=torch.tensor([0, 1, -np.inf]))
        certain = d.Categorical(torch.tensor([0.0, 1.0]))
        return (
            [(each.cdf(p), each.icdf(p)) for each in kinds],
            masked.entropy(),
            masked.mode,
            certain.logits,
            certain.sample(),
            d.Bernoulli(0.0).log_prob(torch.ones(1)),
            d.kl_divergence(d.Categorical(torch.ones(2)), certain),
            certain.entropy(),
            d.kl_divergence(d.Bernoulli(0.5), d.Bernoulli(0.0)),
        )

    agree(snippet)


def test_a_programs_own_divergence_and_the_longer_paths():
    class Shifted(distributions.Normal):
        pass

    kl = importlib.import_module("jitloom.torch.distributions.kl")
    assert kl.kl_divergence(Shifted(0, 1), distributions.normal.Normal(2, 1)).item() == 2
    with pytest.raises(NotImplementedError, match="from Shifted to Uniform"):
        kl.kl_divergence(Shifted(0, 1), distributions.Uniform(0, 1))
    kl.register_kl(Shifted, distributions.Uniform)(lambda p, q: np.inf)
    assert kl.kl_divergence(Shifted(0, 1), distributions.Uniform(0, 1)) == np.inf
    assert distributions.Normal(0, -1, validate_args=False).scale.item() == -1


@pytest.mark.parametrize(
    "snippet",
    [
        "d.Normal(0, 0)",
        "d.Normal(0, 1).log_prob(0.5)",
        "d.Uniform(0, 1).log_prob(torch.tensor(2.0))",
        "d.Gamma(1, -1)",
        "d.Bernoulli()",
        "d.Bernoulli(1.5)",
        "d.Bernoulli(0.5).rsample()",
        "d.Geometric(0.0)",
        "d.Categorical(torch.tensor([-1.0, 2.0]))",
        "d.Categorical(torch.ones(2)).log_prob(torch.tensor(2))",
        "d.Dirichlet(torch.ones(2)).log_prob(torch.ones(1))",
        "d.Independent(d.Normal(0, 1), 1)",
        "d.MultivariateNormal(torch.ones(2))",
        "d.MultivariateNormal(torch.ones(2), -torch.eye(2))",
        "d.MultivariateNormal(torch.ones(2), scale_tril=torch.ones(2, 2))",
    ],
)
def test_refusals(snippet, monkeypatch):
    # PyTorch's compiler, which another test may have started, turns its checks off for good.
    monkeypatch.setattr("torch.distributions.Distribution._validate_args", True)
    agree(lambda torch: eval(snippet, {"torch": torch, "d": torch.distributions}), raises=True)


def test_each_class_is_also_at_pytorchs_longer_path():
    ours, theirs = map(
        importlib.import_module, ("jitloom.torch.distributions", "torch.distributions")
    )
    assert len(ours.__all__) > 30
    for name in ours.__all__:
        path = getattr(theirs, name).__module__
        assert getattr(importlib.import_module(f"jitloom.{path}"), name) is getattr(ours, name)
