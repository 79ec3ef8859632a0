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
from jitloom.torch.distributions._discrete import (
    Bernoulli,
    Categorical,
    Geometric,
    OneHotCategorical,
)
from jitloom.torch.distributions._multivariate import MultivariateNormal

__all__ = [
    "Bernoulli", "Beta", "Categorical", "Dirichlet", "Distribution", "Exponential", "Gamma",
    "Geometric", "Independent", "LogNormal", "MultivariateNormal", "Normal", "OneHotCategorical",
    "Uniform", "kl_divergence", "register_kl",
]  # fmt: skip

__getattr__ = _absent(__name__)
