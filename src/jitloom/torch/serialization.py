"""`torch.save` and `torch.load`, in PyTorch's own file format."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any, NoReturn, TypeAlias

from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.tensor.flushing import compute
from jitloom.checkpoint._context import Dialect, Survey
from jitloom.checkpoint._errors import CheckpointError, damaged
from jitloom.checkpoint._export import ForeignGlobal, Reduce
from jitloom.checkpoint._reader import read
from jitloom.checkpoint._source import is_path
from jitloom.checkpoint._tensor import checked_shape, counts
from jitloom.checkpoint._torch_format import write_objects
from jitloom.checkpoint._writer import format_named_by, write
from jitloom.torch import sparse
from jitloom.torch._compat.absent import publish_module, unsupported
from jitloom.torch._tensor import devices, dtypes
from jitloom.torch._tensor.serialization import Builder, Saver, on_meta, restore, row_major
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.parameter import Parameter
from jitloom.torch.storage import UntypedStorage

DEFAULT_PROTOCOL = 2
MAP_LOCATION: TypeAlias = Callable[[Any, str], Any] | devices.device | str | dict[str, str] | None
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


def _export(saver: Saver, item: Any) -> Any:
    if isinstance(item, Tensor):
        return saver.recipe(item)
    if isinstance(item, dtypes._Constant):
        return ForeignGlobal("torch", item._name)
    if isinstance(item, Size):
        return Reduce(ForeignGlobal("torch", "Size"), (tuple(item),))
    if isinstance(item, sparse._Coordinates):
        layout = Reduce(ForeignGlobal("torch.serialization", "_get_layout"), (str(item.layout),))
        indices = (item.indices(),) if item.is_sparse else item._compressed("save", item.layout)
        parts = *indices, item.values(), item.shape
        return Reduce(ForeignGlobal("torch._utils", "_rebuild_sparse_tensor"), (layout, parts))
    if isinstance(item, UntypedStorage):
        return Reduce(methodcaller("untyped_storage"), (item._bytes(),))
    if callable(item) and str(getattr(item, "__module__", "")).startswith(_PACKAGE):
        # The pickler finds a method through its owner, and refuses a class that has no path.
        module, name = sys.modules[item.__module__], getattr(item, "__qualname__", "")
        is_global = vars(module).get(name) is item
        return ForeignGlobal(*_public_place(item)) if is_global else item
    return item


def save(
    obj: Any,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write `obj`, all or nothing: as PyTorch would, or as safetensors if the name ends so."""
    base = pickle_module.Pickler
    if base is not pickle.Pickler and not issubclass(base, pickle._Pickler):
        raise unsupported("save with a pickle_module whose Pickler is written in C")
    if pickle_protocol in (0, 1) or not _use_new_zipfile_serialization:
        raise unsupported("save with a pickle_protocol below 2, or in the format before zip,")
    refuse_capture("it saves a file")
    tensors = [leaf for leaf in Survey(obj).leaves if isinstance(leaf, Tensor) and not leaf.is_meta]
    compute([part._stored for x in tensors for part in x._parts or (x,)])
    if format_named_by(str(f)) == "safetensors":
        write(obj, f, lambda item: row_major(item) if isinstance(item, Tensor) else item)
    else:
        writer = partial(write_objects, base=base, protocol=pickle_protocol)
        write(obj, f, partial(_export, Saver()), "pth", writer=writer)


def _parameter(data: Any, requires_grad: Any = True, *_: Any) -> Any:
    return Parameter(data, bool(requires_grad))


def _refuse(what: str, *_: Any) -> NoReturn:
    raise CheckpointError(
        f"It holds {what}, which jitloom.torch lacks.", hint="jitloom.load reads its dense values."
    )


def _sparse(layout: Any, parts: Any) -> Any:
    if layout not in ("sparse_coo", "sparse_csr", "sparse_csc"):
        raise CheckpointError("It has a sparse tensor in a layout other than COO, CSR or CSC.")
    count = 2 if layout == "sparse_coo" else 3
    if len(parts) <= count or not all(isinstance(part, Tensor) for part in parts[:count]):
        raise damaged("a sparse tensor has no indices or values")
    if parts[count - 1].ndim != 1:
        _refuse("a batched or hybrid sparse tensor")
    return getattr(sparse, f"{layout}_tensor")(*parts[:count], checked_shape(parts[count]))


def _dialect(pickle_module: Any, options: dict[str, Any]) -> Dialect:
    named = [
        each if isinstance(each, tuple) else (each, ".".join(_public_place(each))) for each in _safe
    ]
    return Dialect(
        constants={f"torch.{name}": dtype for name, dtype in dtypes.NAMED.items()}
        | dict.fromkeys(("torch.Tensor", "torch.nn.parameter.Buffer"), Tensor),
        functions={
            "torch.Size": lambda extents: Size(counts("a torch.Size", extents)),
            "torch.device": devices.device,
            "torch.nn.parameter.Parameter": Parameter,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_meta_tensor_no_storage": on_meta,
            "torch._utils._rebuild_sparse_tensor": _sparse,
            "torch._utils._rebuild_qtensor": partial(_refuse, "a quantised tensor"),
        },
        package=_PACKAGE,
        allowed={name: item for item, name in named},
        refuses_unknown=True,
        has_storages=True,
        restore=restore,
        unpickler=pickle_module.Unpickler,
        unpickler_options=options,
    )


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """What a file in any of the formats of `jitloom.load` holds, with Tensors.

    None of its code runs unless `weights_only` is False, or a `pickle_module` is given. With
    `mmap=True`, each tensor at a path is read only when it is first used. A tensor that
    `map_location` does not place is on the device that the process computes on.
    """
    if pickle_module is not None and weights_only:
        raise RuntimeError("load cannot keep to weights_only=True with a pickle_module.")
    refuse_capture("it loads a file")
    trusted = weights_only is False or pickle_module not in (None, pickle)
    builder, dialect = Builder(map_location), _dialect(pickle_module or pickle, pickle_load_args)
    content, warning = read(f, builder.construct, trusted=trusted, dialect=dialect)
    builder.finish(is_lazy=bool(mmap) and is_path(f))
    if warning:
        warnings.warn(warning, stacklevel=2)
    return content


publish_module(globals())
