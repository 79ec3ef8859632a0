"""A module's forward and backward hooks. Pickled modules hold these classes' attributes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from jitloom._engine.layers.hooks import Hook, Removable, as_arguments, check_hook, run_hooks
from jitloom._engine.layers.trees import sequence_like
from jitloom._jittor.autograd import Function
from jitloom._jittor.flags import no_grad
from jitloom._pickle_paths import stored


class _BackwardHookFunction(Function):
    """The identity, whose backward pass sends the gradients through `hooks`."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks

    def execute(self, *args: Any, **kw: Any) -> Any:
        return args

    def grad(self, *grads: Any) -> Any:
        return run_hooks(self.hooks, grads, convert=_as_gradients)


def _as_gradients(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, list | tuple) else (result,)


@stored
class BackwardHooks:
    def __init__(self) -> None:
        self.on_inputs: list[Hook] = []
        self.on_outputs: list[Hook] = []
        self.on_both: list[Hook] = []

    def execute(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not (self.on_inputs or self.on_outputs or self.on_both):
            return module.execute(*args, **keywords)
        output_grads: list[Any] = []  # this call's own, since a module may be called several times

        def with_outputs(hook: Hook, grads: tuple[Any, ...]) -> Any:
            return hook(module, grads, output_grads[0] if output_grads else None)

        def keep(grads: tuple[Any, ...]) -> None:
            output_grads[:] = [grads]

        inputs = _BackwardHookFunction(
            [*self.on_inputs, *(partial(with_outputs, h) for h in self.on_both)]
        )
        result = module.execute(*inputs(*args), **keywords)
        outputs = _BackwardHookFunction([*self.on_outputs, keep])
        if not isinstance(result, list | tuple):
            return outputs(result)[0]
        return sequence_like(result, outputs(*result))


@stored
class HookHandle(Removable):
    """`remove` takes one hook off again, as does leaving a `with` block."""

    def __init__(self, hooks: list[Hook], hook: Hook) -> None:
        check_hook(hook)
        self._hooks, self._hook = hooks, hook
        if hook not in hooks:
            hooks.append(hook)

    def remove(self) -> None:
        if self._hook in self._hooks:
            self._hooks.remove(self._hook)


@stored
class Hooks:
    is_frozen = False
    """Whether the module runs under `no_grad`."""

    def __init__(self) -> None:
        self.before: list[Hook] = []
        self.after: list[Hook] = []
        self.backward = BackwardHooks()

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        extra = (keywords,) if keywords else ()
        args = run_hooks(self.before, args, (module,), extra, as_arguments)
        if self.is_frozen:
            with no_grad():
                result = self.backward.execute(module, args, keywords)
        else:
            result = self.backward.execute(module, args, keywords)
        return run_hooks(self.after, result, (module, args), extra)
