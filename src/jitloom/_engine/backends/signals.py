"""Defer the program's signal handlers to the end of a flush, since they may compute.

Python runs a handler between any two bytecodes of the main thread. One that saves a checkpoint
would start a flush in the middle of another. Ctrl-C's own handler only raises, and is deferred only
by `interrupts_deferred`.
"""

from __future__ import annotations

import os
import signal
import threading
from _signal import getsignal  # type: ignore[import-not-found]  # without the slow enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, TypeVar

T = TypeVar("T")

_SENT_TO_PROGRAMS = (
    "HUP INT QUIT ABRT USR1 USR2 PIPE ALRM TERM CHLD CONT TSTP URG XCPU VTALRM PROF WINCH IO"
)
_NUMBERS = [getattr(signal, f"SIG{name}").value for name in _SENT_TO_PROGRAMS.split()]


class Signals:
    __slots__ = (
        "_caught",
        "_handlers",
        "_is_deferring",
        "_may_interrupt",
        "_nothing_to_defer",
        "_thread",
        "finish_run",
    )

    def __init__(self) -> None:
        self.finish_run: Callable[[], object] | None = None
        """While a handler interrupts a long run: whoever computes must call this first."""
        self._thread = threading.main_thread().ident
        self._is_deferring = self._may_interrupt = False
        self._nothing_to_defer: list[Any] = []
        self._handlers: dict[int, Any] = {}
        self._caught: dict[int, Any] = {}

    def deferred(self, function: Callable[..., T], *args: Any, may_interrupt: bool = False) -> T:
        """Call `function`, and then the handlers of the signals that arrived meanwhile.

        With `may_interrupt`, they also run while a long plan is awaited, so a timeout still works.
        """
        if self._is_deferring or get_ident() != self._thread:
            return function(*args)
        try:
            handlers = list(map(getsignal, _NUMBERS))
            if handlers != self._nothing_to_defer:
                self._divert(handlers)
            self._is_deferring, self._may_interrupt = True, may_interrupt
            return function(*args)
        finally:
            self._is_deferring = False
            if self._handlers:
                self._restore()

    def interrupt(self, finish_run: Callable[[], object]) -> None:
        """Run the handlers that are due, if that is allowed. `finish_run` commits the outputs."""
        is_allowed = self._may_interrupt and self.finish_run is None
        if self._caught and is_allowed and get_ident() == self._thread:
            try:
                self.finish_run = finish_run
                _deliver(self._caught, self._handlers)
            finally:
                self.finish_run = None

    def _divert(self, handlers: list[Any]) -> None:
        found = {
            number: handler
            for number, handler in zip(_NUMBERS, handlers, strict=True)
            if callable(handler) and handler is not signal.default_int_handler
        }
        if not found:
            self._nothing_to_defer = handlers
        for number, handler in found.items():
            signal.signal(number, self._catch)
            self._handlers[number] = handler

    def _catch(self, number: int, frame: Any) -> None:
        self._caught[number] = frame

    def _restore(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            if getsignal(number) == self._catch:  # unless a handler has installed another
                signal.signal(number, handler)
        caught, self._caught = self._caught, {}
        _deliver(caught, handlers)

    def _after_fork(self) -> None:
        if self._thread != get_ident():  # the thread that was deferring is gone
            self._thread, self._is_deferring, self._caught = get_ident(), False, {}
            self._restore()


def _deliver(caught: dict[int, Any], handlers: dict[int, Any]) -> None:
    """Oldest first. The others still run if one raises."""
    for number in list(caught)[:1]:
        try:
            handlers[number](number, caught.pop(number))
        finally:
            _deliver(caught, handlers)


SIGNALS = Signals()
os.register_at_fork(after_in_child=SIGNALS._after_fork)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Defer Ctrl-C, which between two launches would leave an in-place update half made."""
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    if not callable(handler):
        yield
        return
    caught: list[tuple[Any, ...]] = []
    signal.signal(signal.SIGINT, lambda *details: caught.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
