"""Statistics and neighbours of sets of values."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from jitloom._engine.ops import statistics, vision
from jitloom._var.custom_code import code
from jitloom._var.dtypes import DTypeLike, index_dtype
from jitloom._var.recording import VarLike, as_var, record, record_all

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


_FILTER = """@alias(x, in0)
index_t kept = 0;
for (index_t i = 0; i < in0_shape0; i++) {
    bool fails = false;
    for (index_t k = 0; k < kept && !fails; k++) { index_t j = @out(k); fails = (CONDITION); }
    if (!fails) out_p[kept++] = i;
}
out->set_shape({kept});
"""


def histc(input: VarLike, bins: int, min: float = 0.0, max: float = 0.0) -> Var:
    """How many elements lie in each of `bins` equal bins from `min` to `max`, both included.

    If the two are equal, the limits are the least and the greatest finite element.
    """
    limits = statistics.histogram_range(min, max)
    return record(statistics.histogram, as_var(input), *limits, bins=operator.index(bins))


def knn(unknown: VarLike, known: VarLike, k: int) -> tuple[Var, ...]:
    """For each `unknown` point, the squared distances and positions of the `k` nearest `known`.

    Both are [batch, points, coordinates], and the results [batch, points, k], nearest first.
    """
    return record_all(vision.knn, as_var(unknown), as_var(known), count=operator.index(k))


def candidate(x: VarLike, fail_cond: str, dtype: DTypeLike = "int32") -> Var:
    """The rows `i`, taken in order, for which `fail_cond` holds with no row `j` taken before.

    `fail_cond` is C++ that reads elements as `@x(j, 0)`. It runs at once, as `code` does.
    """
    x = as_var(x)
    name = index_dtype("candidate", dtype, len(x)).name
    kept: Var = code([-len(x)], name, [x], cpu_src=_FILTER.replace("CONDITION", fail_cond))
    return kept
