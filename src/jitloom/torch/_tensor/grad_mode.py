"""Turning the recording of gradients on and off."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from jitloom._engine.purity import impure
from jitloom._engine.tensor.context import CONTEXT

F = TypeVar("F", bound=Callable[..., Any])


class Mode:
    """A context manager, or a decorator of functions and generators.

    Nothing is recorded in inference mode, which only `inference_mode(False)` ends.
    """

    def __init__(self, enabled: bool, *, inference: bool | None = None) -> None:
        self._settings = enabled, inference
        self._outer: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._outer.append((CONTEXT.grad_enabled, CONTEXT.inference))
        enabled, inference = self._settings
        if inference is not None:
            CONTEXT.inference = inference
        CONTEXT.grad_enabled = enabled and not CONTEXT.inference

    def __exit__(self, *error: object) -> None:
        CONTEXT.grad_enabled, CONTEXT.inference = self._outer.pop()

    def _fresh(self) -> Mode:
        return Mode(self._settings[0], inference=self._settings[1])

    def __call__(self, function: F) -> F:
        def call(*args: Any, **keywords: Any) -> Any:
            with self._fresh():
                return function(*args, **keywords)

        def generate(*args: Any, **keywords: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **keywords)
            resume, given = generator.send, None
            while True:
                try:
                    with self._fresh():
                        item = resume(given)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, given = generator.send, (yield item)
                except BaseException as error:
                    resume, given = generator.throw, error

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return functools.wraps(function)(wrapper)  # type: ignore[return-value]


class _BareDecorator(Mode):
    """May also decorate without being called first."""

    def __new__(cls, function: Any = None, **keywords: Any) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)


class no_grad(_BareDecorator):  # noqa: N801
    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_BareDecorator):  # noqa: N801
    def __init__(self) -> None:
        super().__init__(True)


class inference_mode(_BareDecorator):  # noqa: N801
    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode, inference=mode)


class set_grad_enabled(Mode):  # noqa: N801
    """Takes effect as soon as it is made, so a plain call works too."""

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"set_grad_enabled takes True or False, but got {mode!r}.")
        super().__init__(mode)
        super().__enter__()

    def __enter__(self) -> None:
        if not self._outer:
            super().__enter__()

    def __call__(self, function: F) -> F:
        if self._outer:
            self.__exit__()
        return super().__call__(function)


@impure
def is_grad_enabled() -> bool:
    return CONTEXT.grad_enabled


@impure
def is_inference_mode_enabled() -> bool:
    return CONTEXT.inference
