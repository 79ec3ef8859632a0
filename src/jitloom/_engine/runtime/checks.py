"""Run-time checks of indices and domains, and the undo log that keeps a failure from spreading.

A check whose operands are computed on the host is made at the call. Otherwise a kernel makes it,
and until then each write is logged. When it fails, whatever depends on it raises when it is read,
and each tensor that was rebound to such a value gets its last good one back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from threading import get_ident
from typing import Any, NamedTuple, TypeAlias
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK, CheckFailure
from jitloom._engine.backends.reference import evaluate_nodes
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.capture import capturing
from jitloom._engine.ir.checks import HostCheck
from jitloom._engine.runtime.call_sites import Site, describe
from jitloom._engine.runtime.value import Value, host_array, is_on_host, reachable

MAX_VIEW_DEPTH = 8
SMALL_ARRAY = 64


def check_on_host(call: Call, operands: Sequence[Value], site: Site | None) -> bool:
    """Raise if a computed operand fails a check of `call`. Gives whether all could be made."""
    are_all_made = True
    for check in call.checks:
        if check is None or not (
            _is_within_bounds(check, call, operands) or _evaluate_check(check, call, operands, site)
        ):
            are_all_made = False
    return are_all_made


def _is_within_bounds(check: HostCheck, call: Call, operands: Sequence[Value]) -> bool:
    for position, compare, limit_at in check.bounds or ():
        extremes = getattr(operands[position], "extremes", None)
        if extremes is None:
            if (source := _source(operands[position])) is None:
                return False
            extremes = extremes_of(source)
        if check.ignored is not None and (ignored := operands[check.ignored].memory) in extremes:
            elements = _elements(_source(operands[position]))
            extremes = _extremes(elements[elements != ignored])
        (limit,) = limit_at(call.symbols)
        if extremes and not (compare(extremes[0], limit) and compare(extremes[1], limit)):
            return False
    return bool(check.bounds)


def _evaluate_check(
    check: HostCheck, call: Call, operands: Sequence[Value], site: Site | None
) -> bool:
    if any(_source(operands[position]) is None for position in check.operands):
        return False
    try:
        arrays = {position: _elements(operands[position]) for position in check.operands}
        evaluate_nodes(check.nodes, arrays, call.symbols)
    except CheckFailure as failure:
        raise failure.error(call.op, describe(site)) from None
    return True


def _source(value: Value) -> Any:
    """The value on the host that this one only casts or moves the elements of, or None."""
    for _ in range(MAX_VIEW_DEPTH):
        call, args = value.call, value.args
        if call is None:
            return value if value.type.weak or is_on_host(value) else None
        if not isinstance(call, Call) or call.moves is None or len(args) != 1:
            break
        value = args[0]
    return None


def _elements(value: Value) -> NDArray[Any]:
    """Of a value that has a `_source`."""
    args, call = value.args, value.call
    if isinstance(call, Call) and call.moves:
        return evaluate_nodes(call.moves, {call.used[0]: _elements(args[0])}, call.symbols)
    return np.array(value.memory, value.type.dtype.numpy) if value.type.weak else host_array(value)


def extremes_of(value: Value) -> tuple[Any, ...]:
    """`_extremes` of a number or of a value on the host, which keeps them."""
    found: tuple[Any, ...] | None = getattr(value, "extremes", None)
    if found is None:
        found = value.extremes = _extremes(_elements(value))
    return found


def _extremes(array: NDArray[Any]) -> tuple[Any, ...]:
    """The least and the greatest element: both NaN if any is, and nothing if there is none."""
    if 0 < array.size <= SMALL_ARRAY and array.dtype.kind in "if":  # quicker than NumPy
        numbers = array.ravel().tolist()
        if array.dtype.kind == "i" or not any(map(math.isnan, numbers)):
            return min(numbers), max(numbers)
    return (array.min().item(), array.max().item()) if array.size else ()


FAILED = "failed"
"""The status of a value that raises when it is read."""

Undo: TypeAlias = Callable[[Any, Value, Value, Any], None]
"""Gets the target, the value to take back if it still has that, the old one, and the detail."""


class PendingCheck(NamedTuple):
    value: ref[Value]
    thread: int


PENDING_CHECKS: list[PendingCheck] = []
"""The calls with checks that no kernel has passed yet, and the thread that recorded each."""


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
        if new.call is not None and not capturing():  # what a capture writes is never computed
            write = _Write(undo, ref(target), ref(new), ref(old), detail, get_ident())
            with LOCK:
                self._writes.append(write)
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
