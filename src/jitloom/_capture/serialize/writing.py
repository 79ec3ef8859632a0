"""Capture a function for every size that its specs allow, and write it down."""

from __future__ import annotations

import os
from types import MethodType
from typing import Any

from jitloom._capture.capturing import capture
from jitloom._capture.errors import ConversionError
from jitloom._capture.front_end import FrontEnd
from jitloom._capture.function import StaticFunction
from jitloom._capture.modules import unconverted
from jitloom._capture.program.numbers import BindingTime
from jitloom._capture.program.program import Program
from jitloom._capture.serialize import container
from jitloom._capture.serialize.document import Writer
from jitloom._capture.spec import InputSpec, matched, normalised, parameter_names
from jitloom._capture.tracer.policy import Experience, Policy
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.ir.dtypes import dtype_named
from jitloom._engine.ops import creation
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.tensor.handle import apply
from jitloom._engine.tensor.mode import CONTEXT

EXAMPLE_SIZES = 224, 64, 32, 12, 4, 2
"""Tried in turn for the extents that may vary, until the function's ops accept one. The largest
comes first, since an extent that shrinks to 1 on the way would be taken to be always 1."""


def save(target: Any, path: str | os.PathLike[str], input_spec: Any, front_end: FrontEnd) -> None:
    function, module, own_spec = _unwrapped(target, front_end)
    name = getattr(function, "__qualname__", type(function).__name__)
    input_spec = own_spec if input_spec is None else input_spec
    if input_spec is None:
        raise TypeError(f"save needs an input_spec, since {name} has none of its own.")
    specs = normalised("save", input_spec)
    signed = getattr(function, front_end.forward) if function is module else function
    enabled, CONTEXT.grad_enabled = CONTEXT.grad_enabled, True
    try:
        with LOCK:
            program = _captured(name, function, specs, front_end)
            writer = Writer(program, front_end, module)
            document = writer.document(specs, parameter_names(signed))
    except Uncapturable as error:
        where = f", at {error.where}" if error.where else ""
        raise ConversionError(f"{name} cannot be saved, because {error}{where}.") from None
    finally:
        CONTEXT.grad_enabled = enabled
    container.write(path, document, writer.weights.arrays)


def _unwrapped(target: Any, front_end: FrontEnd) -> tuple[Any, Any, Any]:
    """The plain function, the module that names its weights, and the specs that it was given."""
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"save takes a function or a module, but got {target!r}.")
    if isinstance(target, front_end.module):
        kind: Any = type(target)
        converted = [kind.__call__, getattr(kind, front_end.forward)]
        specs = [each.input_spec for each in converted if isinstance(each, StaticFunction)]
        module = unconverted(target)
        return module, module, next(filter(None, specs), None)
    inner = target.__func__ if isinstance(target, MethodType) else target
    spec = inner.input_spec if isinstance(inner, StaticFunction) else None
    function = target.__wrapped__ if isinstance(target, StaticFunction) else target
    owner = getattr(function, "__self__", None)
    return function, owner if isinstance(owner, front_end.module) else None, spec


def _example(spec: Any, size: int, front_end: FrontEnd) -> Any:
    if isinstance(spec, InputSpec):
        shape = tuple([size if extent is None else extent for extent in spec.shape])
        attributes = ("shape", shape), ("dtype", dtype_named(spec.dtype))
        return apply(front_end.handle, creation.full, (0,), attributes)
    if isinstance(spec, dict):
        return {key: _example(each, size, front_end) for key, each in spec.items()}
    if isinstance(spec, list | tuple):
        items = [_example(each, size, front_end) for each in spec]
        return getattr(spec, "_make", type(spec))(items)
    return spec


def _captured(name: str, function: Any, specs: list[Any], front_end: FrontEnd) -> Program:
    refusals = []
    for size in EXAMPLE_SIZES:
        args = tuple(_example(specs, size, front_end))
        declared = {id(x): spec.dynamic_axes for spec, x in matched(name, "args", specs, args)}
        for peels in (False, True):
            policy = Policy(BindingTime.BRANCHED, declared, peels=peels, is_for_saving=True)
            outcome = capture(function, args, {}, front_end, Experience(), policy)
            if outcome.program is not None:
                return outcome.program
            refusals.append(outcome)
        if not any(declared.values()):
            break
    error = Uncapturable(refusals[0].reason)
    error.where = refusals[0].where
    raise error
