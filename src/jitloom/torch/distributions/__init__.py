"""Probability distributions."""

import re as _re
import sys as _sys

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.distributions._base import Distribution, Independent, kl_divergence, register_kl
from jitloom.torch.distributions._continuous import (
    Beta,
    Cauchy,
    Chi2,
    Dirichlet,
    Exponential,
    Gamma,
    Gumbel,
    Laplace,
    LogNormal,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
    StudentT,
    Uniform,
    Wishart,
)
from jitloom.torch.distributions._derived import (
    FisherSnedecor,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    MixtureSameFamily,
    Pareto,
    RelaxedBernoulli,
    RelaxedOneHotCategorical,
    TransformedDistribution,
    Weibull,
)
from jitloom.torch.distributions._discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    Geometric,
    Multinomial,
    NegativeBinomial,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    Poisson,
)
from jitloom.torch.distributions.transforms import *  # noqa: F403

__all__ = [name for name in dir() if name[0].isupper() or "kl" in name.split("_")]

# PyTorch has a module for each class, such as `one_hot_categorical`. Each is this package.
_classes = [name for name in __all__ if name[0].isupper() and not name.endswith("Transform")]
_IRREGULAR = "fishersnedecor", "lowrank_multivariate_normal", "relaxed_categorical"
for _name in ("kl", *_IRREGULAR, *_classes):
    _path = _re.sub("[A-Z](?=[a-z])", lambda capital: f"_{capital[0].lower()}", _name).lstrip("_")
    globals()[_path] = _sys.modules[f"{__name__}.{_path}"] = _sys.modules[__name__]

_set_public_module(globals())
__getattr__ = _absent(__name__)
