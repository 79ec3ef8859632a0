"""Pattern matching of attention and its gradient, by their structure alone.

From a contraction that feeds a softmax, every reader is followed until it ends in a statistic of
the rows or in another contraction. What lies between becomes scalar terms at one score, so
reshapes and the order of factors make no difference. If any other node reads a score or a weight,
those have to be stored anyway, and nothing is matched.

The logits are computed as they are written. If queries and keys have 16 bits, later roundings are
dropped, since an online softmax sees no normalised weight. A device may round at each product.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.graph_passes.contraction import Factor, is_widening
from jitloom._engine.compiler.graph_passes.simplify import plain_sum
from jitloom._engine.compiler.terms import Apply, Buffer, Literal, Load, Substitution, Term, make
from jitloom._engine.ir.algebra import coordinates, indices, ravel, recombine, substitute, unravel
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, DType
from jitloom._engine.ir.elementwise import (
    ADD,
    CAST,
    DIV,
    EQ,
    EXP,
    EXPENSIVE,
    MAXIMUM,
    MUL,
    NEG,
    SUB,
    WHERE,
    Elementwise,
)
from jitloom._engine.ir.expr import Axis, Index, hint, product, volume
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Constant, Node, topological
from jitloom._engine.ir.reindex import IndexMap, IndexValue, Reindex, ReindexReduce

Point = tuple[Index, ...]

MAX_DEPTH = 40
"""Of the ops that are inlined into a score from the side, as a mask's are."""
MAX_NODES = 96
"""That are computed from one array of scores."""
_MONOTONIC = {"add", "sub", "mul", "neg", "maximum", "minimum", "tanh"}
_ZERO, _ONE = terms.literal(0, FLOAT32), terms.literal(1, FLOAT32)


class Dot(NamedTuple):
    """`term` is the sum of `queries * keys` over `width`."""

    term: Term
    queries: Factor
    keys: Factor
    width: Axis


class WeightedSum(NamedTuple):
    """The sum of `weights * matrix` over the keys or the queries. It is added to `result`."""

    weights: Term
    matrix: Factor
    width: Axis
    is_over_keys: bool
    result: Factor | None


class Statistic(NamedTuple):
    """`term` is the reduction of `operand` over the keys, by `op`."""

    term: Term
    op: str
    operand: Term
    result: Factor


@dataclass(frozen=True)
class Attention:
    """Its terms are of the axes `batch`, `query` and `key`, and load the `operands`."""

    batch: tuple[Axis, ...]
    query: Axis
    key: Axis
    operands: dict[Term, Factor]
    dots: tuple[Dot, ...]
    """The scores, and then any gradient of the weights."""
    logits: Term
    """What the softmax is taken of."""
    maxima: tuple[Statistic, ...]
    """Of the logits. A softmax that gives zeros for a wholly masked row has a second."""
    total: Statistic
    """Of the exponentials."""
    output: WeightedSum
    gain: Term | None
    """The output's weights where they are not the probabilities, which the scores' term stands
    for. It is linear in those, as dropout is."""
    correction: Statistic | None
    """The sum that a softmax's gradient subtracts. It equals the output times its gradient."""
    gradients: tuple[WeightedSum, ...]
    can_skip: bool
    """Whether there is a mask, the logits are monotonic in the scores, and all weights vanish
    with the exponential."""
    factor_dtype: DType
    """The 16-bit type that every factor of every product was widened from, or else float32."""

    @property
    def zeroes_masked_rows(self) -> bool:
        return len(self.maxima) == 2

    def ceiling(self, bound: Term) -> Term:
        """The greatest logit of any score within `bound` of zero, given `can_skip`."""
        scores = self.dots[0].term

        def greatest(term: Term) -> Term:
            if not _reads(term, [scores]):
                return term
            if isinstance(term, Apply) and term.op in (WHERE, ADD):  # the rest is then hoisted
                return _apply(term.op, *map(greatest, term.args))
            return _apply(
                MAXIMUM, *(_replaced(term, {scores: x}) for x in (bound, _apply(NEG, bound)))
            )

        return greatest(self.logits)


def find_attention(graph: Graph) -> Iterator[Attention]:
    found = (_scores_under(node) for node in graph.nodes if _reduces_by(node, "maximum"))
    candidates = dict.fromkeys(node for node in found if node is not None)
    if not candidates:
        return
    readers, positions = graph.readers(), {node: n for n, node in enumerate(graph.nodes)}
    taken: set[Node] = set()
    for scores in candidates:
        with suppress(_NoMatchError):
            matcher = _Matcher(scores, readers, positions)
            if taken.isdisjoint(matcher.points):
                attention = matcher.attention()
                taken.update(matcher.points)
                yield attention


class _NoMatchError(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _NoMatchError


def _reduces_by(node: Node, op: str) -> bool:
    is_plain = isinstance(node.primitive, ReindexReduce) and len(node.args) == 1
    return is_plain and node.dtype is FLOAT32 and getattr(node.primitive, "op", None) == op


def view_map(node: Node) -> IndexMap | None:
    """The map of a reindex that has neither a mask nor index operands."""
    if isinstance(node.primitive, Reindex) and len(node.args) == 1 and not node.primitive.map.mask:
        return node.primitive.map
    return None


def views_under(factor: Factor, dtype: DType | None = None) -> Iterator[Factor]:
    """The same values through each view and widening beneath `factor`: all, or those in `dtype`."""
    while True:
        node = factor.node
        if dtype in (None, node.dtype):
            yield factor
        if map := view_map(node):
            factor = Factor(node.args[0], map.at(factor.index)[0])
        elif node.primitive is CAST and is_widening(node.args[0].dtype, node.dtype):
            factor = Factor(node.args[0], factor.index)
        else:
            return


def _is_contraction(node: Node) -> bool:
    return _reduces_by(node, "add") and node.args[0].primitive is MUL


def _scores_under(maximum: Node) -> Node | None:
    """The nearest contraction that the reduced array is an element-wise function of."""
    pending, size = [maximum.args[0]], maximum.args[0].type.size
    for node in pending:
        if _is_contraction(node):
            return node
        if len(pending) < MAX_NODES and (isinstance(node.primitive, Elementwise) or view_map(node)):
            pending += [arg for arg in node.args if arg.type.size == size and arg not in pending]
    return None


def _image(map: IndexMap, point: Point) -> Point:
    """Recombined, so that a reshape and its inverse lead back to the same point."""
    return tuple([recombine(i) for i in map.at(point)[0]])


def _preimage(map: IndexMap, point: Point) -> tuple[Point, Axis | None]:
    """What a permutation, a reshape or a broadcast along one axis takes to `point`; that axis."""
    values = {i: at for i, at in zip(map.index, point, strict=True) if isinstance(i, Axis)}
    free = [axis for axis in map.axes if axis.extent != 1 and axis not in values]
    width = Axis("width", free[0].extent) if len(free) == 1 else None
    if volume(values) == product(map.target) and len(free) <= 1:
        values |= {axis: Axis("width", axis.extent) for axis in free}
        found = tuple([values.get(axis, 0) for axis in map.axes])
    else:
        _require(product(map.space) == product(map.target))
        found, width = unravel(ravel(point, map.target), map.space), None
    _require(_image(map, found) == point and not map.mask)
    return found, width


def _factor(broadcast: Node, point: Point) -> Factor:
    map = view_map(broadcast)
    if map is None:
        raise _NoMatchError
    return Factor(broadcast.args[0], _image(map, point))


def _apply(op: Elementwise, *args: Term) -> Term:
    return make(Apply, BOOL if op.compares else args[-1].dtype, args, op)


def _factors(term: Term) -> Counter[tuple[str, Term]]:
    """`term` as a product: what it is multiplied and divided by, and the conditions that keep or
    zero it."""
    match term:
        case Apply(args=(a, b)) if term.op is MUL:
            return _factors(a) + _factors(b)
        case Apply(args=(a, b)) if term.op is DIV:
            return _factors(a) + Counter([("over", b)])
        case Apply(args=(condition, a, b)) if term.op is WHERE and _ZERO in (a, b):
            kind, kept = ("if", a) if b is _ZERO else ("unless", b)
            return _factors(kept) + Counter([(kind, condition)])
    return Counter([] if term is _ONE else [("times", term)])


def _loads(*roots: Term) -> set[Term]:
    return {term for term in terms.terms_under(roots) if isinstance(term, Load)}


def _reads(term: Term, loads: Iterable[Term]) -> bool:
    return not _loads(term).isdisjoint(loads)


def _replaced(term: Term, given: dict[Term, Term]) -> Term:
    return Substitution({}, given=given).term(term)


def _unrounded(term: Term, kept: set[Term], inner: Iterable[Term]) -> Term:
    """`term` with float32 for 16 bits, except where it is `kept` or reads none of the `inner`."""

    @cache
    def widened(x: Term) -> Term:
        dtype = x.dtype.working if x.dtype.is_float else x.dtype
        if isinstance(x, Literal):
            return terms.literal(x.constant.value, dtype)
        if x in kept or not isinstance(x, Apply) or not _reads(x, inner):
            return terms.cast(x, dtype)
        args = tuple(map(widened, x.args))
        return terms.cast(args[0], dtype) if x.op is CAST else make(Apply, dtype, args, x.op)

    return widened(term)


def _narrow_dtype(products: Iterable[Node]) -> DType:
    factors = (Factor(x, coordinates(indices(*x.extents))) for each in products for x in each.args)
    first, *others = {list(views_under(factor))[-1].node.dtype for factor in factors}
    return FLOAT32 if others else first


def _is_monotonic(term: Term, x: Term) -> bool:
    """Whether, at each point, `term` only rises or only falls with `x`."""
    varying = [arg for arg in term.args if _reads(arg, [x])]
    if not varying or not isinstance(term, Apply):
        return True
    if term.op is WHERE:
        fits = term.args[0] not in varying
    elif term.op is DIV:
        fits = term.args[1] not in varying
    else:
        fits = len(varying) == 1 and (term.op.name in _MONOTONIC or term.op is CAST)
    return fits and term.dtype.is_float and all(_is_monotonic(arg, x) for arg in varying)


class _Matcher:
    def __init__(
        self, scores: Node, readers: dict[Node, list[Node]], positions: dict[Node, int]
    ) -> None:
        self.scores, self.positions = scores, positions
        self.axes = [axis for axis in indices(*scores.extents, prefix="a") if axis.extent != 1]
        self.points = {scores: coordinates(indices(*scores.extents, prefix="a"))}
        """The element of each node that is computed from the score at `axes`."""
        self.widths: dict[Node, Axis] = {}
        """The further axis of those that are broadcast for a contraction."""
        self.reductions: list[Node] = []
        self.operands: dict[Term, Factor] = {}
        self._terms: dict[tuple[Node, Point], Term] = {}
        self._follow(readers)

        maxima = [node for node in self.reductions if _reduces_by(node, "maximum")]
        _require(maxima)
        reduced = [axis for axis in self.axes if axis not in self._result(maxima[0]).axes]
        _require(len(reduced) == 1)
        self.key = reduced[0]
        queries, keys, _ = self._dot_factors(scores, self.points[scores])
        own = [axis for axis in reversed(self.axes) if axis in queries.axes - keys.axes]
        _require(own)
        self.query = max(own, key=lambda axis: hint(axis.extent))

    def _follow(self, readers: dict[Node, list[Node]]) -> None:
        pending, seen = [(0, self.scores)], {self.scores}
        while pending:
            _, node = heapq.heappop(pending)
            if isinstance(node.primitive, ReindexReduce) and node is not self.scores:
                _require(len(node.args) == 1 and node.dtype is FLOAT32)
                self.reductions.append(node)
                continue
            if node is not self.scores:
                self._place(node)
            _require(node not in readers[node] and len(seen) < MAX_NODES)
            for reader in set(readers[node]) - seen:
                seen.add(reader)
                heapq.heappush(pending, (self.positions[reader], reader))

    def _place(self, node: Node) -> None:
        first, *others = (arg for arg in node.args if arg in self.points)
        if map := view_map(node):
            _require(first not in self.widths)
            self.points[node], width = _preimage(map, self.points[first])
        else:
            _require(isinstance(node.primitive, Elementwise))
            _require(all(self.points[arg] == self.points[first] for arg in others))
            self.points[node], width = self.points[first], self.widths.get(first)
            _require(not width or (node.primitive is MUL and view_map(first) and not others))
        if width:
            self.widths[node] = width

    def _result(self, reduction: Node) -> Factor:
        assert isinstance(reduction.primitive, ReindexReduce)
        map = reduction.primitive.map
        _require(not map.mask)
        return Factor(reduction, _image(map, self.points[reduction.args[0]]))

    def _dot_factors(self, node: Node, point: Point) -> tuple[Factor, Factor, Axis]:
        map = plain_sum(node)
        if map is None or not _is_contraction(node):
            raise _NoMatchError
        at, width = _preimage(map, point)
        if width is None:
            raise _NoMatchError
        factors = (_factor(arg, at) for arg in node.args[0].args)
        queries, keys = sorted(factors, key=lambda factor: self.key in factor.axes)
        _require(self.key not in queries.axes)
        return queries, keys, width

    def _dot(self, term: Term) -> Dot:
        _require(term in self.operands)
        dot = Dot(term, *self._dot_factors(self.operands[term].node, self.operands[term].index))
        _require(self.query not in dot.keys.axes)
        return dot

    def term(self, node: Node, point: Point, depth: int = 0) -> Term:
        if (node, point) not in self._terms:
            is_inside = node in self.points
            _require(not is_inside or point == self.points[node])
            term = self._inlined(node, point, depth + (not is_inside))
            if term is None or (not is_inside and self._is_better_stored(node, term)):
                term = terms.load(Buffer(node.dtype, node.type.size), ravel(point, node.extents))
                self.operands[term] = Factor(node, point)
            self._terms[node, point] = term
        return self._terms[node, point]

    def _inlined(self, node: Node, point: Point, depth: int) -> Term | None:
        match node.primitive:
            case Constant(value=value):
                return terms.literal(value, node.dtype)
            case IndexValue(expr=expr) if not node.args:
                values = dict(zip(indices(*node.extents), point, strict=True))
                return terms.position(substitute(expr, values), node.dtype)
            case Elementwise() as op if depth < MAX_DEPTH or node in self.points:
                args = tuple([self.term(arg, point, depth) for arg in node.args])
                if op is CAST:
                    return terms.cast(args[0], node.dtype)
                return make(Apply, node.dtype, args, op)
            case Reindex(map=map) if len(node.args) == 1:
                source, mask = self.term(node.args[0], _image(map, point), depth), map.at(point)[1]
                # A triangle of ones is computed, but no array may be read outside a mask.
                is_unsafe = mask and any(load.axes for load in _loads(source))
                return None if is_unsafe else terms.masked(source, mask)
        return None

    def _is_better_stored(self, node: Node, term: Term) -> bool:
        """Of what many scores share: an expensive value, or one that reads a matrix anyway."""
        op = node.primitive
        if not isinstance(op, Elementwise) or hint(node.type.size) >= hint(self.scores.type.size):
            return False
        return op.cost >= EXPENSIVE or any({self.query, self.key} <= x.axes for x in _loads(term))

    def _statistic(self, node: Node) -> Statistic:
        assert isinstance(node.primitive, ReindexReduce)
        result, (source,) = self._result(node), node.args
        _require(result.axes == set(self.axes) - {self.key})
        _require(node.type.size == volume(result.axes))
        operand = self.term(source, self.points[source])
        return Statistic(self.term(node, result.index), node.primitive.op, operand, result)

    def _weighted_sum(self, node: Node) -> WeightedSum:
        _require(_is_contraction(node))
        products, result = node.args[0], self._result(node)
        other, spread = sorted(products.args, key=lambda arg: arg in self.points)
        matrix, weights = _factor(other, self.points[products]), spread.args[0]
        is_over_keys = self.key not in result.axes
        _require(is_over_keys or self.query not in result.axes)
        _require((self.query if is_over_keys else self.key) not in matrix.axes)
        term = self.term(weights, self.points[weights])
        return WeightedSum(term, matrix, self.widths[products], is_over_keys, result)

    def attention(self) -> Attention:
        rows = [self._statistic(x) for x in self.reductions if x.args[0] not in self.widths]
        sums = [self._weighted_sum(x) for x in self.reductions if x.args[0] in self.widths]
        maxima = tuple([row for row in rows if row.op == "maximum"])
        _require(len(maxima) in (1, 2))
        logits = maxima[0].operand
        if _narrow_dtype(self.scores.args) is not FLOAT32:
            kept = set(terms.terms_under([maxima[-1].operand]))
            products = [x for x, at in self.operands.items() if _is_contraction(at.node)]
            rows = [x._replace(operand=_unrounded(x.operand, kept, products)) for x in rows]
            sums = [x._replace(weights=_unrounded(x.weights, kept, products)) for x in sums]
        is_masked = _apply(EQ, maxima[0].term, terms.literal(-math.inf, FLOAT32))
        _require(len(maxima) == 1 or maxima[1].operand is _apply(WHERE, is_masked, _ZERO, logits))
        exponential = _apply(EXP, _apply(SUB, maxima[-1].operand, maxima[-1].term))
        _require(len(rows) - len(maxima) in (1, 2))
        total, *corrections = (row for row in rows if row not in maxima)
        _require(total.operand is exponential and all(x.op == "add" for x in (total, *corrections)))

        dots = [self._dot(self.term(self.scores, self.points[self.scores]))]
        softmax = Counter([("times", exponential), ("over", total.term)])
        softmax.update([("unless", is_masked)] * (len(maxima) - 1))
        inner = [dots[0].term, *(row.term for row in rows)]

        def is_linear(weights: Term) -> bool:
            factors = _factors(weights)
            rest = factors - softmax
            return softmax <= factors and not any(_reads(term, inner) for _, term in rest)

        outputs = [each for each in sums if each.is_over_keys and is_linear(each.weights)]
        for correction in corrections:
            dots.append(self._gradient_of_weights(correction))
            weights = _replaced(correction.operand, {dots[1].term: _ONE})
            implied = WeightedSum(weights, dots[1].keys, dots[1].width, True, None)
            _require(is_linear(weights) and not _reads(weights, [dots[1].term]))
            _require(_factors(correction.operand) - _factors(weights) == _factors(dots[1].term))
            outputs = outputs or [implied]
            _require(_factors(outputs[0].weights) == _factors(weights))
            _require(outputs[0][1:3] == implied[1:3])
        if not outputs and sums and is_linear(sums[0].weights):  # only the values' gradient
            outputs = [WeightedSum(sums[0].weights, dots[0].keys, dots[0].width, True, None)]
        _require(len(outputs) == 1)
        (output,) = outputs
        gradients = tuple([each for each in sums if each is not output])
        _require(len(gradients) <= 3 and not _reads(logits, inner[1:]))

        gain: Term | None = None
        if _factors(output.weights) != softmax:
            given = {exponential: dots[0].term, total.term: _ONE}
            gain = _replaced(output.weights, given | {is_masked: terms.literal(False, BOOL)})
        can_skip = self._can_skip(logits, dots) and all(
            self._vanishes(each.weights, exponential, dots) for each in (output, *gradients)
        )
        batch = tuple([axis for axis in self.axes if axis not in (self.query, self.key)])
        contractions = [self.operands[dot.term].node for dot in dots]
        contractions += [each.result.node for each in sums if each.result]
        found = Attention(
            batch,
            self.query,
            self.key,
            self.operands,
            tuple(dots),
            logits,
            maxima,
            total,
            output,
            gain,
            corrections[0] if corrections else None,
            gradients,
            can_skip,
            _narrow_dtype(each.args[0] for each in contractions),
        )
        self._check_order(found)
        return found

    def _gradient_of_weights(self, correction: Statistic) -> Dot:
        factors = [term for kind, term in _factors(correction.operand) if kind == "times"]
        loaded = [term for term in factors if term in self.operands]
        found = [term for term in loaded if _is_contraction(self.operands[term].node)]
        _require(len(found) == 1)
        return self._dot(found[0])

    def _can_skip(self, logits: Term, dots: list[Dot]) -> bool:
        sides = (x for x in terms.terms_under([logits]) if not _reads(x, [dots[0].term]))
        return any(self.key in x.axes for x in sides) and _is_monotonic(logits, dots[0].term)

    def _vanishes(self, weights: Term, exponential: Term, dots: list[Dot]) -> bool:
        """Whether the exponential is a factor, and no other can hide a NaN at a masked key."""
        factors, known = _factors(weights), [dot.term for dot in dots]
        others = [x for kind, x in factors if kind in ("times", "over") and x is not exponential]
        hides = any(x.dtype.is_float and self.key in x.axes for x in _loads(*others) - set(known))
        return ("times", exponential) in factors and not hides

    def _check_order(self, found: Attention) -> None:
        """Neither of the two passes may need one of its own results."""
        (scores, *later), first = found.dots, self.positions[self.scores]

        def needed(values: Iterable[Term | None], factors: Iterable[Factor]) -> set[Node]:
            leaves = [x for x in terms.terms_under(filter(None, values)) if x is not scores.term]
            loaded = [self.operands[x] for x in leaves if x in self.operands]
            nodes = [factor.node for factor in (*loaded, *factors)]
            return set(topological(nodes, lambda x: x.args if self.positions[x] > first else ()))

        _require(self.scores not in needed([found.logits, found.gain], [found.output.matrix]))
        if found.gradients:
            matrices = [each.matrix for each in found.gradients] + [dot.queries for dot in later]
            nodes = needed([each.weights for each in found.gradients], matrices)
            _require(not any(each.result and each.result.node in nodes for each in found.gradients))
