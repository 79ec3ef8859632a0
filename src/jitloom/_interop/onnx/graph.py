"""The builder of an ONNX graph. It merges equal nodes, and hides how opsets differ."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from jitloom._engine.ir.dtypes import BOOL, INT64, DType, Scalar, dtype_named

Size: TypeAlias = "Value | int"
"""An int, or a 0-d int64."""
Dims: TypeAlias = tuple[int | str | None, ...]


class UnsupportedError(Exception):
    """Its text says what ONNX lacks."""


@dataclass(eq=False)
class Value:
    name: str
    dtype: DType
    dims: Dims = ()
    """Known for a program's variables only."""
    array: NDArray[Any] | None = None
    """Of an initializer."""

    def info(self, dims: Dims | None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, element_type(self.dtype), dims)


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype.numpy))


@dataclass(eq=False)
class Operation:
    op: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attributes: dict[str, Any]
    name: str
    origin: str

    def reads(self) -> Iterator[Value]:
        yield from filter(None, self.inputs)
        for each in self.attributes.values():
            if isinstance(each, Scope):
                yield from (x for inner in each.live() for x in inner.reads())


@dataclass(eq=False)
class Scope:
    """The main graph, a branch or a loop's body."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)

    def live(self) -> list[Operation]:
        needed, kept = set(self.outputs), []
        for each in reversed(self.operations):
            if not needed.isdisjoint(each.outputs):
                needed.update(each.reads())
                kept.append(each)
        return kept[::-1]


_AXES_BECAME_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}


class Graph:
    def __init__(self, opset: int, reserved: Iterable[str]) -> None:
        self.opset = opset
        self.main = self._scope = Scope()
        self.declared: dict[Value, Dims] = {}
        """Shapes that a runtime could not infer, and needs for its own fusions."""
        self.origin = ""
        """The user's line, for the nodes that are added next."""
        self._names, self._serial = set(reserved), count()
        self._known: ChainMap[Hashable, Any] = ChainMap()
        self._constants: dict[Hashable, Value] = {}

    @property
    def is_in_main(self) -> bool:
        return self._scope is self.main

    def free_name(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            name = f"{wanted}_{next(self._serial)}"
        self._names.add(name)
        return name

    def value(self, dtype: DType, dims: Dims = (), name: str = "value") -> Value:
        return Value(self.free_name(name), dtype, dims)

    def initializer(self, array: NDArray[Any], name: str) -> Value:
        return Value(self.free_name(name), dtype_named(array.dtype.name), array.shape, array)

    def constant(self, content: Any, dtype: DType = INT64) -> Value:
        is_scalar = isinstance(content, int | float)
        array = np.array(dtype.convert(content) if is_scalar else content, dtype.numpy)
        if (key := (dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = self.initializer(array, "constant")
        return self._constants[key]

    def operand(self, x: Value | Scalar, dtype: DType = INT64) -> Value:
        return self.cast(x, dtype) if isinstance(x, Value) else self.constant(x, dtype)

    def op(self, op: str, *inputs: Value | None, dtype: Any = None, **attributes: Any) -> Value:
        """Its only output, which by default has the dtype of its first input."""
        return self.ops(op, inputs, [dtype or next(filter(None, inputs)).dtype], **attributes)[0]

    def ops(
        self,
        op: str,
        inputs: Sequence[Value | None],
        dtypes: Sequence[DType],
        *,
        name: str = "",
        **attributes: Any,
    ) -> list[Value]:
        described = [(k, id(x) if isinstance(x, Scope) else repr(x)) for k, x in attributes.items()]
        if (key := (op, *inputs, *dtypes, *described)) not in self._known:
            self._check(op, inputs, attributes)
            outputs = [self.value(dtype, name=op.lower()) for dtype in dtypes]
            name = self.free_name(name or op)
            self._scope.operations.append(
                Operation(op, inputs, outputs, attributes, name, self.origin)
            )
            self._known[key] = outputs
        return list(self._known[key])

    def _check(self, op: str, inputs: Sequence[Value | None], attributes: Iterable[str]) -> None:
        def is_valid(opset: int) -> bool:
            if not onnx.defs.has(op, opset):
                return False
            schema = onnx.defs.get_schema(op, opset)
            pairs = [(x, formal) for x, formal in zip(inputs, schema.inputs, strict=False) if x]
            fits = all(f"tensor({_type_name(x.dtype)})" in formal.types for x, formal in pairs)
            return fits and set(attributes) <= set(schema.attributes)

        if not is_valid(self.opset):
            later = filter(is_valid, range(self.opset, onnx.defs.onnx_opset_version() + 1))
            what = f"{op} of {next(filter(None, inputs)).dtype}"
            if first := next(later, None):
                raise UnsupportedError(f"this {what} needs opset {first}, not {self.opset}")
            raise UnsupportedError(f"ONNX has no {what}")

    @contextmanager
    def subgraph(self) -> Iterator[Scope]:
        outer = self._scope, self._known
        self._scope, self._known = Scope(), self._known.new_child()
        try:
            yield self._scope
        finally:
            self._scope, self._known = outer

    def add_output(self, scope: Scope, x: Value, name: str = "") -> None:
        """Each is a node of its own in that scope, as ONNX requires."""
        output = Value(name or self.free_name("result"), x.dtype, x.dims)
        scope.operations.append(
            Operation("Identity", [x], [output], {}, self.free_name("Identity"), "")
        )
        scope.outputs.append(output)

    # Ops that every part of the exporter needs

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype is dtype:
            return x
        if x.array is not None and not x.array.shape:
            return self.constant(x.array.item(), dtype)
        cast = self.op("Cast", x, dtype=dtype, to=element_type(dtype))
        cast.dims = x.dims
        return cast

    def negated(self, x: Value) -> Value:
        if ("negation", x) not in self._known:
            self._known["negation", x] = result = self.op("Not", x)
            self._known["negation", result] = x
        found: Value = self._known["negation", x]
        return found

    def over_axes(self, op: str, x: Value, axes: Iterable[int], **attributes: Any) -> Value:
        if not (listed := list(axes)):
            return x
        if self.opset < _AXES_BECAME_INPUT.get(op, 18):
            return self.op(op, x, axes=listed, **attributes)
        return self.op(op, x, self.constant(listed), **attributes)

    def vector(self, sizes: Sequence[Size]) -> Value:
        if all(isinstance(each, int) for each in sizes):
            return self.constant(list(sizes))
        parts = [
            self.constant([x]) if isinstance(x, int) else self.over_axes("Unsqueeze", x, [0])
            for x in sizes
        ]
        return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def extent(self, x: Value, axis: int) -> Value:
        return self.op("Gather", self.op("Shape", x, dtype=INT64), self.constant(axis))

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        literal_zeros = {"allowzero": 1} if self.opset >= 14 or 0 in shape else {}
        is_plain = all(isinstance(each, int) and each for each in shape)
        return self.op("Reshape", x, self.vector(shape), **({} if is_plain else literal_zeros))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        return self.op("Expand", x, self.vector(shape))

    def arange(self, stop: Size) -> Value:
        return self.op("Range", self.constant(0), self.operand(stop), self.constant(1))

    def slice(self, x: Value, axis: int, start: Size, stop: Size, step: Size = 1) -> Value:
        return self.op("Slice", x, *[self.vector([each]) for each in (start, stop, axis, step)])

    def zero_unless(self, has_failed: Value, message: str) -> Value:
        """ONNX has no assertion, but a runtime refuses an index out of range and names the node."""
        assert has_failed.dtype is BOOL
        inputs = self.constant([0]), self.cast(has_failed, INT64)
        return self.ops("Gather", inputs, [INT64], name=message)[0]


def _type_name(dtype: DType) -> str:
    return str(onnx.TensorProto.DataType.Name(element_type(dtype))).lower()
