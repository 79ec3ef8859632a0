"""Special functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitloom._engine.ops import bessel, elementwise, special
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.host_ops import call_host_op
from jitloom.torch._ops.pointwise import pointwise
from jitloom.torch._ops.registry import FUNCTIONS, named, public
from jitloom.torch._tensor.memory_formats import laid_out_by
from jitloom.torch._tensor.recording import Op, Operand, as_floats, record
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


def _promoted(a: Operand, b: Operand) -> list[Tensor]:
    """As tensors of their common dtype, or else of the default one."""
    dtype = _OPS["result_type"](a, b)
    return [as_floats(_OPS["as_tensor"](each, dtype)) for each in (a, b)]


def _tails(a: Tensor, x: Tensor) -> list[Tensor]:
    tails = call_host_op(special.IGAMMA, *_promoted(a, x))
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


@public(takes_number=True)
def xlog1py(input: Operand, other: Operand) -> Tensor:
    """`input * log1p(other)`, which is 0 where `input` is."""
    return pointwise(elementwise.xlog1py, input, other)


@public(takes_number=True)
def zeta(input: Operand, other: Operand) -> Tensor:
    """Hurwitz's zeta function. It is computed eagerly, on the host."""
    return laid_out_by(call_host_op(special.ZETA, *_promoted(input, other))[0], input, other)


def _bessel(name: str, op: Op, **attributes: Any) -> Callable[..., Tensor]:
    """As in PyTorch, only those with a short name have a gradient."""

    def function(input: Tensor) -> Tensor:
        x = input if name.startswith("i") else input.detach()
        return pointwise(op, as_floats(x), attributes=tuple(attributes.items()))

    function.__doc__ = "A Bessel or Airy function of each element. It is computed in float64."
    return public()(named(name, function))


def _orders(name: str, op: Op, **attributes: Any) -> list[Callable[..., Tensor]]:
    return [_bessel(name.format(order), op, order=order, **attributes) for order in (0, 1)]


i0, i1 = _orders("i{}", bessel.bessel_i, scaled=False)
i0e, i1e = _orders("i{}e", bessel.bessel_i, scaled=True)
bessel_j0, bessel_j1 = _orders("bessel_j{}", bessel.bessel_j)
bessel_y0, bessel_y1 = _orders("bessel_y{}", bessel.bessel_y)
modified_bessel_i0, modified_bessel_i1 = _orders(
    "modified_bessel_i{}", bessel.bessel_i, scaled=False
)
modified_bessel_k0, modified_bessel_k1 = _orders(
    "modified_bessel_k{}", bessel.bessel_k, scaled=False
)
scaled_modified_bessel_k0, scaled_modified_bessel_k1 = _orders(
    "scaled_modified_bessel_k{}", bessel.bessel_k, scaled=True
)
spherical_bessel_j0 = _bessel("spherical_bessel_j0", bessel.spherical_bessel_j0)
airy_ai = _bessel("airy_ai", bessel.airy_ai)


def _polynomial(name: str) -> Callable[..., Tensor]:
    family = name.removeprefix("shifted_")

    def function(x: Operand, n: Operand) -> Tensor:
        """The polynomial of degree `n` at `x`: eagerly, on the host, and with no gradient."""
        points, degrees = (each.detach() for each in _promoted(x, n))
        points = points if name == family else 2 * points - 1
        (result,) = call_host_op(special.ORTHOGONAL_POLYNOMIAL, points, degrees, family=family)
        return laid_out_by(result, x, n)

    return public()(named(name, function))


chebyshev_polynomial_t = _polynomial("chebyshev_polynomial_t")
chebyshev_polynomial_u = _polynomial("chebyshev_polynomial_u")
chebyshev_polynomial_v = _polynomial("chebyshev_polynomial_v")
chebyshev_polynomial_w = _polynomial("chebyshev_polynomial_w")
shifted_chebyshev_polynomial_t = _polynomial("shifted_chebyshev_polynomial_t")
shifted_chebyshev_polynomial_u = _polynomial("shifted_chebyshev_polynomial_u")
shifted_chebyshev_polynomial_v = _polynomial("shifted_chebyshev_polynomial_v")
shifted_chebyshev_polynomial_w = _polynomial("shifted_chebyshev_polynomial_w")
hermite_polynomial_h = _polynomial("hermite_polynomial_h")
hermite_polynomial_he = _polynomial("hermite_polynomial_he")
laguerre_polynomial_l = _polynomial("laguerre_polynomial_l")
legendre_polynomial_p = _polynomial("legendre_polynomial_p")
psi = digamma
publish_module(globals())
