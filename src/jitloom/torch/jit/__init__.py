"""TorchScript's API. All code is compiled anyway, so it runs as it is until it is saved."""

from __future__ import annotations

import builtins
import importlib
from collections.abc import Callable, Mapping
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


def script(obj: _T, *, example_inputs: Any = None) -> _T:
    """A function as it is. For a module, another with the same tensors and a mode of its own.

    It is saved for inputs like the first of `example_inputs`, or else like those of its first call.
    """
    return cast(_T, _modules().scripted(obj, example_inputs))


def trace(
    func: _T,
    example_inputs: Any = None,
    *,
    strict: bool = True,
    check_trace: bool = True,
    example_kwarg_inputs: Mapping[str, Any] | None = None,
) -> _T:
    """It keeps the present mode of each module, but follows its own branches on other inputs."""
    return cast(_T, _modules().traced(func, example_inputs, example_kwarg_inputs))


def save(m: Any, f: Any, _extra_files: Mapping[str, str | bytes] | None = None) -> None:
    """Write what `trace`, `script` or `load` has given as a saved graph, in jitloom's format."""
    _modules().save(m, f, _extra_files)


def load(f: Any, map_location: Any = None, _extra_files: dict[str, Any] | None = None) -> Any:
    """A module that needs no source. `_extra_files` gets the bytes of those that it names."""
    module, _ = _modules().read(f, _extra_files)
    return module if map_location is None else module.to(map_location)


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
    if name in ("ScriptModule", "ScriptFunction"):
        return getattr(_modules(), name)
    return absent(__name__)(name)
