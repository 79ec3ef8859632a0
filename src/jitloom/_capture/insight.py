"""What a converted function can tell about itself."""

from __future__ import annotations

import inspect
import textwrap
from collections import deque
from typing import Any

from jitloom._capture.capturing import Outcome
from jitloom._capture.program.program import Program, listing
from jitloom._capture.replay.runner import Clock

ATTRIBUTES = (
    "trace_count",
    "fallback_count",
    "reasons",
    "code",
    "explain",
    "conversion_seconds",
    "compile_seconds",
)
_MAX_REASONS = 32


class Insight:
    """`trace_count` counts its captures, `fallback_count` the calls that ran lazily, and `reasons`
    holds the latest causes of both.
    """

    def __init__(self, function: Any) -> None:
        self._shown = shown = getattr(function, "func", function)
        """The function that the user thinks of as the converted one."""
        self.__name__: str = getattr(shown, "__name__", type(shown).__name__)
        self.__qualname__: str = getattr(shown, "__qualname__", self.__name__)
        self.__module__, self.__doc__ = shown.__module__, shown.__doc__
        self.trace_count = self.fallback_count = 0
        self.conversion_seconds = 0.0
        self.reasons: deque[str] = deque(maxlen=_MAX_REASONS)
        self._clock = Clock()
        self._latest: Program | None = None

    def __repr__(self) -> str:
        return f"to_static({self.__qualname__})"

    @property
    def compile_seconds(self) -> float:
        """The time spent planning and compiling for replays."""
        return self._clock.seconds

    @property
    def code(self) -> str:
        """The latest capture, or the function's source as long as there is none."""
        if self._latest is not None:
            return listing(self.__name__, self._latest)
        try:
            return textwrap.dedent(inspect.getsource(self._shown))
        except (OSError, TypeError):
            return f"# {self.__name__} has not been captured\n"

    def explain(self) -> str:
        summary = (
            f"{self.__qualname__}: {self.trace_count} traces, {self.fallback_count} lazy calls, "
            f"{self.conversion_seconds:.3f} s converting, {self.compile_seconds:.3f} s compiling"
        )
        return "\n  ".join([summary, *self.reasons])

    def _note_capture(self, program: Program | None, why: str) -> None:
        self.trace_count += 1
        self.reasons.append(f"traced, because {why}")
        self._latest = program

    def _note(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)

    def _cause(self, outcome: Outcome) -> str:
        code = getattr(self._shown, "__code__", None)
        start = f"{code.co_filename}:{code.co_firstlineno}" if code else "the call"
        return f"{outcome.reason}, at {outcome.where or start}"
