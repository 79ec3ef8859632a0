"""`scan`: a loop that is compiled once, whatever its length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitloom._engine.layers import scan as driver
from jitloom._engine.layers.trees import tree_map
from jitloom._engine.purity import impure
from jitloom._jittor.arguments import check_type
from jitloom._jittor.creation import array
from jitloom._jittor.var import Var


@impure
def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = fn(carry, x)` for each `x` along the first axis of `xs`, from `init`.

    Returns the last carry, and the `y`s stacked on a new first axis. Each of these may be a Var,
    None, or nested lists, tuples and dicts of those. Without `xs`, `length` gives the number of
    rounds. With `reverse` they start from the end, and each `y` still lies where its `x` does.

    `fn` is called once, to record a round. It may use parameters and other Vars from outside, which
    get their gradients, but may neither write to those nor read any elements.
    """
    if length is not None:
        check_type("scan", length, int | np.integer, "an integer as its length")
        length = length + 0 if isinstance(length, int) else int(length)
    return driver.scan(Var, _as_var, fn, init, tree_map(_with_rows, xs), length, bool(reverse))


def _as_var(leaf: Any) -> Var:
    if isinstance(leaf, Var):
        return leaf
    check_type("scan", leaf, np.ndarray | np.number | int | float, "Vars, arrays or numbers")
    return array(leaf)


def _with_rows(leaf: Any) -> Var | None:
    """No Var is 0-d, so a vector's slices have one element each."""
    if leaf is None:
        return None
    x = _as_var(leaf)
    return x.unsqueeze(1) if x.ndim == 1 else x
