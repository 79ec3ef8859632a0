"""Einstein summation, as a chain of two-operand products that the compiler sees as contractions."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir import reindex as meta
from jitloom._engine.ir.dtypes import promote
from jitloom._engine.ir.node import Node, Shape

Labels = tuple[str, ...]
"""Letters; the axes under an ellipsis are numbered from the last."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Factor(NamedTuple):
    x: Node
    labels: Labels


def _labels(equation: str, term: str, hidden: int) -> Labels:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ValueError(f"einsum cannot read {term!r} in {equation!r}; use letters and one '...'.")
    numbered = map(str, reversed(range(hidden if match[2] else 0)))
    return (*match[1], *numbered, *match[3])


def parse_equation(equation: str, shapes: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    """The labels of each operand's axes, and those of the result's."""
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ValueError(f"einsum got {len(shapes)} operands for the equation {equation!r}.")
    inputs, most_hidden = [], 0
    for term, shape in zip(terms, shapes, strict=True):
        hidden = len(shape) - len(_labels(equation, term, 0))
        if hidden < 0 or (hidden and "..." not in term and (term or shape != (1,))):
            raise ShapeError(f"einsum got shape {list(shape)} for {term!r} in {equation!r}.")
        inputs.append(_labels(equation, term, hidden))
        most_hidden = max(most_hidden, hidden if term else 0)
    uses = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(k for k, n in uses.items() if n == 1 and k.isalpha()))
    output = _labels(equation, right, most_hidden)
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise ValueError(f"The output of {equation!r} repeats a letter or has one of its own.")
    return inputs, output


def _extents(equation: str, factors: Sequence[_Factor]) -> dict[str, int]:
    """An extent of 1 broadcasts between operands, but not within one."""
    extents: dict[str, int] = {}
    for x, labels in factors:
        own: dict[str, int] = {}
        for label, extent in zip(labels, x.shape, strict=True):
            known = extents.get(label, 1)
            fits = known == 1 or extent == 1 or known == extent
            if own.setdefault(label, extent) != extent or not fits:
                shapes = ", ".join(str(list(factor.x.shape)) for factor in factors)
                raise ShapeError(f"einsum cannot match shapes {shapes} to {equation!r}.")
            extents[label] = extent if known == 1 else known
    return extents


def _contract(factors: Sequence[_Factor], kept: Labels, extents: dict[str, int]) -> _Factor:
    """The product of `factors`, summed over every label but those `kept`."""
    labels = list(dict.fromkeys([*kept, *(label for each in factors for label in each.labels)]))
    space = meta.axes_over(*(extents[label] for label in labels))
    axis = dict(zip(labels, space, strict=True))
    spread = [meta.reindex(x, space, [axis[k] for k in own], in_bounds=True) for x, own in factors]
    product = reduce(Node.__mul__, spread)
    return _Factor(meta.reduce("add", product, range(len(kept), len(labels))), kept)


def _needed(factors: Sequence[_Factor], chosen: Collection[int], output: Labels) -> Labels:
    """The labels of the `chosen` factors that the others or the output still use."""
    others = [label for n, each in enumerate(factors) if n not in chosen for label in each.labels]
    own = {label for n in chosen for label in factors[n].labels}
    return tuple(label for label in dict.fromkeys([*output, *others]) if label in own)


def einstein_sum(equation: str, operands: Sequence[Node]) -> Node:
    inputs, output = parse_equation(equation, [x.shape for x in operands])
    dtype = reduce(promote, [x.dtype for x in operands])
    factors = [
        _Factor((x if labels else meta.reshape(x, ())).cast(dtype).cast(dtype.working), labels)
        for x, labels in zip(operands, inputs, strict=True)
    ]
    extents = _extents(equation, factors)
    for n, factor in enumerate(factors):
        needed = _needed(factors, [n], output)
        if len(needed) < len(factor.labels):  # a sum or a diagonal that involves no other
            factors[n] = _contract([factor], needed, extents)

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(extents[k] for k in sorted({k for n in pair for k in factors[n].labels}))

    while len(factors) > 2:
        pair = min(combinations(range(len(factors)), 2), key=cost)
        joined = _contract([factors[n] for n in pair], _needed(factors, pair, output), extents)
        factors = [joined, *(each for n, each in enumerate(factors) if n not in pair)]
    return _contract(factors, output, extents).x.cast(dtype)
