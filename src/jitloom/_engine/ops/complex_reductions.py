"""Products and logarithms of sums along the axes of a complex array, given as its two parts."""

from __future__ import annotations

import math
from collections.abc import Callable

from jitloom._engine.ir.autodiff import detach
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.elementwise import RINT, where
from jitloom._engine.ir.node import Node, stored
from jitloom._engine.ir.reindex import axes_over, reduce, reindex, reshape
from jitloom._engine.ops.checks import axes_of, axis_of
from jitloom._engine.ops.complex_numbers import Parts, exp, log, logaddexp, multiply
from jitloom._engine.ops.indexing import shifted
from jitloom._engine.ops.reductions import Axes

Combine = Callable[[Node, Node, Node, Node], Parts]


def _scan(combine: Combine, first: Node, second: Node, axis: int, identity: float) -> Parts:
    """Hillis and Steele's, of pairs. `combine` takes the earlier pair first."""
    span = 1
    while span < first.shape[axis]:
        earlier = shifted(first, axis, span, fill=identity), shifted(second, axis, span)
        first, second = map(stored, combine(*earlier, first, second))
        span *= 2
    return first, second


def _every_other(x: Node, axis: int, start: int, fill: float) -> Node:
    halved = [max((n + 1) // 2, 1) if own == axis else n for own, n in enumerate(x.shape)]
    space = axes_over(*halved)
    at = [2 * i + start if own == axis else i for own, i in enumerate(space)]
    return reindex(x, space, at, fill=fill)


def _squeezed(x: Node, axes: tuple[int, ...]) -> Node:
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@composite
def prod(a: Node, b: Node, *, axes: Axes, keepdims: bool) -> Parts:
    """By pairs of neighbours. Nothing is divided, so the gradient is right at zeros too."""
    chosen = tuple(axes_of("prod", a, axes))
    for axis in chosen:
        while a.shape[axis] != 1:
            even, odd = ((_every_other(a, axis, n, 1), _every_other(b, axis, n, 0)) for n in (0, 1))
            a, b = map(stored, multiply(*even, *odd))
    return (a, b) if keepdims else (_squeezed(a, chosen), _squeezed(b, chosen))


@composite
def cumprod(a: Node, b: Node, *, axis: int) -> Parts:
    return _scan(multiply, a, b, axis_of("cumprod", a, axis), 1)


@composite
def logsumexp(a: Node, b: Node, *, axes: Axes, keepdims: bool) -> Parts:
    chosen = tuple(axes_of("logsumexp", a, axes))
    greatest = reduce("maximum", detach(a), chosen, keepdims=True)
    shift = where(abs(greatest).eq(math.inf), 0, greatest)
    real, imag = log(*[reduce("add", part, chosen, keepdims=True) for part in exp(a - shift, b)])
    real = real + shift
    return (real, imag) if keepdims else (_squeezed(real, chosen), _squeezed(imag, chosen))


def _segmented_sum(earlier_restarts: Node, earlier: Node, restarts: Node, own: Node) -> Parts:
    return earlier_restarts | restarts, where(restarts, own, earlier + own)


@composite
def logcumsumexp(a: Node, b: Node, *, axis: int) -> Parts:
    """On the branch that adding one term at a time gives, from which a scan is whole turns off."""
    axis = axis_of("logcumsumexp", a, axis)
    real, imag = _scan(logaddexp, a, b, axis, -math.inf)
    before = shifted(real, axis, 1, fill=-math.inf), shifted(imag, axis, 1)
    missed = RINT(detach(logaddexp(*before, a, b)[1] - imag) / math.tau)
    _, turns = _scan(_segmented_sum, before[0] < a, missed, axis, False)
    return real, imag + turns * math.tau
