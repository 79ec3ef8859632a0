"""The functions that run around a module's `execute`."""

from __future__ import annotations

from typing import Any

from jitloom._engine.layers.hooks import Hook, Removable, as_arguments, check_hook, run_hooks
from jitloom.nn._backward_hooks import BackwardHooks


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


class Hooks:
    def __init__(self) -> None:
        self.before: list[Hook] = []
        self.after: list[Hook] = []
        self.backward = BackwardHooks()

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        extra = (keywords,) if keywords else ()
        args = run_hooks(self.before, args, (module,), extra, as_arguments)
        result = self.backward.execute(module, args, keywords)
        return run_hooks(self.after, result, (module, args), extra)
