"""Ops that users write: `numpy_code`, `code` in C++ or CUDA, and C++ op classes.

`custom/` compiles the C++, and is imported on first use.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.node import Shape
from jitloom._engine.ops.checks import check_shape
from jitloom._engine.purity import impure
from jitloom._engine.runtime.value import Value, from_numpy, to_numpy
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import compute
from jitloom._engine.tensor.function import with_partials
from jitloom._jittor.arguments import check_type, engine_dtype, ints
from jitloom._jittor.flags import compiler_options, flags
from jitloom._jittor.var import Var, as_var

OutputType: TypeAlias = tuple[Shape, DType]
Body: TypeAlias = Callable[[Any, dict[str, Any]], object]
_HEADERS, _SOURCES = (".h", ".hpp"), (".cc", ".cpp")


def _output_types(who: str, shapes: Any, dtypes: Any) -> tuple[list[OutputType], bool]:
    """From one shape and dtype, or from a list of each; and whether they were lists."""
    is_list = isinstance(dtypes, list | tuple)
    shapes, dtypes = (list(shapes), list(dtypes)) if is_list else ([shapes], [dtypes])
    if len(shapes) != len(dtypes) or not shapes:
        raise ShapeError(
            f"{who} needs a shape and a dtype for each of one or more outputs, "
            f"but got {len(shapes)} and {len(dtypes)}."
        )
    pairs = zip(shapes, dtypes, strict=True)
    return [(ints(who, shape) or (1,), engine_dtype(dtype)) for shape, dtype in pairs], is_list


def var_list(who: str, name: str, given: Any) -> list[Any]:
    if not isinstance(given, Sequence):
        raise TypeError(f"{who} takes {name} as a list of Vars, not a {type(given).__name__}.")
    for each in given:
        if not isinstance(each, TensorBase if name == "outputs" else TensorBase | np.ndarray):
            raise TypeError(f"{who} takes Vars as {name}, but got a {type(each).__name__}.")
    return [as_var(each) for each in given]


def _check_gradient_count(who: str, name: str, rules: Any, inputs: int) -> None:
    if not isinstance(rules, list | tuple):
        raise TypeError(f"{who} takes {name} as a list, with one entry for each input.")
    if len(rules) > inputs:
        raise ValueError(f"{who} got {len(rules)} entries in {name} for {inputs} inputs.")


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
    types, is_list = _output_types("numpy_code", shape, dtype)
    tracked = [each._tracked() for each in var_list("numpy_code", "inputs", inputs)]
    _check_gradient_count("numpy_code", "backward", backward, len(tracked))
    outputs = _run_numpy(forward, types, inputs=_arrays([value for value, _ in tracked]))
    partials = [
        None if f is None else partial(_numpy_gradient, f, n) for n, f in enumerate(backward)
    ]
    results = with_partials("numpy_code", Var, tracked, outputs, partials)
    return results if is_list else results[0]


def _arrays(values: Sequence[Value]) -> list[NDArray[Any]]:
    with LOCK:
        compute(values)
        return [to_numpy(value) for value in values]


def _run_numpy(body: Body, types: Sequence[OutputType], **data: Any) -> list[Value]:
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


def _numpy_gradient(
    body: Body, position: int, inputs: list[Value], outputs: list[Value], number: int, seed: Value
) -> Value:
    dout, *arrays = _arrays([seed, *inputs, *outputs])
    wanted = [(inputs[position].type.shape, inputs[position].type.dtype)]
    own, results = arrays[: len(inputs)], arrays[len(inputs) :]
    return _run_numpy(body, wanted, inputs=own, dout=dout, out_index=number, f_outputs=results)[0]


@overload
def code(
    shape: Any,
    dtype: Any,
    inputs: Sequence[Var] = (),
    cpu_src: str = "",
    cpu_grad_src: Sequence[str] = (),
    cpu_header: str = "",
    cuda_src: str = "",
    cuda_grad_src: Sequence[str] = (),
    cuda_header: str = "",
    data: Mapping[str, float] | None = None,
) -> Any: ...
@overload
def code(
    inputs: Sequence[Var] = (),
    outputs: Sequence[Var] = (),
    cpu_src: str = "",
    cpu_grad_src: Sequence[str] = (),
    cpu_header: str = "",
    cuda_src: str = "",
    cuda_grad_src: Sequence[str] = (),
    cuda_header: str = "",
    data: Mapping[str, float] | None = None,
) -> list[Var]: ...
@overload
def code(*, shapes: Sequence[Any], dtypes: Sequence[Any], **kwargs: Any) -> list[Var]: ...
@impure
def code(*args: Any, **kwargs: Any) -> Any:
    """An op whose body is C++, or CUDA. It is compiled at the call, and runs inside a plan.

    `code(shape, dtype, inputs, ...)` returns a Var, and `code(shapes, dtypes, inputs, ...)` a
    list. `code(inputs, outputs, ...)` starts from the elements of `outputs`, points these Vars at
    the results and returns them. The other arguments are `cpu_src`, `cpu_grad_src`, `cpu_header`,
    `cuda_src`, `cuda_grad_src`, `cuda_header` and `data`.
    """
    second = args[1] if len(args) > 1 and isinstance(args[1], list | tuple) else ()
    if "outputs" in kwargs or any(isinstance(each, TensorBase) for each in second):
        return _into_outputs(*args, **kwargs)
    renamed = {"shapes": "shape", "dtypes": "dtype"}
    return _into_new(*args, **{renamed.get(name, name): value for name, value in kwargs.items()})


def _into_new(shape: Any, dtype: Any, inputs: Sequence[Var] = (), *args: Any, **kwargs: Any) -> Any:
    types, is_list = _output_types("code", shape, dtype)
    for extents, _ in types:
        if min(extents[1:], default=0) < 0:
            raise ShapeError(
                f"code got shape {list(extents)}; only its first extent may be negative."
            )
    results = _run_code(var_list("code", "inputs", inputs), types, [], *args, **kwargs)
    return results if is_list else results[0]


def _into_outputs(
    inputs: Sequence[Var] = (), outputs: Sequence[Var] = (), *args: Any, **kwargs: Any
) -> list[Var]:
    targets = var_list("code", "outputs", outputs)
    if not targets:
        raise ValueError("code needs at least one output.")
    results = _run_code(var_list("code", "inputs", inputs), [], targets, *args, **kwargs)
    for target, result in zip(targets, results, strict=True):
        target._assign(result, keep_grad_fn=result._grad_fn.step is not None)
    return targets


def _run_code(
    inputs: list[Var],
    new_outputs: Sequence[OutputType],
    given_outputs: list[Var],
    /,
    cpu_src: str = "",
    cpu_grad_src: Sequence[str] = (),
    cpu_header: str = "",
    cuda_src: str = "",
    cuda_grad_src: Sequence[str] = (),
    cuda_header: str = "",
    data: Mapping[str, float] | None = None,
) -> list[Var]:
    from jitloom._jittor.custom.external import Sources  # noqa: PLC0415
    from jitloom._jittor.custom.run import record_code  # noqa: PLC0415

    _check_gradient_count("code", "cpu_grad_src", cpu_grad_src, len(inputs))
    _check_gradient_count("code", "cuda_grad_src", cuda_grad_src, len(inputs))
    for text in (cpu_src, cpu_header, cuda_src, cuda_header, *cpu_grad_src, *cuda_grad_src):
        check_type("code", text, str, "its sources as strings")
    if not (cpu_src or cuda_src):
        raise ValueError("code needs cpu_src or cuda_src.")
    own = [vars(each).get("_compile_options", {}) for each in (*inputs, *given_outputs)]
    numbers = _numbers(data or {})
    sources = Sources(
        (cpu_src, cuda_src),
        (cpu_header, cuda_header),
        tuple(zip_longest(cpu_grad_src, cuda_grad_src, fillvalue="")),
        (compiler_options(*own), compiler_options(*own, for_cuda=True)),
        tuple(numbers),
        bool(flags.use_cuda),
    )
    bounded = [bool(shape[0] < 0) for shape, _ in new_outputs] + [False] * len(given_outputs)
    new = [((abs(shape[0]), *shape[1:]), dtype) for shape, dtype in new_outputs]
    return record_code(sources, list(numbers.values()), inputs, new, given_outputs, bounded)


def _numbers(data: Mapping[str, float]) -> dict[str, float]:
    for key, value in data.items():
        if not isinstance(key, str) or not isinstance(value, Real):
            raise TypeError(f"code takes data as names and numbers, but got {key!r}: {value!r}.")
    return {key: float(value) for key, value in data.items()}


def compile_custom_op(
    header: str, source: str, op_name: str, warp: bool = True
) -> Callable[..., Any]:
    """The op `my_name`, from the text of a class `MyNameOp`.

    With `warp`, the text is put inside `namespace jittor`.
    """
    return _op_function(op_name, {"header": header, "source": source}, compiler_options(), warp)


def compile_custom_ops(
    filenames: Sequence[str | os.PathLike[str]],
    extra_flags: str = "",
    return_module: bool = False,
    dlopen_flags: int | None = None,
    gen_name_: str = "",
) -> ModuleType:
    """A module with the op `my_name` for each pair of files my_name_op.h and my_name_op.cc.

    Other sources are linked in. With `return_module`, the ops are under the result's `ops`.
    """
    if dlopen_flags is not None and dlopen_flags & os.RTLD_GLOBAL:
        raise ValueError("compile_custom_ops loads each op privately, never with RTLD_GLOBAL.")
    paths = [Path(name).resolve(strict=True) for name in filenames]
    for path in paths:
        if path.suffix not in _HEADERS + _SOURCES:
            raise ValueError(f"compile_custom_ops takes C++ headers and sources, not {path}.")
    options = [*shlex.split(extra_flags), *dict.fromkeys(f"-I{path.parent}" for path in paths)]
    options += [str(p) for p in paths if p.suffix in _SOURCES and not p.stem.endswith("_op")]
    stems = dict.fromkeys(path.stem for path in paths if path.stem.endswith("_op"))
    if not stems:
        raise ValueError("compile_custom_ops found no file with a name like my_name_op.cc.")
    module, ops = ModuleType(gen_name_ or "custom_ops"), ModuleType("ops")
    for stem in stems:
        own = sorted((p for p in paths if p.stem == stem), key=lambda p: p.suffix in _SOURCES)
        texts = {str(path): path.read_text("utf-8") for path in own}
        name = stem.removesuffix("_op")
        setattr(ops, name, _op_function(name, texts, (*options, *compiler_options()), False, ops))
    vars(module)["ops"] = ops
    return module if return_module else ops


def _op_function(
    name: str,
    texts: Mapping[str, str],
    options: tuple[str, ...],
    wrap: bool,
    siblings: object = None,
) -> Callable[..., Any]:
    from jitloom._jittor.custom.op_class import OpClass  # noqa: PLC0415
    from jitloom._jittor.custom.op_function import op_function  # noqa: PLC0415

    return op_function(OpClass(name, texts, options, wrap=wrap), siblings)
