"""The functions that run around a module's `execute`."""

from __future__ import annotations

from typing import Any

from jitloom.nn._backward_hooks import BackwardHooks, Hook


class HookHandle:
    """`remove` takes one hook off again, as does leaving a `with` block."""

    def __init__(self, hooks: list[Hook], hook: Hook) -> None:
        if not callable(hook):
            raise TypeError(f"A hook must be callable, but got {hook!r}.")
        self._hooks, self._hook = hooks, hook
        if hook not in hooks:
            hooks.append(hook)

    def remove(self) -> None:
        if self._hook in self._hooks:
            self._hooks.remove(self._hook)

    def __enter__(self) -> HookHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Hooks:
    def __init__(self) -> None:
        self.before: list[Hook] = []
        self.after: list[Hook] = []
        self.backward = BackwardHooks()

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        extra = (keywords,) if keywords else ()
        for hook in tuple(self.before):
            replaced = hook(module, args, *extra)
            if replaced is not None:
                args = replaced if isinstance(replaced, tuple) else (replaced,)
        result = self.backward.execute(module, args, keywords)
        for hook in tuple(self.after):
            replaced = hook(module, args, result, *extra)
            if replaced is not None:
                result = replaced
        return result
