"""The patterns of `match`."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jitloom._capture.interpreter import assignments, attributes, containers, expressions, operators
from jitloom._capture.interpreter.frames import Frame
from jitloom._capture.program.numbers import Condition
from jitloom._capture.tracer.control import branch, split
from jitloom._capture.tracer.values import MISSING

_MATCH_THEMSELVES = bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple


def matches(frame: Frame, pattern: ast.pattern, subject: Any) -> Condition:
    return split(frame.trace, subject, lambda option: _matches(frame, pattern, option))


def _matches(frame: Frame, pattern: ast.pattern, subject: Any) -> Condition:
    trace = frame.trace
    match pattern:
        case ast.MatchValue():
            wanted = expressions.evaluate(frame, pattern.value)
            return operators.truth(trace, operators.binary(trace, "eq", subject, wanted))
        case ast.MatchSingleton():
            return operators.identical(trace, subject, pattern.value)
        case ast.MatchAs() | ast.MatchStar():
            if pattern.name:
                frame.store(pattern.name, subject)
            inner = getattr(pattern, "pattern", None)
            return inner is None or _matches(frame, inner, subject)
        case ast.MatchOr(patterns=[first, *others]):
            return branch(
                trace,
                _matches(frame, first, subject),
                lambda: True,
                lambda: bool(others) and _matches(frame, ast.MatchOr(others), subject),
            )
        case ast.MatchSequence():
            return _sequence(frame, pattern.patterns, subject)
        case ast.MatchMapping():
            return _mapping(frame, pattern, subject)
    assert isinstance(pattern, ast.MatchClass)
    return _instance(frame, pattern, subject)


def _all(frame: Frame, patterns: Iterable[ast.pattern], parts: Sequence[Any]) -> Condition:
    pairs = list(zip(patterns, parts, strict=True))

    def following(n: int) -> Condition:
        if n == len(pairs):
            return True
        return branch(
            frame.trace, matches(frame, *pairs[n]), lambda: following(n + 1), lambda: False
        )

    return all(part is not MISSING for part in parts) and following(0)


def _sequence(frame: Frame, patterns: list[ast.pattern], subject: Any) -> Condition:
    if not isinstance(subject, Sequence) or isinstance(subject, str | bytes | bytearray):
        return False
    items = assignments.unpacked(frame, patterns, subject)
    return len(items) == len(patterns) and _all(frame, patterns, items)


def _mapping(frame: Frame, pattern: ast.MatchMapping, subject: Any) -> Condition:
    if not isinstance(subject, Mapping):
        return False
    entries = dict(containers.entries_of(frame.trace, subject))
    parts = [entries.pop(expressions.evaluate(frame, key), MISSING) for key in pattern.keys]
    if pattern.rest:
        frame.store(pattern.rest, frame.trace.journal.born(entries))
    return _all(frame, pattern.patterns, parts)


def _instance(frame: Frame, pattern: ast.MatchClass, subject: Any) -> Condition:
    kind = expressions.evaluate(frame, pattern.cls)
    if not isinstance(subject, kind):
        return False
    if pattern.patterns and kind in _MATCH_THEMSELVES:
        return _all(frame, pattern.patterns, [subject])
    names = [*getattr(kind, "__match_args__", ())[: len(pattern.patterns)], *pattern.kwd_attrs]
    parts = [attributes.get_or(frame.trace, subject, name, MISSING) for name in names]
    return _all(frame, [*pattern.patterns, *pattern.kwd_patterns], parts)
