"""Registering hooks, and the handle that removes one."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

from jitloom._engine.layers.hooks import Removable, check_hook

__all__ = ["RemovableHandle"]


class RemovableHandle(Removable):
    """Takes a hook out of the dictionaries that it was put in under `id`."""

    _ids = count()

    def __init__(self, hooks_dict: dict[int, Any], *, extra_dict: Any = ()) -> None:
        extras = [extra_dict] if isinstance(extra_dict, dict) else extra_dict or ()
        self.id, self._tables = next(self._ids), [hooks_dict, *extras]
        while self.id in hooks_dict:  # a table that was unpickled has another process's ids
            self.id = next(self._ids)

    def remove(self) -> None:
        for table in self._tables:
            table.pop(self.id, None)


def add_hook(
    hooks: Any, hook: Any, prepend: bool = False, marks: Sequence[dict[int, bool]] = ()
) -> RemovableHandle:
    """Each of `marks` is a table of the hooks that have some option."""
    check_hook(hook)
    handle = RemovableHandle(hooks, extra_dict=marks)
    hooks[handle.id] = hook
    for table in marks:
        table[handle.id] = True
    if prepend:
        hooks.move_to_end(handle.id, last=False)
    return handle
