"""Probability distributions."""

import re as _re
import sys as _sys

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.distributions import constraint_registry, constraints, kl, transforms, utils
from jitloom.torch.distributions._base import (
    Distribution,
    ExponentialFamily,
    Independent,
    kl_divergence,
    register_kl,
)
from jitloom.torch.distributions._derived import (
    ExpRelaxedCategorical,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    Kumaraswamy,
    LogisticNormal,
    LogitRelaxedBernoulli,
    LogNormal,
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
    ContinuousBernoulli,
    Geometric,
    Multinomial,
    NegativeBinomial,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    Poisson,
)
from jitloom.torch.distributions._reals import (
    Beta,
    Cauchy,
    Chi2,
    Dirichlet,
    Exponential,
    FisherSnedecor,
    Gamma,
    GeneralizedPareto,
    Gumbel,
    Laplace,
    Normal,
    StudentT,
    Uniform,
    VonMises,
)
from jitloom.torch.distributions._vectors import (
    LKJCholesky,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Wishart,
    _batch_mahalanobis,
    _batch_mv,
    _precision_to_scale_tril,
)
from jitloom.torch.distributions.constraint_registry import biject_to, transform_to
from jitloom.torch.distributions.transforms import *  # noqa: F403

_FUNCTIONS = "biject_to", "identity_transform", "kl_divergence", "register_kl", "transform_to"
__all__ = [*[name for name in dir() if name[0].isupper()], *_FUNCTIONS]

# PyTorch has a module for each class, such as `one_hot_categorical`. Each is this package.
_classes = [name for name in __all__ if _re.fullmatch("[A-Z][a-z].*(?<!Transform)", name)]
_IRREGULAR = (
    "exp_family fishersnedecor lkj_cholesky lowrank_multivariate_normal relaxed_categorical"
)
for _name in (*_IRREGULAR.split(), *_classes):
    _path = _re.sub("[A-Z](?=[a-z])", lambda capital: f"_{capital[0].lower()}", _name).lstrip("_")
    globals()[_path] = _sys.modules[f"{__name__}.{_path}"] = _sys.modules[__name__]

_set_public_module(globals())
__getattr__ = _absent(__name__)
