"""`torch.save` and `torch.load`, in PyTorch's own file format."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from jitloom._engine.handles.records import STOPPED
from jitloom._engine.handles.upkeep import compute
from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.mapped import Loader
from jitloom.checkpoint import _tensor as stored
from jitloom.checkpoint._context import Dialect
from jitloom.checkpoint._limits import Survey
from jitloom.checkpoint._locations import is_path
from jitloom.checkpoint._pickler import Foreign, Recipe
from jitloom.checkpoint._reading import read
from jitloom.checkpoint._writing import format_named_by, write
from jitloom.torch import _creation, _device, _dtypes
from jitloom.torch._absent import absent, lacks
from jitloom.torch._exchange import elements
from jitloom.torch._size import Size
from jitloom.torch._tensor import Tensor

__all__ = [
    "add_safe_globals",
    "clear_safe_globals",
    "get_safe_globals",
    "load",
    "safe_globals",
    "save",
]

_PACKAGE = "jitloom.torch"
_safe: list[Any] = []


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` call these classes and functions, each alone or paired with its name."""
    _safe.extend(safe_globals)


def get_safe_globals() -> list[Any]:
    return list(_safe)


def clear_safe_globals() -> None:
    _safe.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    before = get_safe_globals()
    add_safe_globals(safe_globals)
    try:
        yield
    finally:
        _safe[:] = before


def _public_place(item: Any) -> tuple[str, str]:
    """The module and name that a file knows a class or function by: never a private one of ours."""
    module, name = item.__module__, item.__qualname__
    if not module.startswith(_PACKAGE):
        return module, name
    public = module.partition("._")[0]
    is_there = getattr(importlib.import_module(public), name, None) is item
    return (public.removeprefix("jitloom."), name) if is_there else (module, name)


def _stored(x: Tensor) -> stored.Tensor:
    return stored.Tensor(x.dtype._numpy, tuple(x.shape), lambda: elements(x), x.requires_grad)


def _export(item: Any) -> Any:
    if isinstance(item, Tensor):
        if not any(kind.__name__ == "Parameter" for kind in type(item).__mro__):
            return _stored(item)
        arguments: tuple[Any, ...] = _stored(item.detach()), item.requires_grad, OrderedDict()
        return Recipe(Foreign("torch._utils", "_rebuild_parameter"), arguments)
    if isinstance(item, _dtypes._Constant):
        return Foreign("torch", item._name)
    if isinstance(item, Size):
        return Recipe(Foreign("torch", "Size"), (tuple(item),))
    if callable(item) and getattr(item, "__module__", "").startswith(_PACKAGE):
        return Foreign(*_public_place(item)) if hasattr(item, "__qualname__") else item
    return item


def save(
    obj: Any,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write `obj`, all or nothing: as PyTorch would, or as safetensors if the name ends so."""
    if pickle_module is not pickle or pickle_protocol != 2 or not _use_new_zipfile_serialization:
        raise lacks("save with another pickle_module, pickle_protocol or the format before zip")
    refuse_capture("it saves a file")
    tensors = [leaf for leaf in Survey(obj).leaves if isinstance(leaf, Tensor)]
    compute([part._stored for x in tensors for part in x._parts or (x,)])
    if format_named_by(str(f)) == "safetensors":
        write(obj, f, lambda item: _stored(item) if isinstance(item, Tensor) else item)
    else:
        write(obj, f, _export, "pth", keeps_objects=True)


def _construct(loader: Loader, tensor: stored.Tensor) -> Tensor:
    dtype = _dtypes.NAMED.get(tensor.dtype.name)
    if dtype is None:
        raise lacks(f"the dtype {tensor.dtype.name}, which the file holds,")
    if dtype.is_complex:
        made = _creation.from_array(tensor.read(), dtype)
    else:
        made = Tensor._of(
            loader.value(tensor.read_into, ArrayType(tensor.shape, dtype._engine)), STOPPED
        )
    made.requires_grad = tensor.requires_grad and dtype._engine.is_float
    return made


def _parameter(data: Any, requires_grad: Any = True, *_: Any) -> Any:
    return importlib.import_module(f"{_PACKAGE}.nn").Parameter(data, bool(requires_grad))


def _dialect() -> Dialect:
    named = [
        each if isinstance(each, tuple) else (each, ".".join(_public_place(each))) for each in _safe
    ]
    return Dialect(
        constants={f"torch.{name}": dtype for name, dtype in _dtypes.NAMED.items()},
        functions={
            "torch.Size": lambda extents: Size(stored.counts("a torch.Size", extents)),
            "torch.device": _device.device,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": _parameter,
        },
        package=_PACKAGE,
        allowed={name: item for item, name in named},
        refuses_unknown=True,
    )


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
) -> Any:
    """What a file in any of the formats of `jitloom.load` holds, with Tensors.

    None of its code runs unless `weights_only` is False. A tensor is read when it is first used,
    straight to where the process computes, so `map_location` matters only if it names the GPU.
    """
    if pickle_module not in (None, pickle):
        raise lacks("load with another pickle_module")
    if isinstance(map_location, str | _device.device):
        _device.use(map_location)
    refuse_capture("it loads a file")
    trusted = weights_only is False
    loader = Loader()
    content, warning = read(f, partial(_construct, loader), trusted=trusted, dialect=_dialect())
    if not (mmap and is_path(f)):
        loader.read_all()
    if warning:
        warnings.warn(warning, stacklevel=2)
    return content


__getattr__ = absent(__name__)
