"""The source of a function `replay(args, keywords)`, which begins by checking the guards."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from jitloom._capture.program.guards import GuardLine, Guards, listed

Replay: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_NAMES_IN_A_LINE = 100
_VARIABLE = re.compile(r"(?<![\w'.])(?:[nortv]\d+|values)\b")


@dataclass(frozen=True)
class GuardMiss:
    """What a replay returns if a guard fails."""

    reason: str


class ReplaySource:
    def __init__(self, guards: Guards, checks: list[GuardLine]) -> None:
        self.constant = guards.constant
        self._namespace = guards.namespace
        self._lines = ["def replay(args, keywords):"]
        self._depth = 1
        self._rest: tuple[int, str] | None = None
        misses_by_line: dict[int, GuardMiss] = {}
        with self.indented("try:"):
            for code, failure, is_test in checks:
                miss = misses_by_line[len(self._lines) + 1] = GuardMiss(failure)
                self.add(f"if not ({code}): return {self.constant(miss)}" if is_test else code)
        with self.indented("except Exception as error:"):
            self.add(f"return {self.constant(misses_by_line)}[error.__traceback__.tb_lineno]")

    def add(self, line: str) -> None:
        self._lines.append(" " * self._depth + line)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        count = len(self._lines)
        yield
        if len(self._lines) == count:
            self.add("pass")
        self._depth -= 1

    def assign(self, targets: Iterable[str], values: str) -> None:
        self.add(f"[{listed(targets)}] = {values}")

    def clear(self, names: Sequence[str]) -> None:
        for start in range(0, len(names), _NAMES_IN_A_LINE):
            self.add(" = ".join([*names[start : start + _NAMES_IN_A_LINE], "None"]))

    def call(self, function: Callable[..., Any], *args: str) -> str:
        return f"{self.constant(function)}({', '.join(args)})"

    def continue_through(self, caller: Callable[..., Any]) -> None:
        """Make the lines that follow a function `rest`, to be run by `caller(rest, *args)`."""
        self._rest = len(self._lines), self.constant(caller)

    def finish(self) -> Replay:
        namespace, lines = dict(self._namespace), self._lines
        if self._rest is not None:
            start, caller = self._rest
            before, after = (_variables(part) for part in (lines[:start], lines[start:]))
            names = listed(sorted(before & after))
            joint = f" return {caller}(rest, {names})", f"def rest({names}):"
            lines = [*lines[:start], *joint, *lines[start:]]
        exec(compile("\n".join(lines), "<to_static>", "exec"), namespace)
        replay: Replay = namespace["replay"]
        return replay


def _variables(lines: list[str]) -> set[str]:
    return set(_VARIABLE.findall("\n".join(lines)))


def guarded(guards: Guards, checks: list[GuardLine], result: object) -> Replay:
    """A replay that only makes the `checks`, and then returns `result`."""
    source = ReplaySource(guards, checks)
    source.add(f"return {guards.constant(result)}")
    return source.finish()
