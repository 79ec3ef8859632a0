"""What generated code calls, apart from stages."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from types import MemberDescriptorType
from typing import Any
from weakref import ref

from jitloom._engine.devices.base import Device
from jitloom._engine.handles.backward import free, propagate
from jitloom._engine.handles.handle import Handle, apply
from jitloom._engine.handles.records import STOPPED, Record, Tracked
from jitloom._engine.maths import indexing
from jitloom._engine.maths.subscripts import WHOLE
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.value import Value
from jitloom.static._replay.errors import Abandoned
from jitloom.static._replay.taped import zeros

plain_handle = Handle._of.__func__  # type: ignore[attr-defined]
_HEAP_TYPE = 1 << 9


def element(value: Value) -> Any:
    if value.call is not None:
        flush([value])
    return value.device.read(value.memory, value.type.dtype, 1).item()


def gradients(
    seeds: Sequence[tuple[Record, Tracked]],
    targets: Sequence[Tracked],
    differentiable: bool,
    retain: bool,
    device: Device | None,
) -> list[Any]:
    """Their values and then their records. Given a `device`, one without a path is zero."""
    wanted = {history for _, history in targets if not history.stopped}
    live = [(root, seed) for root, seed in seeds if not root.stopped]
    found, path = propagate(live, wanted, differentiable=differentiable)
    if not retain:
        free(path)
    results = []
    for value, history in targets:
        if history in found:
            results.append(found[history])
        elif device is None:
            raise Abandoned("the loss does not reach a parameter on this path")
        else:
            results.append((zeros(value.type, device), STOPPED))
    return [value for value, _ in results] + [history for _, history in results]


def freed() -> Record:
    return Record(None, (), None)


def unowned(history: Record) -> Record:
    """For a record that, on some paths, is that of an input."""
    if history.stopped or history.owner() is None:
        return history
    return Record(lambda grads: grads, (history,), (), (None,))


def new_object(kind: Any, items: list[Any] | None, attributes: dict[str, Any]) -> Any:
    if issubclass(kind, tuple | frozenset):
        made: Any = (tuple if issubclass(kind, tuple) else frozenset).__new__(kind, items or ())
    else:
        base: Any = next(each for each in kind.__mro__ if not each.__flags__ & _HEAP_TYPE)
        made = base.__new__(kind)
        if issubclass(kind, dict):
            store: Any = (OrderedDict if issubclass(kind, OrderedDict) else dict).__setitem__
            for key, value in zip((items or ())[::2], (items or ())[1::2], strict=True):
                store(made, key, value)
        elif items is not None:
            base.__init__(made, items)
    return with_attributes(made, attributes)


def with_attributes(made: Any, attributes: dict[str, Any]) -> Any:
    for name, value in attributes.items():
        if type(getattr(type(made), name, None)) is MemberDescriptorType:
            object.__setattr__(made, name, value)
        else:
            vars(made)[name] = value
    return made


def rows(stacked: Handle, are_numbers: bool) -> list[Any]:
    if are_numbers:
        return stacked._read().tolist()  # type: ignore[no-any-return]
    count, *others = stacked._stored.type.shape
    keys = [(("key", (n, *[WHOLE] * len(others))),) for n in range(count)]
    return [apply(type(stacked), indexing.select, (stacked,), key) for key in keys]


def give_record(handle: Handle, history: Record) -> None:
    handle._record = history
    if history is not STOPPED:
        history.owner = ref(handle)
