"""Which modules are running, for tools that attribute calls to them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jitloom.torch.nn.modules import module as modules


@contextmanager
def module_stack() -> Iterator[list[str]]:
    """Gives a list that always names this thread's running modules, the outermost first.

    A name is the class of the first module that was called, and then the path within that one.
    """
    stack: list[str] = []
    names: dict[Any, str] = {}
    thread = threading.get_ident()

    def enter(module: Any, args: Any) -> None:
        if threading.get_ident() == thread:
            if module not in names:
                for path, each in module.named_modules(prefix=type(module).__name__):
                    names.setdefault(each, path)
            stack.append(names[module])

    def leave(module: Any, args: Any, output: Any) -> None:
        if threading.get_ident() == thread and stack[-1:] == [names.get(module)]:
            stack.pop()

    with (
        modules.register_module_forward_pre_hook(enter),
        modules.register_module_forward_hook(leave, always_call=True),
    ):
        yield stack
