"""`jt.numpy_code`: an op written in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.node import Shape
from jitloom._engine.ops.checks import check_shape
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.transfer import from_numpy, to_numpy
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.external import with_partials
from jitloom._engine.tensor.mode import PLACEMENT
from jitloom._engine.tensor.upkeep import compute
from jitloom._var import tensor
from jitloom._var.output_types import check_gradient_count, output_types, var_list

Body: TypeAlias = Callable[[Any, dict[str, Any]], object]


def numpy_code(
    shape: Any,
    dtype: Any,
    inputs: Sequence[Any],
    forward: Body,
    backward: Sequence[Body | None] = (),
) -> Any:
    """Call `forward(np, data)`, which fills `data["outputs"]` from `data["inputs"]`.

    Lists of shapes and dtypes give a list of Vars. `backward` has a function for each input,
    which also finds "dout", "out_index" and "f_outputs" in `data`, and fills its one output.
    """
    types, is_list = output_types("numpy_code", shape, dtype)
    tracked = [each._tracked() for each in var_list("numpy_code", "inputs", inputs)]
    check_gradient_count("numpy_code", "backward", backward, len(tracked))
    outputs = _run(forward, types, inputs=_arrays([value for value, _ in tracked]))
    partials = [None if f is None else partial(_gradient, f, n) for n, f in enumerate(backward)]
    results = with_partials("numpy_code", tensor.Var, tracked, outputs, partials)
    return results if is_list else results[0]


def _arrays(values: Sequence[Value]) -> list[NDArray[Any]]:
    with LOCK:
        compute(values)
        return [to_numpy(value) for value in values]


def _run(body: Body, types: Sequence[tuple[Shape, DType]], **data: Any) -> list[Value]:
    for shape, _ in types:
        check_shape("numpy_code", shape)
    data["outputs"] = [np.zeros(shape, dtype.numpy) for shape, dtype in types]
    body(np, data)
    results = []
    for array, (shape, dtype) in zip(data["outputs"], types, strict=True):
        if np.shape(array) != shape:  # it was replaced rather than filled
            raise ShapeError(
                f"numpy_code expects an output of shape {list(shape)}, "
                f"but was given one of {list(np.shape(array))}."
            )
        results.append(from_numpy(np.asarray(array), dtype, PLACEMENT.device))
    return results


def _gradient(
    body: Body, position: int, inputs: list[Value], outputs: list[Value], number: int, seed: Value
) -> Value:
    dout, *arrays = _arrays([seed, *inputs, *outputs])
    wanted = [(inputs[position].type.shape, inputs[position].type.dtype)]
    own, results = arrays[: len(inputs)], arrays[len(inputs) :]
    return _run(body, wanted, inputs=own, dout=dout, out_index=number, f_outputs=results)[0]
