"""Special functions."""

from __future__ import annotations

import math
from typing import Any

from jitloom._engine.maths import error_function, gamma, incomplete_gamma
from jitloom.torch._absent import absent
from jitloom.torch._dtypes import DEFAULT
from jitloom.torch._on_host import on_host
from jitloom.torch._pointwise import pointwise
from jitloom.torch._publishing import FUNCTIONS
from jitloom.torch._tensor import Tensor

__all__ = [
    "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "exp2", "expit", "expm1", "gammainc",
    "gammaincc", "gammaln", "log1p", "log_ndtr", "log_softmax", "logit", "logsumexp",
    "multigammaln", "ndtr", "ndtri", "polygamma", "psi", "round", "sinc", "softmax", "xlogy",
]  # fmt: skip

erf, erfc, erfinv = FUNCTIONS["erf"], FUNCTIONS["erfc"], FUNCTIONS["erfinv"]
exp2, expm1, log1p = FUNCTIONS["exp2"], FUNCTIONS["expm1"], FUNCTIONS["log1p"]
expit, logit, round = FUNCTIONS["sigmoid"], FUNCTIONS["logit"], FUNCTIONS["round"]
softmax, log_softmax = FUNCTIONS["softmax"], FUNCTIONS["log_softmax"]
logsumexp, sinc, xlogy = FUNCTIONS["logsumexp"], FUNCTIONS["sinc"], FUNCTIONS["xlogy"]


def _floats(x: Tensor) -> Any:
    return x if x.is_floating_point() else x.to(DEFAULT.dtype)


def gammaln(input: Tensor) -> Any:
    """The logarithm of the gamma function's absolute value."""
    return pointwise(gamma.lgamma, _floats(input))


def polygamma(n: int, input: Tensor) -> Any:
    """Derivative number `n` of `digamma`."""
    return pointwise(gamma.polygamma, _floats(input), attributes=(("order", n),))


def digamma(input: Tensor) -> Any:
    """The derivative of `gammaln`."""
    return polygamma(0, input)


psi = digamma


def multigammaln(input: Tensor, p: int) -> Any:
    """The logarithm of the gamma function in `p` dimensions."""
    if p < 1:
        raise ValueError(f"multigammaln needs p of at least 1, but got {p}.")
    return sum(gammaln(input - n / 2) for n in range(p)) + p * (p - 1) / 4 * math.log(math.pi)


def gammainc(input: Tensor, other: Tensor) -> Any:
    """The regularised lower incomplete gamma function. It is computed at once, on the host."""
    return on_host(incomplete_gamma.TAILS, input, other)[0]


def gammaincc(input: Tensor, other: Tensor) -> Any:
    """`1 - gammainc`, without losing digits in the tail."""
    return on_host(incomplete_gamma.TAILS, input, other)[1]


def entr(input: Tensor) -> Any:
    """`-x * log(x)`, which is 0 at 0 and -inf below."""
    return (-xlogy(input, input)).masked_fill(input < 0, -math.inf)


def erfcx(input: Tensor) -> Any:
    """`exp(x * x) * erfc(x)`, without overflow."""
    return pointwise(error_function.scaled_complement, _floats(input))


def ndtr(input: Tensor) -> Any:
    """The standard normal distribution's probability of at most `input`."""
    return pointwise(error_function.normal_cdf, _floats(input))


def log_ndtr(input: Tensor) -> Any:
    """`log(ndtr(x))`, without underflow."""
    return pointwise(error_function.log_normal_cdf, _floats(input))


def ndtri(input: Tensor) -> Any:
    """The inverse of `ndtr`."""
    return pointwise(error_function.normal_quantile, _floats(input))


__getattr__ = absent(__name__)
