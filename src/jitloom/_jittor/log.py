"""`jt.LOG`: messages for stderr or a file, which can also be captured."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeAlias

from jitloom._engine.backends.settings import KernelTiming
from jitloom._engine.errors import JitloomError
from jitloom.insight._profile import observe_kernels

Message: TypeAlias = dict[str, str]
"""Has the keys "msg", "level", "verbose", "name" (the caller's file), "lineno" and "pid"."""


class Log:
    """Each method joins its arguments with spaces, as `print` does."""

    def __init__(self) -> None:
        self.silent = 0
        self.file = ""
        self._verbosity = 0
        self._by_file: dict[str, int] = {}
        self._captures: dict[object, list[Message]] = {}
        self._unread: list[Message] = []

    @property
    def verbosity(self) -> int:
        """From 1 up, each kernel that runs is logged too."""
        return self._verbosity

    @verbosity.setter
    def verbosity(self, level: int) -> None:
        observe_kernels(self._log_kernels, level >= 1)
        self._verbosity = level

    @property
    def verbosity_by_file(self) -> str:
        return ",".join(f"{prefix}={level}" for prefix, level in self._by_file.items())

    @verbosity_by_file.setter
    def verbosity_by_file(self, text: str) -> None:
        pairs = [item.split("=") for item in text.split(",") if item.strip()]
        try:
            self._by_file = {prefix.strip(): int(level) for prefix, level in pairs}
        except ValueError:
            raise ValueError(f'log_vprefix looks like "a=1,b=10", but got {text!r}.') from None

    def i(self, *msg: object) -> None:
        self._log("i", 0, msg)

    def w(self, *msg: object) -> None:
        self._log("w", 0, msg)

    def e(self, *msg: object) -> None:
        self._log("e", 0, msg)

    def f(self, *msg: object) -> NoReturn:
        """Raise the message."""
        raise JitloomError(" ".join(map(str, msg)))

    def v(self, *msg: object) -> None:
        """Log if `flags.log_v` is at least 1."""
        self._log("i", 1, msg)

    def vv(self, *msg: object) -> None:
        self._log("i", 10, msg)

    def vvv(self, *msg: object) -> None:
        self._log("i", 100, msg)

    def vvvv(self, *msg: object) -> None:
        self._log("i", 1000, msg)

    def log_capture_start(self) -> None:
        self._captures[self] = self._unread

    def log_capture_stop(self) -> None:
        self._captures.pop(self, None)

    def log_capture_read(self) -> list[Message]:
        """The messages that were captured since the last read."""
        messages = self._unread[:]
        del self._unread[: len(messages)]
        return messages

    @contextmanager
    def capturing(self) -> Iterator[list[Message]]:
        token = object()
        self._captures[token] = []
        try:
            yield self._captures[token]
        finally:
            del self._captures[token]

    def _log_kernels(self, timings: list[KernelTiming]) -> None:
        for timing in timings:
            self.v(f"Ran {timing.name} in {timing.nanoseconds} ns")

    def _log(self, level: str, verbose: int, parts: tuple[object, ...]) -> None:
        caller = sys._getframe(2)
        name, line = Path(caller.f_code.co_filename).name, str(caller.f_lineno)
        own = [limit for prefix, limit in self._by_file.items() if name.startswith(prefix)]
        if verbose > max(own[-1] if own else self._verbosity, 0):
            return
        text = " ".join(map(str, parts))
        message = {"msg": text, "level": level, "verbose": str(verbose), "name": name}
        for capture in list(self._captures.values()):
            capture.append({**message, "lineno": line, "pid": str(os.getpid())})
        if level == "e" or not self.silent:
            self._write(f"[{level} {time.strftime('%m%d %H:%M:%S')} {name}:{line}] {text}")

    def _write(self, line: str) -> None:
        if self.file:
            with Path(self.file).open("a", encoding="utf-8") as file:
                print(line, file=file)
        else:
            print(line, file=sys.stderr)


LOG = Log()
"""Writes messages to stderr, or to `flags.log_file`."""
