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


EVERY_KIND = """
d.Bernoulli(x)
d.Beta(x + y, y)
d.Binomial(4, x)
d.Categorical(logits=x)
d.Cauchy(x, y)
d.Chi2(x.detach() + 1)
d.ContinuousBernoulli(logits=4 * x - y)
d.Dirichlet(x * y)
d.Exponential(x)
d.FisherSnedecor(y + 1, x + 9)
d.Gamma(x.detach() + 0.5, y)
d.GeneralizedPareto(-x, y, x - 0.5)
d.Geometric(x)
d.Gumbel(x, y)
d.HalfCauchy(x)
d.HalfNormal(x)
d.Independent(d.Bernoulli(x), 1)
d.InverseGamma(y.detach() + 4, x)
d.Kumaraswamy(x + 1, y)
d.Laplace(x, y)
d.LKJCholesky(4, y)
d.LogisticNormal(x, y)
d.LogNormal(x, y)
d.LowRankMultivariateNormal(x, x.T, y)
d.MixtureSameFamily(d.Categorical(x), d.Normal(x, y))
d.Multinomial(5, x)
d.MultivariateNormal(x, precision_matrix=y.diag() + 0.5)
d.NegativeBinomial(y * 3, x)
d.NegativeBinomial(2, logits=x)
d.Normal(x, y)
d.OneHotCategorical(logits=x)
d.OneHotCategoricalStraightThrough(x)
d.Pareto(x / 5, y + 2)
d.Poisson(x + y)
d.RelaxedBernoulli(y[0], x)
d.RelaxedOneHotCategorical(y[0], logits=x)
d.relaxed_bernoulli.LogitRelaxedBernoulli(y[0], logits=x)
d.relaxed_categorical.ExpRelaxedCategorical(y[0], x)
d.StudentT(y + 2, x, y)
d.TransformedDistribution(d.Normal(0, y), [d.AffineTransform(x, -2), d.SoftplusTransform()])
d.Uniform(-x, y)
d.VonMises(x, y)
d.Weibull(x, y)
d.Wishart(x[:, 0] + 4, y.diag() + 0.5)
""".strip().splitlines()
MEASURES = [
    "p.mean",
    "p.variance",
    "p.mode",
    "p.entropy()",
    "p.cdf(v)",
    "p.icdf(u)",
    "p.enumerate_support()",
    "p.enumerate_support(False)",
    "p.param_shape",
    "p.has_rsample",
    "p.has_enumerate_support",
    "repr(p.support).split('(')[0]",
    "p.support.event_dim",
    "p.support.check(v)",
    "p.event_shape",
    "[getattr(p, name) for name in sorted(p.arg_constraints)]",
    "p.expand((4, *p.batch_shape)).log_prob(v)",
]
FAULTY_IN_PYTORCH = {
    "Kumaraswamy": "p.mode",  # NaN
    "relaxed_bernoulli.LogitRelaxedBernoulli": "p.has_rsample",  # False, though it has one
}


def evaluated(source, torch, x, y):
    return eval(source, {"d": torch.distributions, "torch": torch, "x": x, "y": y})


@pytest.mark.filterwarnings("ignore:Singular sample")  # from PyTorch's Wishart
@pytest.mark.parametrize("source", EVERY_KIND)
def test_draws_and_all_that_pytorch_measures(source):
    def draws(torch):
        torch.manual_seed(0)
        return evaluated(source, torch, torch.tensor(X), torch.tensor(Y)).sample((1000,)).numpy()

    ours, theirs = draws(torch), draws(real_torch)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    # The next test has LKJCholesky's, since PyTorch's draws do not follow its density.
    for level in np.quantile(theirs, [] if "LKJ" in source else [0.2, 0.5, 0.8], axis=0):
        np.testing.assert_allclose((ours <= level).mean(0), (theirs <= level).mean(0), atol=0.09)
    measures = [x for x in MEASURES if x != FAULTY_IN_PYTORCH.get(source[2:].partition("(")[0])]

    def snippet(torch):
        def measured(x, y):
            p, v = evaluated(source, torch, x, y), torch.tensor(theirs[0])
            names, found = {"p": p, "v": v, "u": torch.full(v.shape, 0.3, dtype=x.dtype)}, []
            for measure in list(measures):
                try:
                    result = eval(measure, names)
                except (RuntimeError, AttributeError):  # it lacks this one, at least in float64
                    if torch is not real_torch:
                        raise
                    measures.remove(measure)
                else:
                    found += result if isinstance(result, list) else [result]
            return found

        return with_gradients(torch, measured, X, Y)

    # PyTorch has polynomials for Bessel's functions, and takes some constants in float32.
    agree(snippet, tolerance=1e-6)


def test_each_correlation_has_the_variance_that_lkj_implies():
    torch.manual_seed(0)
    factors = distributions.LKJCholesky(4, 1.5).sample((4000,))
    variances = distributions.utils.tril_matrix_to_vec((factors @ factors.mT).var(0), -1)
    np.testing.assert_allclose(variances.numpy(), 1 / (2 * 1.5 + 4 - 1), rtol=0.08)


def test_every_class_is_in_the_table():
    theirs = set(real_torch.distributions.__all__)
    assert theirs <= set(distributions.__all__)
    kinds = {name for name in theirs if name[0].isupper() and not name.endswith("Transform")}
    tested = {source[2:].partition("(")[0] for source in EVERY_KIND}
    assert kinds - tested == {"Distribution", "ExponentialFamily"}
    for module in "constraints", "transforms", "utils", "constraint_registry":
        ours, real = (getattr(each.distributions, module) for each in (torch, real_torch))
        assert set(real.__all__) <= set(ours.__all__)


def divergent_pairs():
    sources = {source[2:].partition("(")[0]: source for source in EVERY_KIND}
    sources["Uniform"] = "d.Uniform(x * y / 3 - 0.2, x / 9 + 0.6 * y)"  # within others, or not
    sources["TransformedDistribution"] = sources["LogNormal"]
    for p, q in real_torch.distributions.kl._KL_REGISTRY:
        if p.__name__ != "ExponentialFamily":
            yield pytest.param(
                sources[p.__name__], sources[q.__name__], id=f"{p.__name__}-{q.__name__}"
            )


@pytest.mark.parametrize(("first", "second"), list(divergent_pairs()))
def test_each_divergence_that_pytorch_has(first, second):
    def snippet(torch):
        x, y = torch.tensor(X), torch.tensor(Y)
        p, q = evaluated(first, torch, x, y), evaluated(second, torch, x.flip(0), y.flip(0))
        return torch.distributions.kl_divergence(p, q)

    agree(snippet, tolerance=1e-6)


TRANSFORMS = """
d.AffineTransform(y[0], -y, 1)
d.CatTransform([d.ExpTransform(), d.TanhTransform()], -1, [2, 1])
d.ComposeTransform([d.StickBreakingTransform(), d.ReshapeTransform((4,), (2, 2))], 1)
d.CorrCholeskyTransform()
d.CumulativeDistributionTransform(d.Normal(0, y))
d.IndependentTransform(d.SigmoidTransform(), 2)
d.PowerTransform(-y)
d.SoftplusTransform().inv
d.StackTransform([d.ExpTransform(), d.AffineTransform(1, y)])
d.biject_to(d.constraints.independent(d.constraints.interval(-y, 2), 1))
d.biject_to(d.constraints.stack([d.constraints.less_than(y), d.constraints.real]))
d.biject_to(d.constraints.simplex)
""".strip().splitlines()


@pytest.mark.parametrize("source", TRANSFORMS)
def test_bijections(source):
    def snippet(torch):
        def measured(x, y):
            f = evaluated(source, torch, x, y)
            z = f(x)
            shapes = tuple(f.forward_shape(x.shape)), tuple(f.inverse_shape(z.shape))
            facts = f.domain.event_dim, f.codomain.event_dim, f.bijective, f.codomain.check(z)
            return z, f.inv(z * 1), f.inv.log_abs_det_jacobian(z, x), shapes, facts

        return with_gradients(torch, measured, X, Y)

    agree(snippet)


@pytest.mark.parametrize("name", ["simplex", "lower_cholesky", "positive_definite", "positive"])
def test_transforms_onto_a_constraint(name):
    def snippet(torch):
        d, x = torch.distributions, torch.tensor(np.outer(X[0] - 0.5, Y))
        constraint = getattr(d.constraints, name)
        f = d.transform_to(constraint)
        return f(x), f.inv(f(x)), constraint.check(x), constraint.check(f(x))

    agree(snippet)


def test_a_programs_own_distribution():
    def snippet(torch):
        d = torch.distributions

        class Waiting(d.ExponentialFamily):
            arg_constraints = {"rate": d.constraints.positive, "scale": d.constraints.positive}  # noqa: RUF012
            scale, _mean_carrier_measure = d.utils.lazy_property(lambda self: 1 / self.rate), 0
            _natural_params = property(lambda self: (-self.rate,))

            def __init__(self, rate):
                self.rate = rate
                super().__init__(rate.shape, validate_args=True)

            def _log_normalizer(self, x):
                return -(-x).log()

        p, q = Waiting(torch.tensor(X)), Waiting(torch.tensor(X[::-1].copy()))
        with pytest.raises(ValueError, match="rate"):
            Waiting(-p.rate)
        return p.entropy().detach(), d.kl_divergence(p, q).detach(), repr(p)

    agree(snippet)


def test_a_continuous_bernoulli_is_smooth_about_even_odds():
    logits = torch.tensor([-300, -0.0041, -0.0039, 0, 0.0039, 0.0041, 300], requires_grad=True)
    p, point = distributions.ContinuousBernoulli(logits=logits), torch.tensor(0.25)
    (slope,) = torch.autograd.grad(p.mean.sum(), logits)
    np.testing.assert_allclose(slope.numpy(), p.variance.detach().numpy(), 1e-5)
    np.testing.assert_allclose(p.cdf(p.icdf(point)).detach().numpy(), 0.25, 1e-4)
    np.testing.assert_allclose(
        p.mean.detach().numpy()[1:-1], 0.5 + logits.detach().numpy()[1:-1] / 12
    )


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
    with pytest.raises(NotImplementedError, match="from Shifted to Cauchy"):
        kl.kl_divergence(Shifted(0, 1), distributions.Cauchy(0, 1))
    kl.register_kl(Shifted, distributions.Cauchy)(lambda p, q: 0.26)
    assert kl.kl_divergence(Shifted(0, 1), distributions.Cauchy(0, 1)) == 0.26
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
    for name in theirs.__all__:
        path = getattr(theirs, name).__module__
        assert getattr(importlib.import_module(f"jitloom.{path}"), name) is getattr(ours, name)
