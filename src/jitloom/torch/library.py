"""Ops that a library defines in Python and then calls through `torch.ops`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jitloom.torch._compat.absent import publish_module
from jitloom.torch.autograd import Function
from jitloom.torch.ops import DEFINED


class CustomOpDef:
    """It is recorded as the ops that it calls, and has only the gradient that it is given."""

    def __init__(self, name: str, fn: Callable[..., Any]) -> None:
        self.default, self._signature = self, inspect.signature(fn)
        members = {"forward": staticmethod(fn), "setup_context": lambda ctx, inputs, output: None}
        self._function: Any = type(name, (Function,), members)
        functools.update_wrapper(self, fn)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        given = self._signature.bind(*args, **keywords)
        given.apply_defaults()
        return self._function.apply(*given.args, **given.kwargs)

    def register_fake(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Shapes come from recording the op itself, so `fn` is never needed."""
        return fn

    def register_autograd(self, backward: Callable[..., Any], *, setup_context: Any = None) -> None:
        self._function.backward = staticmethod(backward)
        if setup_context is not None:
            self._function.setup_context = staticmethod(setup_context)


def custom_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    mutates_args: Any,
    device_types: Any = None,
    schema: str | None = None,
) -> Any:
    """Define "namespace::name". Recording the op infers all that the keywords declare."""
    if name.count("::") != 1:
        raise ValueError(f'An op\'s name is "namespace::name", but got {name!r}.')

    def define(function: Callable[..., Any]) -> CustomOpDef:
        DEFINED[name] = op = CustomOpDef(name, function)
        return op

    return define if fn is None else define(fn)


def _found(op: str | CustomOpDef) -> Any:
    if isinstance(op, str) and op not in DEFINED:
        raise RuntimeError(f"The op {op!r} has not been defined by custom_op.")
    return DEFINED[op] if isinstance(op, str) else op


def register_fake(op: str | CustomOpDef, func: Callable[..., Any] | None = None, /) -> Any:
    return _found(op).register_fake if func is None else _found(op).register_fake(func)


def register_autograd(
    op: str | CustomOpDef, backward: Callable[..., Any], /, *, setup_context: Any = None
) -> None:
    _found(op).register_autograd(backward, setup_context=setup_context)


publish_module(globals())
