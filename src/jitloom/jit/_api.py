"""The entrances, for Vars and Jittor's modules."""

from __future__ import annotations

from typing import Any

from jitloom._capture.function import Options
from jitloom._capture.modules import convert
from jitloom.jit._front_end import JITTOR


def to_static(
    fn_or_module: Any = None,
    input_spec: Any = None,
    full_graph: bool = False,
    backend: str | None = None,
    *,
    check: bool = False,
) -> Any:
    """A function or module that gives the same results, but runs no Python once it is warm.

    What cannot be captured runs lazily or, with `full_graph`, raises `ConversionError`.
    `input_spec` has an `InputSpec` for each argument, and is checked at each call.
    `backend="unfused"` runs op by op in NumPy, and `check` runs both ways and compares.
    """
    return convert(fn_or_module, JITTOR, Options(input_spec, full_graph, backend, check))
