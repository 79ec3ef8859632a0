"""`to_static` for Jittor, and the `FrontEnd` that describes Vars to the converter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import NoneType
from typing import Any
from weakref import ref

from jitloom._capture.front_end import FrontEnd, TensorState, ViewLink
from jitloom._capture.function import Options, convert
from jitloom._capture.tracer.values import TensorList
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.tape import GradNode
from jitloom._jittor import array_ops, creation, execution, functions
from jitloom._jittor.flags import flags
from jitloom._jittor.methods.base import copy_of
from jitloom._jittor.methods.indexing import RowOf, _assignments
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var
from jitloom._pickle_paths import stored
from jitloom.distributed._sharding import BATCHES


def _nothing(*args: Any, **keywords: Any) -> None:
    """Replaces `sync`: a replay computes its results at once."""


def _array(data: Any, dtype: Any = None) -> Any:
    """Replaces `array` for symbolic numbers, whose values NumPy would need."""
    if isinstance(data, TensorList):
        return _narrowed(data.stacked if data.are_numbers else creation.array(data), dtype)
    items = data if isinstance(data, list | tuple) else [data]
    if not items or not all(isinstance(each, int | float) for each in items):
        return NotImplemented
    if any(isinstance(each, float) for each in items):
        kind = "float64"
    else:
        kind = "bool" if all(isinstance(each, bool) for each in items) else "int64"
    return _narrowed(array_ops.concat([creation.full([1], each, kind) for each in items]), dtype)


def _narrowed(x: Var, dtype: Any) -> Var:
    narrow = {"int64": "int32", "float64": "float32"} if flags.auto_convert_64_to_32 else {}
    return x.cast(dtype or narrow.get(x.dtype, x.dtype)).detach()


def _stack(x: Any, dim: int = 0) -> Any:
    if not isinstance(x, TensorList) or x.are_numbers:
        return NotImplemented
    if not x:
        raise ValueError("stack needs at least one Var.")
    axes = list(range(1, x.stacked.ndim))
    axes.insert(dim % x.stacked.ndim, 0)
    return functions.transpose(x.stacked, axes)


def _concat(arr: Any, dim: int = 0) -> Any:
    if not isinstance(arr, TensorList) or arr.are_numbers:
        return NotImplemented
    axis = dim % (arr.stacked.ndim - 1)
    return functions.flatten(_stack(arr, axis), axis, axis + 1)


def _link(row: Var, escapes: Callable[[Var], bool]) -> ViewLink | None:
    """A link to the nearest base that the caller has, and that a write to `row` would reach."""
    origin, path = None if _assignments(row) else row._row_of, []
    while origin is not None:
        reference, assignments, position, rank, origin = origin
        path.append((position, rank))
        if (parent := reference()) is not None:
            if _assignments(parent) != assignments:
                break
            if escapes(parent):
                return ViewLink(parent, tuple(path[::-1]))
    return None


def _attach(row: Var, parent: Var, *path: tuple[int, int]) -> Var:
    count = _assignments(parent)
    origin: RowOf = ref(parent), count, *path[0], None if count else parent._row_of
    for position, rank in path[1:]:
        origin = NoneType, 0, position, rank, origin  # a row between them, which is gone
    row._row_of = origin
    return row


def _write_elements(x: Var, value: Value, grad_fn: GradNode) -> None:
    x._rebind(value, grad_fn)
    x._element_writes += 1


@stored
class _Jittor(FrontEnd):
    tensor_class, module, forward = Var, Module, "execute"
    mode = "is_train"
    op_modules = (
        "jitloom._jittor.functions",
        "jitloom._jittor.nn",
        "jitloom._jittor.init",
        "jitloom._jittor.linalg",
    )
    uploaders = creation.array, copy_of
    substitutes = {  # noqa: RUF012
        execution.sync: _nothing,
        execution.sync_all: _nothing,
        creation.array: _array,
        copy_of: _array,
        functions.stack: _stack,
        array_ops.concat: _concat,
    }
    grad_queries = frozenset(("is_stop_grad", "requires_grad"))
    settings = (CONTEXT, "narrows_64_bits"), (CONTEXT, "stops_new_leaves")
    setters = ((flags, "auto_convert_64_to_32"),)
    attach, has_rows = staticmethod(_attach), True
    view_info = frozenset(("_row_of", "_element_writes", "_unfused_version"))

    def in_job(self, arguments: Any) -> AbstractContextManager[None]:
        return BATCHES.of_arguments(arguments)

    def aliases_of(self, tensor: Var) -> Iterator[Var]:
        origin = vars(tensor).get("_row_of")
        while origin is not None:
            if (parent := origin[0]()) is not None:
                yield parent
            origin = origin[-1]

    def has_written_through(self, tensor: Var) -> bool:
        return bool(tensor._element_writes)

    def has_no_parent(self, tensor: str) -> str:
        return f"{tensor}._row_of is None or {tensor}._row_of[0]() is None"

    def has_parent(self, tensor: Var) -> bool:
        return tensor._row_of is not None and tensor._row_of[0]() is not None

    def count_writes(self, tensor: Var, states: Sequence[TensorState]) -> None:
        counts = [(each.version, each.view_info.get("_element_writes", 0)) for each in states]
        tensor._element_writes = max(writes for _, writes in counts)
        tensor._storage.version = tensor._element_writes + max(a - b for a, b in counts)

    def rebinder(self, proxy: Var) -> Any:
        """Its rows stay its rows if only elements were written."""
        return _write_elements if proxy._element_writes and not _assignments(proxy) else None

    def links(
        self, tensors: Sequence[Var], escapes: Callable[[Var], bool]
    ) -> list[ViewLink | None]:
        return [_link(each, escapes) for each in tensors]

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
