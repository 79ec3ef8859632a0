"""`compile_custom_op` and `compile_custom_ops`: ops that are written as C++ classes."""

from __future__ import annotations

import operator
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter, Signature
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jitloom._engine.errors import DTypeError
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.tensor.external import with_partials
from jitloom._var import tensor
from jitloom._var.custom_code import after_writes, compiler_options, operands_of
from jitloom._var.dtypes import engine_dtype
from jitloom._var.output_types import var_list
from jitloom._var.recording import ints

if TYPE_CHECKING:
    from jitloom._jittor.custom.op_class import Kind
    from jitloom._var.tensor import Var

_HEADERS, _SOURCES = (".h", ".hpp"), (".cc", ".cpp")


def compile_custom_op(
    header: str, source: str, op_name: str, warp: bool = True
) -> Callable[..., Any]:
    """The op `my_name`, from the text of a class `MyNameOp`.

    With `warp`, the text is put inside `namespace jittor`.
    """
    return _function(op_name, {"header": header, "source": source}, compiler_options(), warp)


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
        setattr(ops, name, _function(name, texts, (*options, *compiler_options()), wrap=False))
    vars(module)["ops"] = ops
    return module if return_module else ops


def _function(
    name: str, texts: Mapping[str, str], options: tuple[str, ...], wrap: bool
) -> Callable[..., Any]:
    from jitloom._jittor.custom.op_class import OpClass  # noqa: PLC0415 - rarely needed
    from jitloom._jittor.custom.run import run_op  # noqa: PLC0415

    op = OpClass(name, texts, options, wrap=wrap)
    kinds = {each.name: each.kind for each in op.parameters}
    signature = Signature(
        [
            Parameter(p.name, Parameter.POSITIONAL_OR_KEYWORD, default=p.default or Parameter.empty)
            for p in op.parameters
        ]
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        inputs: list[Var] = []
        arguments = {
            key: _converted(f"{name}'s {key}", kinds[key], value, inputs)
            for key, value in signature.bind(*args, **kwargs).arguments.items()
        }
        with LOCK:
            ran = run_op(op, operands_of(inputs), arguments)
            tracked = after_writes(inputs, ran)
        results = with_partials(name, tensor.Var, tracked, ran.outputs, ())
        return results[0] if len(results) == 1 else results

    call.__name__ = call.__qualname__ = name
    vars(call)["__signature__"] = signature
    return call


def _converted(who: str, kind: Kind, value: Any, inputs: list[Var]) -> Any:
    """Vars are added to `inputs`, and stand as their positions there."""
    if kind in ("var", "vars"):
        first = len(inputs)
        inputs += var_list(who, "its value", [value] if kind == "var" else value)
        return first if kind == "var" else range(first, len(inputs))
    if kind == "ints":
        return ints(who, value)
    if kind == "name":
        with suppress(DTypeError):
            return engine_dtype(value).name
    if kind in ("name", "text"):
        if not isinstance(value, str):
            raise TypeError(f"{who} is a string, but got {value!r}.")
        return str(value)
    return float(value) if kind == "float" else operator.index(value)
