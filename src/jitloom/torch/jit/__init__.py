"""TorchScript's annotations. All code is compiled anyway, so marked code runs as it is."""

from __future__ import annotations

import builtins
import importlib
from collections.abc import Callable
from types import UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin
from typing import Final as Final

from jitloom.torch._compat.absent import absent, publish_module

_T = TypeVar("_T")


def _modules() -> Any:
    """Imported late, since importing `nn` takes a while."""
    return importlib.import_module("jitloom.torch.jit._script")


def export(fn: _T) -> _T:
    return fn


_overload = _overload_method = unused = interface = script_if_tracing = script_method = export
_script_if_tracing = export


def script(obj: _T) -> _T:
    """A function as it is. For a module, another with the same tensors and a mode of its own."""
    return cast(_T, _modules().scripted(obj))


def trace(
    func: _T, example_inputs: Any = None, *, strict: bool = True, check_trace: bool = True
) -> _T:
    """It keeps the present mode of each module, but follows its own branches on other inputs."""
    return cast(_T, _modules().traced(func, example_inputs))


def isinstance(obj: Any, target_type: Any) -> bool:
    """Also of `List[...]`, `Tuple[...]`, `Dict[...]` and `Optional[...]`."""
    origin, arguments = get_origin(target_type), get_args(target_type)
    if origin in (Union, UnionType):
        return any(isinstance(obj, each) for each in arguments)
    if origin is None or not builtins.isinstance(obj, origin):
        return builtins.isinstance(obj, origin or target_type)
    if origin is dict:
        return all(all(map(isinstance, pair, arguments)) for pair in obj.items())
    kinds = arguments if origin is tuple else arguments * len(obj)
    return len(kinds) == len(obj) and all(map(isinstance, obj, kinds))


def ignore(drop: Any = False) -> Callable[..., Any]:
    """A decorator, with or without parentheses."""
    return export if builtins.isinstance(drop, bool) else drop


def annotate(the_type: Any, the_value: _T) -> _T:
    return the_value


def is_scripting() -> bool:
    return False


def is_tracing() -> bool:
    return False


publish_module(globals(), "Final")


def __getattr__(name: str) -> Any:
    if name == "ScriptModule":
        return _modules().ScriptModule
    return absent(__name__)(name)
