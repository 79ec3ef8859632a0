"""Checks that only a kernel can make, and the undo log for what is written before they have run.

When one fails, whatever depends on it raises when it is read, and each array that was rebound to
such a value gets its last good one back. While no check is outstanding, nothing is logged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any, NamedTuple, TypeAlias
from weakref import ref

from jitloom._engine.backends.base import CheckFailure
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.pending import reachable
from jitloom._engine.runtime.sites import describe
from jitloom._engine.runtime.value import PENDING_CHECKS, Value

FAILED = "failed"
"""The status of a value that raises when it is read."""

Undo: TypeAlias = Callable[[Any, Value, Value, Any], None]
"""Gets the target, the value to take back if it still has that, the old one, and the detail."""


class ForeignCheckFailure(Exception):  # noqa: N818 - it never reaches users
    """Ends a flush when a check fails that this thread neither recorded nor asked for."""


class _Write(NamedTuple):
    undo: Undo
    target: ref[Any]
    new: ref[Value]
    old: ref[Value]
    detail: Any
    thread: int


class UndoLog:
    def __init__(self) -> None:
        self.is_logging = True
        """Switched off, under the lock, for writes that have an undo of their own."""
        self._writes: list[_Write] = []
        self._pinned: list[Value] = []
        """Keeps the old values alive, apart from those that a running flush does."""

    def log(self, undo: Undo, target: Any, new: Value, old: Value, detail: Any = None) -> None:
        """Whoever rebinds an array calls this while there are `PENDING_CHECKS`."""
        if new.call is not None:
            with LOCK:
                self._writes.append(
                    _Write(undo, ref(target), ref(new), ref(old), detail, get_ident())
                )
                self._pinned.append(old)

    def before_flush(self, calls: list[Value], leaves: list[Value]) -> None:
        """A flush may overwrite the old value if it computes the new: that follows its checks."""
        if self._writes:
            graph = {*calls, *leaves}
            olds = [(each.old(), each.new()) for each in self._writes]
            self._pinned = [old for old, new in olds if old and not (old in graph and new in graph)]

    def after_flush(self, passed: Iterable[Value]) -> None:
        done, count = {*passed, None}, len(PENDING_CHECKS)
        PENDING_CHECKS[:count] = [
            x for x in PENDING_CHECKS[:count] if _pending(x.value) not in done
        ]
        self._writes = [x for x in self._writes if PENDING_CHECKS and _pending(x.new) not in done]
        self._pinned = [old for each in self._writes if (old := each.old())]

    def failed(self, calls: list[Value], failure: CheckFailure, *, is_asked: bool) -> Exception:
        """Mark what depends on the failure, undo what was written from it, and give the error."""
        source, is_foreign = calls[failure.origin], False
        source.status = FAILED
        for each in PENDING_CHECKS[:]:
            if (value := _pending(each.value)) and _repeats_check(value, source):
                value.status, is_foreign = FAILED, each.thread != get_ident()
        _propagate_failure([*calls, *[x for each in self._writes if (x := _pending(each.new))]])
        if is_foreign and not is_asked and not self.own_failed_writes():
            return ForeignCheckFailure()
        self._undo(lambda _, new: new.status is FAILED)
        return failure.error(getattr(source.call, "op", "an op"), describe(source.site))

    def mark_dependents(self, values: list[Value]) -> None:
        """Mark those of the pending `values` that a failed check keeps from being computed."""
        if any((x := _pending(each.value)) and x.status is FAILED for each in PENDING_CHECKS):
            _propagate_failure(values)

    def own_failed_writes(self) -> list[Value]:
        """Those for which this thread has not yet seen an error."""
        thread = get_ident()
        own = [_pending(each.new) for each in self._writes if each.thread == thread]
        return [new for new in own if new and new.status is FAILED]

    def undo_since(self, serial: int) -> None:
        """Roll back this thread's pending writes, the good ones too."""
        thread = get_ident()
        with LOCK:
            self._undo(lambda write, new: write.thread == thread and new.serial > serial)

    def _undo(self, is_chosen: Callable[[_Write, Value], bool]) -> None:
        kept = []
        for write in self._writes[::-1]:
            target, new, old = write.target(), _pending(write.new), write.old()
            if new is None or not is_chosen(write, new):
                kept.append(write)
            elif target is not None and old is not None:
                write.undo(target, new, old, write.detail)
        self._writes = kept[::-1]  # without those that undoing has logged


def _pending(reference: ref[Value]) -> Value | None:
    value = reference()
    return None if value is None or value.call is None else value


def _repeats_check(value: Value, source: Value) -> bool:
    """A call and its gradient check the same indices, and have the very same site."""
    return value is source or (value.site is source.site and bool({*value.args} & {*source.args}))


def _propagate_failure(roots: list[Value]) -> None:
    for value in reachable(roots):
        if any(arg.status is FAILED for arg in value.args):
            value.status = FAILED


UNDO_LOG = UndoLog()
