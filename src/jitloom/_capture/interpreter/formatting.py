"""The text of an object, by its special methods where those are written in Python."""

from __future__ import annotations

from typing import Any

from jitloom._capture.interpreter import attributes
from jitloom._capture.interpreter.native import call_pure
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import lookup
from jitloom._engine.tensor.base import TensorBase


def text_of(trace: Trace, convert: Any, value: Any, spec: Any = "") -> Any:
    """`convert` is `format`, `str`, `repr` or `ascii`. Each of the first falls back on the next."""
    is_native = trace.is_constant(value) or isinstance(value, TensorBase)
    names = () if is_native else _TEXT_METHODS.get(convert, ())
    for name in names[: 1 if spec else None]:
        if (bound := attributes.special_method(trace, value, name)) is not None:
            return trace.call(bound, *([spec] if name == "__format__" else []))
        if lookup(type(value), name) is not vars(object)[name]:
            break
    return call_pure(trace, convert, value, *([spec] if convert is format else []))


_TEXT_METHODS: dict[Any, tuple[str, ...]] = {
    format: ("__format__", "__str__", "__repr__"),
    str: ("__str__", "__repr__"),
    repr: ("__repr__",),
}
