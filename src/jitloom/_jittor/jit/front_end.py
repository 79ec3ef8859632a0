"""What the converter must know of Vars.

The entrances, for Vars and Jittor's modules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import NoneType
from typing import Any
from weakref import ref

from jitloom._capture.front_end import FrontEnd, Link, Writes
from jitloom._capture.function import Options, convert
from jitloom._capture.tracer.values import Growing
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.tape import GradNode
from jitloom._jittor import array_ops, functions
from jitloom._jittor import creation as _creation
from jitloom._jittor import execution as _execution
from jitloom._jittor.flags import flags
from jitloom._jittor.methods.indexing import RowOf, _assignments
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var
from jitloom.distributed._sharding import BATCHES


def _nothing(*args: Any, **keywords: Any) -> None:
    """A replay computes all that it gives out."""


def _array(data: Any, dtype: Any = None) -> Any:
    """Numbers that vary become operands, where NumPy would need their values."""
    if isinstance(data, Growing):
        return _narrowed(data.stacked if data.are_numbers else _creation.array(data), dtype)
    items = data if isinstance(data, list | tuple) else [data]
    if not items or not all(isinstance(each, int | float) for each in items):
        return NotImplemented
    if any(isinstance(each, float) for each in items):
        kind = "float64"
    else:
        kind = "bool" if all(isinstance(each, bool) for each in items) else "int64"
    return _narrowed(array_ops.concat([_creation.full([1], each, kind) for each in items]), dtype)


def _narrowed(x: Var, dtype: Any) -> Var:
    narrow = {"int64": "int32", "float64": "float32"} if flags.auto_convert_64_to_32 else {}
    return x.cast(dtype or narrow.get(x.dtype, x.dtype)).detach()


def _stack(x: Any, dim: int = 0) -> Any:
    if not isinstance(x, Growing) or x.are_numbers:
        return NotImplemented
    if not x:
        raise ValueError("stack needs at least one Var.")
    axes = list(range(1, x.stacked.ndim))
    axes.insert(dim % x.stacked.ndim, 0)
    return functions.transpose(x.stacked, axes)


def _concat(arr: Any, dim: int = 0) -> Any:
    if not isinstance(arr, Growing) or arr.are_numbers:
        return NotImplemented
    axis = dim % (arr.stacked.ndim - 1)
    return functions.flatten(_stack(arr, axis), axis, axis + 1)


def _link(row: Var, is_out: Callable[[Var], bool]) -> Link | None:
    """To the nearest array that the caller has, and that a write to `row` would reach."""
    origin, path = None if _assignments(row) else row._row_of, []
    while origin is not None:
        reference, assignments, position, rank, origin = origin
        path.append((position, rank))
        if (parent := reference()) is not None:
            if _assignments(parent) != assignments:
                break
            if is_out(parent):
                return Link(parent, tuple(path[::-1]))
    return None


def _attach(row: Var, parent: Var, *path: tuple[int, int]) -> Var:
    count = _assignments(parent)
    origin: RowOf = ref(parent), count, *path[0], None if count else parent._row_of
    for position, rank in path[1:]:
        origin = NoneType, 0, position, rank, origin  # a row between them, which is gone
    row._row_of = origin
    return row


def _write_elements(x: Var, value: Value, record: GradNode) -> None:
    x._rebind(value, record)
    x._element_writes += 1


class _Jittor(FrontEnd):
    handle, module, forward = Var, Module, "execute"
    mode = "is_train"
    op_modules = (
        "jitloom._jittor.functions",
        "jitloom._jittor.nn",
        "jitloom._jittor.init",
        "jitloom._jittor.linalg",
    )
    uploaders = (_creation.array,)
    substitutes = {  # noqa: RUF012
        _execution.sync: _nothing,
        _execution.sync_all: _nothing,
        _creation.array: _array,
        functions.stack: _stack,
        array_ops.concat: _concat,
    }
    history_queries = frozenset(("is_stop_grad", "requires_grad"))
    settings = ((CONTEXT, "narrows_64_bits"),)
    setters = ((flags, "auto_convert_64_to_32"),)
    attach, has_rows = staticmethod(_attach), True
    structure = frozenset(("_row_of", "_element_writes", "_unfused_version"))

    def in_job(self, arguments: Any) -> AbstractContextManager[None]:
        return BATCHES.of_arguments(arguments)

    def related(self, handle: Var) -> Iterator[Var]:
        origin = vars(handle).get("_row_of")
        while origin is not None:
            if (parent := origin[0]()) is not None:
                yield parent
            origin = origin[-1]

    def has_written_through(self, handle: Var) -> bool:
        return bool(handle._element_writes)

    def has_no_parent(self, handle: str) -> str:
        return f"{handle}._row_of is None or {handle}._row_of[0]() is None"

    def has_parent(self, handle: Var) -> bool:
        return handle._row_of is not None and handle._row_of[0]() is not None

    def count_writes(self, handle: Var, states: Sequence[Writes]) -> None:
        counts = [(each.version, each.structure.get("_element_writes", 0)) for each in states]
        handle._element_writes = max(writes for _, writes in counts)
        handle._storage.version = handle._element_writes + max(a - b for a, b in counts)

    def rebinder(self, proxy: Var) -> Any:
        """Its rows stay its rows if only elements were written."""
        return _write_elements if proxy._element_writes and not _assignments(proxy) else None

    def links(self, handles: Sequence[Var], is_out: Callable[[Var], bool]) -> list[Link | None]:
        return [_link(each, is_out) for each in handles]

    def weights(self, module: Module) -> dict[str, tuple[Any, bool]]:
        trained = set(map(id, module._trained()))
        return {name: (x, id(x) in trained) for name, x in module.named_parameters()}

    def __reduce__(self) -> str:
        return "JITTOR"


JITTOR = _Jittor()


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
