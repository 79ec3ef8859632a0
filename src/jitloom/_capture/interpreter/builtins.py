"""Code that has neither source nor a model. It runs only if it is known to be pure."""

from __future__ import annotations

import enum
import operator
import weakref
from functools import partial, reduce
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._capture.interpreter import attributes, classes, containers, natives
from jitloom._capture.tracer.values import is_constant
from jitloom._engine.ir.capture import Uncapturable

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace

_PURE_MODULES = "math", "cmath", "_operator", "unicodedata"
_PURE_BUILTINS = (
    "ascii",
    "bin",
    "bytes",
    "chr",
    "complex",
    "format",
    "hash",
    "hex",
    "issubclass",
    "object",
    "oct",
    "ord",
    "repr",
    "str",
)
_PURE_NUMPY = (
    "arange",
    "argsort",
    "array",
    "asarray",
    "can_cast",
    "clip",
    "concatenate",
    "cumsum",
    "diag",
    "dtype",
    "eye",
    "finfo",
    "full",
    "iinfo",
    "isscalar",
    "linspace",
    "max",
    "mean",
    "meshgrid",
    "min",
    "ndim",
    "ones",
    "outer",
    "prod",
    "repeat",
    "reshape",
    "round",
    "shape",
    "stack",
    "sum",
    "tile",
    "transpose",
    "tril",
    "triu",
    "where",
    "zeros",
)


def call(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__new__" and args:
        return classes.allocate(trace, function, *args, **keywords)
    if isinstance(function, weakref.ref) and trace.outside.source_of(function) is None:
        return function()
    is_getter = isinstance(function, operator.attrgetter | operator.itemgetter)
    if not is_getter and not _is_pure(function, len(args)):
        raise Uncapturable(f"it calls {getattr(function, '__qualname__', type(function).__name__)}")
    trace.outside.pin(function)
    return (_get if is_getter else natives.call_pure)(trace, function, *args, **keywords)


def _is_pure(function: Any, arguments: int) -> bool:
    if isinstance(function, type) and issubclass(function, BaseException | np.generic | enum.Enum):
        return True
    if isinstance(function, np.ufunc):
        return arguments <= function.nin  # any more would be written to
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, ModuleType):
        module = owner.__name__
    elif owner is not None:
        return is_constant(owner) or type(owner) is frozenset
    else:
        module = getattr(function, "__module__", None) or type(function).__module__
    if module.partition(".")[0] == "numpy":
        return name in _PURE_NUMPY and "random" not in module
    return module in _PURE_MODULES or (module == "builtins" and name in _PURE_BUILTINS)


def _get(trace: Trace, getter: Any, owner: Any) -> Any:
    def part(key: Any) -> Any:
        if isinstance(getter, operator.itemgetter):
            return containers.get_item(trace, owner, key)
        return reduce(partial(attributes.get, trace), key.split("."), owner)

    _, keys = getter.__reduce__()
    return part(keys[0]) if len(keys) == 1 else tuple(map(part, keys))
