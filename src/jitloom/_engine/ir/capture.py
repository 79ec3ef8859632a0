"""Where the engine meets a capture: a run of a function that records ops but computes none."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from jitloom._engine.purity import intrinsic, opaque

CAPTURES: dict[int, Any] = {}
"""The recorder of each thread that is capturing. Hot paths test only whether there is any."""


@opaque
class GraphBreak(BaseException):
    """Ends a capture before something happens that a replay would not repeat.

    It is no `Exception`, so that code which handles errors lets it pass.
    """

    where = ""


class SymbolicNumber:
    """Stands for a Python number that may differ in each replay."""

    __slots__ = ()


def is_symbolic(value: object) -> bool:
    """Whether code that runs natively has got a `SymbolicNumber`. Interpreted code sees none."""
    return issubclass(type(value), SymbolicNumber)


def as_extent(value: Any) -> int:
    """`operator.index`, except that a size which varies stays symbolic."""
    return value if type(value) is int or is_symbolic(value) else operator.index(value)


@intrinsic
def capturing() -> Any:
    """This thread's recorder, if it has one."""
    return CAPTURES.get(get_ident()) if CAPTURES else None


@contextmanager
def reporting_to(recorder: Any) -> Iterator[None]:
    """Make `recorder` this thread's for a while. None suspends a capture."""
    outer = CAPTURES.pop(get_ident(), None)
    if recorder is not None:
        CAPTURES[get_ident()] = recorder
    try:
        yield
    finally:
        CAPTURES.pop(get_ident(), None)
        if outer is not None:
            CAPTURES[get_ident()] = outer


@intrinsic
def refuse_capture(reason: str) -> None:
    """`reason` completes "It cannot be captured, because ..."."""
    if CAPTURES and capturing():
        raise GraphBreak(reason)


@intrinsic
def warn(message: str, stacklevel: int) -> None:
    """`warnings.warn` for an op, whose warning each replay must give again."""
    if recorder := capturing():
        recorder.warn(message)
    else:
        warnings.warn(message, stacklevel=stacklevel + 1)
