"""The functions that see the gradients on their way through a module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jitloom._var.function import Function

Hook = Callable[..., Any]


class _Watched(Function):
    """Passes its arguments on, and their gradients back through `hooks`."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks

    def execute(self, *args: Any, **kw: Any) -> Any:
        return args

    def grad(self, *grads: Any) -> Any:
        for hook in self.hooks:
            replaced = hook(grads)
            if replaced is not None:
                grads = tuple(replaced) if isinstance(replaced, list | tuple) else (replaced,)
        return grads


class BackwardHooks:
    def __init__(self) -> None:
        self.on_inputs: list[Hook] = []
        self.on_outputs: list[Hook] = []
        self.on_both: list[Hook] = []

    def execute(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not (self.on_inputs or self.on_outputs or self.on_both):
            return module.execute(*args, **keywords)
        arrived: list[Any] = []  # this call's own, since a module may be called several times

        def with_outputs(hook: Hook, grads: tuple[Any, ...]) -> Any:
            return hook(module, grads, arrived[0] if arrived else None)

        def keep(grads: tuple[Any, ...]) -> None:
            arrived[:] = [grads]

        entering = _Watched([*self.on_inputs, *(partial(with_outputs, h) for h in self.on_both)])
        result = module.execute(*entering(*args), **keywords)
        leaving = _Watched([*self.on_outputs, keep])
        if not isinstance(result, list | tuple):
            return leaving(result)[0]
        return getattr(result, "_make", type(result))(leaving(*result))
