"""Special functions."""

from __future__ import annotations

from collections.abc import Callable

from jitloom._engine.ops import elementwise, special
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.host_ops import call_host_op
from jitloom.torch._ops.pointwise import pointwise
from jitloom.torch._ops.registry import FUNCTIONS, public
from jitloom.torch._tensor.memory_formats import laid_out_by
from jitloom.torch._tensor.recording import as_floats, record
from jitloom.torch._tensor.tensor import Tensor

_OPS: dict[str, Callable[..., Tensor]] = FUNCTIONS
erf, erfc, erfinv = _OPS["erf"], _OPS["erfc"], _OPS["erfinv"]
exp2, expm1, log1p = _OPS["exp2"], _OPS["expm1"], _OPS["log1p"]
expit, logit, round = _OPS["sigmoid"], _OPS["logit"], _OPS["round"]
softmax, log_softmax = _OPS["softmax"], _OPS["log_softmax"]
logsumexp, sinc, xlogy = _OPS["logsumexp"], _OPS["sinc"], _OPS["xlogy"]


@public()
def gammaln(input: Tensor) -> Tensor:
    """The logarithm of the gamma function's absolute value."""
    return pointwise(special.lgamma, as_floats(input))


@public()
def polygamma(n: int, input: Tensor) -> Tensor:
    """Derivative number `n` of `digamma`."""
    return pointwise(special.polygamma, as_floats(input), attributes=(("order", n),))


@public()
def digamma(input: Tensor) -> Tensor:
    """The derivative of `gammaln`."""
    return polygamma(0, input)


@public()
def multigammaln(input: Tensor, p: int) -> Tensor:
    """The logarithm of the gamma function in `p` dimensions."""
    return record(special.multigammaln, as_floats(input), dimensions=p)


def _tails(a: Tensor, x: Tensor) -> list[Tensor]:
    dtype = _OPS["result_type"](a, x)
    tails = call_host_op(special.IGAMMA, as_floats(a.to(dtype)), as_floats(x.to(dtype)))
    return [laid_out_by(each, a, x) for each in tails]


@public()
def gammainc(input: Tensor, other: Tensor) -> Tensor:
    """The regularised lower incomplete gamma function. It is computed eagerly, on the host."""
    return _tails(input, other)[0]


@public()
def gammaincc(input: Tensor, other: Tensor) -> Tensor:
    """`1 - gammainc`, without losing digits in the tail."""
    return _tails(input, other)[1]


@public()
def entr(input: Tensor) -> Tensor:
    """`-x * log(x)`, which is 0 at 0 and -inf below."""
    return pointwise(elementwise.entr, input)


@public()
def erfcx(input: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)`, without overflow."""
    return pointwise(special.erfcx, as_floats(input))


@public()
def ndtr(input: Tensor) -> Tensor:
    """The standard normal distribution's probability of at most `input`."""
    return pointwise(special.ndtr, as_floats(input))


@public()
def log_ndtr(input: Tensor) -> Tensor:
    """`log(ndtr(x))`, without underflow."""
    return pointwise(special.log_ndtr, as_floats(input))


@public()
def ndtri(input: Tensor) -> Tensor:
    """The inverse of `ndtr`."""
    return pointwise(special.ndtri, as_floats(input))


psi = digamma
publish_module(globals())
