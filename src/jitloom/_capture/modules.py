"""`to_static` for whatever it is given."""

from __future__ import annotations

from functools import partial
from typing import Any

from jitloom._capture import insight
from jitloom._capture.front_end import FrontEnd
from jitloom._capture.function import Options, StaticFunction


class _Forwarded:
    """An attribute of the converted call, unless the module has one of that name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type) -> Any:
        return getattr(vars(owner)["__call__"], self.name)


def convert(target: Any, front_end: FrontEnd, options: Options) -> Any:
    if target is None:
        return partial(convert, front_end=front_end, options=options)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(convert(target.__func__, front_end, options))
    if isinstance(target, StaticFunction):
        target = target.__wrapped__
    if isinstance(target, front_end.module):
        return _twin(unconverted(target), front_end, options)
    return StaticFunction(target, front_end, options)


def _sharing(kind: type, module: Any) -> Any:
    twin: Any = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def unconverted(module: Any) -> Any:
    original = vars(type(module)).get("_unconverted_class")
    return module if original is None else _sharing(original, module)


def _twin(module: Any, front_end: FrontEnd, options: Options) -> Any:
    """Another module with the very same attributes, of a subclass whose calls are converted."""
    kind: Any = type(module)
    function = StaticFunction(kind.__call__, front_end, options)
    function.describe_as(module)
    members = {
        **{name: _Forwarded(name) for name in insight.ATTRIBUTES if not hasattr(kind, name)},
        **front_end.converted_members(kind),
        "__call__": function,
        "__module__": kind.__module__,
        "__reduce_ex__": lambda self, _: (_twin, (unconverted(self), front_end, options)),
        "_unconverted_class": kind,
    }
    return _sharing(type(kind)(kind.__name__, (kind,), members), module)
