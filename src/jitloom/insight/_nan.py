"""Run op by op, and stop at the first that gives a NaN."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jitloom._engine.errors import JitloomError
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import reduce
from jitloom._engine.runtime.call_sites import describe
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import Value, is_virtual, to_numpy
from jitloom.insight._origins import source_at

MAX_OPERANDS = 8


class NanError(JitloomError, FloatingPointError):
    """An op gave a NaN under `detect_nan`."""


@contextmanager
def detect_nan() -> Iterator[None]:
    """In this block or function, run each op at its call, and raise `NanError` if it gives a NaN.

    The ops of a backward pass are checked too, and are named by their forward line.
    """
    OBSERVERS.observe_ops(_check, True)
    try:
        yield
    finally:
        OBSERVERS.observe_ops(_check, False)


@composite
def _has_nan(x: Node) -> Node:
    return reduce("or", x.ne(x), range(x.ndim))


@composite
def _extremes(x: Node) -> tuple[Node, Node]:
    return reduce("minimum", x, range(x.ndim)), reduce("maximum", x, range(x.ndim))


def _applied(op: Composite[..., Any], value: Value) -> list[Value]:
    return record(call_for(op, (value.type,), ()), [value], value.device, value.site)


def _check(call: Call, operands: Sequence[Value], outputs: Sequence[Value | None]) -> None:
    if call.kind == "view" or call.op in (_has_nan, _extremes):
        return
    results = [output for output in outputs if output is not None]
    verdicts = [_applied(_has_nan, x)[0] for x in results if x.type.dtype.is_float]
    # A product of broadcasts is checked as it streams by, since it may be too large to store.
    flush([*(x for x in results if not is_virtual(x)), *verdicts])
    if any(to_numpy(verdict).item() for verdict in verdicts):
        raise NanError(_report(call, operands, describe(results[0].site)))


def _report(call: Call, operands: Sequence[Value], line: str) -> str:
    spans = [_span(operand) for operand in operands]
    tainted = [n for n, span in enumerate(spans) if span is not None and math.isnan(span[0])]
    op, *gradients = call.op.name.split(".grad")
    who = "the gradient of " * len(gradients) + op
    verb = "passed on a NaN that it was given" if tainted else "made a NaN"
    lines = [f"{who[0].upper() + who[1:] if gradients else who} {verb}, at {line}"]
    lines += [f"    {source}"] if (source := source_at(line)) else []
    shown = (tainted or range(len(operands)))[:MAX_OPERANDS]
    lines += ["It read:", *(f"    {_described(operands[n], spans[n])}" for n in shown)]
    return "\n".join(lines)


def _span(value: Value) -> tuple[float, float] | None:
    """The least and the greatest element, both NaN if there is one."""
    if value.type.weak:
        return value.memory, value.memory
    if value.type.size == 0:
        return None
    extremes = _applied(_extremes, value)
    flush(extremes)
    least, greatest = (float(to_numpy(each).item()) for each in extremes)
    return least, greatest


def _described(value: Value, span: tuple[float, float] | None) -> str:
    if value.type.weak:
        return f"the number {value.memory}"
    made = f", from {describe(value.site)}" if value.site else ""
    if span is None:
        return f"{value.type}{made}"
    least, greatest = span
    elements = "with a NaN" if math.isnan(least) else f"between {least:.4g} and {greatest:.4g}"
    return f"{value.type} {elements}{made}"
