"""Probability distributions."""

from jitloom.torch._absent import absent as _absent
from jitloom.torch.distributions._base import Distribution, Independent, kl_divergence, register_kl
from jitloom.torch.distributions._continuous import (
    Beta,
    Dirichlet,
    Exponential,
    Gamma,
    LogNormal,
    Normal,
    Uniform,
)
from jitloom.torch.distributions._derived import MixtureSameFamily, Pareto, TransformedDistribution
from jitloom.torch.distributions._discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    Geometric,
    OneHotCategorical,
    Poisson,
)
from jitloom.torch.distributions._located import Cauchy, Gumbel, Laplace, StudentT
from jitloom.torch.distributions._multivariate import MultivariateNormal
from jitloom.torch.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    SigmoidTransform,
    TanhTransform,
    Transform,
)

__all__ = [
    "AffineTransform",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "ComposeTransform",
    "Dirichlet",
    "Distribution",
    "ExpTransform",
    "Exponential",
    "Gamma",
    "Geometric",
    "Gumbel",
    "Independent",
    "Laplace",
    "LogNormal",
    "MixtureSameFamily",
    "MultivariateNormal",
    "Normal",
    "OneHotCategorical",
    "Pareto",
    "Poisson",
    "SigmoidTransform",
    "StudentT",
    "TanhTransform",
    "Transform",
    "TransformedDistribution",
    "Uniform",
    "kl_divergence",
    "register_kl",
]

__getattr__ = _absent(__name__)
