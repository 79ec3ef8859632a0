"""Write a model as an ONNX file, with its weights inside it or beside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jitloom._engine.atomic_file import replacing
from jitloom._engine.errors import JitloomError
from jitloom._interop.exported_model import ExportedModel
from jitloom._version import __version__

try:
    import onnx.printer
except ImportError as error:
    raise JitloomError(
        "ONNX needs the onnx package.", hint="pip install 'jitloom[onnx]'"
    ) from error

from onnx import helper, numpy_helper

from jitloom._interop.onnx.graph import Graph, Operation, Scope, Value, element_type
from jitloom._interop.onnx.program import build

OPSETS = range(11, onnx.defs.onnx_opset_version() + 1)
DEFAULT_OPSET = 20
MAX_BYTES = (1 << 31) - (1 << 26)
"""Of weights in one file. Protobuf's limit is 2 GiB, of which the nodes need some."""
MIN_EXTERNAL_BYTES = 1024
"""Shape inference reads smaller constants, so they stay in the file."""
_ALIGNMENT = 1 << 16


def write(
    model: ExportedModel, path: Path, *, opset: int | None = None, external_data: bool | None = None
) -> None:
    OnnxModel(model, opset).save(path, external_data)


class OnnxModel:
    def __init__(
        self,
        model: ExportedModel,
        opset: int | None,
        output_axes: Mapping[str, Mapping[int, str]] = {},
    ) -> None:
        """`output_axes` has names for the dynamic extents of outputs."""
        opset = DEFAULT_OPSET if opset is None else opset
        if opset not in OPSETS:
            raise ValueError(
                f"export writes opsets {OPSETS[0]} to {OPSETS[-1]}, but got {opset!r}."
            )
        self._name, self._graph = model.name, build(model, opset)
        for output in self._graph.main.outputs:
            names, rank = output_axes.get(output.name, {}), len(output.dims)
            output.dims = tuple(
                [
                    x if isinstance(x, int) else names.get(n, names.get(n - rank, x))
                    for n, x in enumerate(output.dims)
                ]
            )
        _fold_transposes(self._graph)
        reads = (x for each in self._graph.main.live() for x in each.reads())
        self._initializers = {x: x.array for x in reads if x.array is not None}
        self._is_large = sum(each.nbytes for each in self._initializers.values()) > MAX_BYTES

    def save(self, path: Path, external_data: bool | None = None) -> None:
        """By default the weights go beside the file only if they do not fit into it."""
        with replacing(path) as file, ExitStack() as stack:
            data = None
            if self._is_large if external_data is None else external_data:
                beside = path.with_name(f"{path.name}.data")
                data = beside.name, stack.enter_context(replacing(beside))
            file.write(self.proto(data).SerializeToString())
            file.flush()

    def listing(self) -> str:
        return str(onnx.printer.to_text(_graph_proto(self._graph.main, self._name, self._graph)))

    def proto(self, data: tuple[str, BinaryIO] | None = None) -> onnx.ModelProto:
        """`data` is the name of the file for the weights, and that file."""
        if self._is_large and data is None:
            raise ValueError(f"The weights of {self._name} pass 2 GB, so they need external data.")
        g = self._graph
        opsets = [helper.make_opsetid("", g.opset)]
        model = helper.make_model(
            _graph_proto(g.main, self._name, g),
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="jitloom",
            producer_version=__version__,
        )
        for value, array in self._initializers.items():
            tensor = model.graph.initializer.add()
            if data is None or array.nbytes < MIN_EXTERNAL_BYTES:
                tensor.CopyFrom(numpy_helper.from_array(array, value.name))
            else:
                _write_external(tensor, value, np.ascontiguousarray(array), *data)
        return model


def _write_external(
    tensor: onnx.TensorProto, value: Value, array: Any, name: str, file: BinaryIO
) -> None:
    file.write(
        bytes(-file.tell() % _ALIGNMENT if array.nbytes > 16 * _ALIGNMENT else -file.tell() % 64)
    )
    tensor.name, tensor.data_type = value.name, element_type(value.dtype)
    tensor.dims.extend(array.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, entry in (("location", name), ("offset", file.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(entry))
    file.write(array.reshape(-1).view(np.uint8))


def _fold_transposes(g: Graph) -> None:
    """A weight that is only read transposed is stored so, which is where quantisers look for it."""
    live = g.main.live()
    reads = Counter(x for each in live for x in each.reads())
    for each in live:
        weight = each.inputs[0] if each.op == "Transpose" else None
        if weight is not None and weight.array is not None and reads[weight] == 1:
            (result,) = each.outputs
            result.name = g.free_name(f"{weight.name}.T")
            result.array = weight.array.transpose(each.attributes["perm"])
            g.main.operations.remove(each)


def _graph_proto(scope: Scope, name: str, g: Graph) -> onnx.GraphProto:
    live, is_main = scope.live(), scope is g.main
    # Of a loop's inputs, only the step and the condition keep their shapes.
    inputs = [x.info(x.dims if is_main or n < 2 else None) for n, x in enumerate(scope.inputs)]
    outputs = [x.info(x.dims if is_main else None) for x in scope.outputs]
    shapes = [x.info(g.declared[x]) for each in live for x in each.outputs if x in g.declared]
    nodes = [_node_proto(each, g) for each in live]
    return helper.make_graph(nodes, name, inputs, outputs, value_info=shapes)


def _node_proto(operation: Operation, g: Graph) -> onnx.NodeProto:
    attributes = {
        key: _graph_proto(x, f"{operation.name}_{key}", g) if isinstance(x, Scope) else x
        for key, x in operation.attributes.items()
    }
    inputs = ["" if each is None else each.name for each in operation.inputs]
    outputs = [each.name for each in operation.outputs]
    return helper.make_node(
        operation.op, inputs, outputs, operation.name, operation.origin, **attributes
    )
