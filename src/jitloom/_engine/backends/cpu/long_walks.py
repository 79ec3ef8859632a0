"""Finish a long walk on another thread, so that Ctrl-C reaches Python's own at once.

An interrupted walk is cancelled if it has overwritten no input yet. Otherwise it runs to its end
in the background, and whoever needs one of its results waits for that.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

from jitloom._engine.backends.memory import Memory
from jitloom._engine.backends.signals import SIGNALS

UNFINISHED, FINISHED, FAULTED, CANCELLED, NO_SCRATCH = range(5)


class Progress(ctypes.Structure):
    """The `progress_t` of runner.c."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "check",
            "value",
            "size",
            "outcome",
            "commands_begun",
            "is_resumed",
            "stop",
            "is_cancelled",
        )
    )


class _Awaited(Memory):
    """Memory that the walk in the background has yet to fill."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in ("address", "block"):
            BACKGROUND.wait()
        return object.__getattribute__(self, name)


class LongWalk:
    """`resume` enters runner.c again, and `needs` is all that the kernels touch."""

    def __init__(
        self,
        resume: Callable[[], None],
        progress: Progress,
        harmless_steps: int,
        steps: int,
        needs: object,
    ) -> None:
        self._resume, self._progress, self._needs = resume, progress, needs
        self._harmless_steps, self._steps = harmless_steps, steps
        self._may_overwrite: bool = progress.commands_begun > harmless_steps
        self._one_at_a_time = threading.Lock()
        self._arrived = threading.Event()
        self.results: list[Memory] = []

    def finish(self, commit: Callable[[], None]) -> int:
        """Gives the outcome. A signal handler that computes meanwhile has it `commit` first."""

        def finish_at_once() -> None:
            if self.finish(commit) == FINISHED:
                commit()

        for may_overwrite in (self._may_overwrite, True):
            if self._progress.outcome == UNFINISHED:
                self._may_overwrite = may_overwrite
                self._start()
                while not self._arrived.wait(0.1):
                    SIGNALS.interrupt(finish_at_once)
        return int(self._progress.outcome)

    def leave(self, results: list[Memory]) -> bool:
        """Stop waiting for it. Gives whether `results` are filled, now or later."""
        if self._progress.outcome != UNFINISHED:
            return bool(self._progress.outcome == FINISHED)
        if self._may_overwrite:
            self.results = results
        else:
            self._progress.is_cancelled = True
        for memory in self.results:
            memory.__class__ = _Awaited
        BACKGROUND.walk = self
        self._start()
        return self._may_overwrite

    def wait(self) -> None:
        # A signal that another thread receives would not end an endless wait.
        while not self._arrived.wait(0.1):
            pass

    def _start(self) -> None:
        """Go on as far as is allowed. Starting twice does no harm."""
        arrived, progress = threading.Event(), self._progress

        def go() -> None:
            with self._one_at_a_time:
                if progress.outcome == UNFINISHED:
                    progress.stop = self._steps if self._may_overwrite else self._harmless_steps
                    progress.is_resumed = True
                    self._resume()
            arrived.set()

        self._arrived = arrived
        try:
            threading.Thread(target=go, name="jitloom-walk", daemon=True).start()
        except RuntimeError:  # no thread can be had, so Ctrl-C has to wait
            go()


class _Background:
    walk: LongWalk | None = None
    """One that was interrupted, and may still be running."""

    def wait(self) -> None:
        if walk := self.walk:
            walk.wait()
            for memory in walk.results:
                memory.__class__ = Memory
            self.walk = None


BACKGROUND = _Background()
os.register_at_fork(before=BACKGROUND.wait)
