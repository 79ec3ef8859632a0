"""Registering and calling hooks. Each front end keeps the tables that its API exposes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Self, TypeAlias

Hook: TypeAlias = Callable[..., Any]


class Removable:
    """What registering a hook returns. Leaving a `with` block removes the hook too."""

    def remove(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def check_hook(hook: object) -> None:
    if not callable(hook):
        raise TypeError(f"A hook must be callable, but got a {type(hook).__name__}.")


def run_hooks(
    hooks: Iterable[Hook],
    value: Any,
    before: tuple[Any, ...] = (),
    after: tuple[Any, ...] = (),
    convert: Callable[[Any], Any] | None = None,
) -> Any:
    """Call each `hook(*before, value, *after)`. A result other than None replaces `value`."""
    for hook in tuple(hooks):  # a hook may remove itself
        result = hook(*before, value, *after)
        if result is not None:
            value = result if convert is None else convert(result)
    return value


def as_arguments(result: Any) -> tuple[Any, ...]:
    """A forward pre-hook may return a lone argument bare."""
    return result if isinstance(result, tuple) else (result,)
