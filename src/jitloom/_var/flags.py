"""`jt.flags`, and the scopes that set them for a while."""

from __future__ import annotations

import threading
from contextlib import ContextDecorator
from typing import Any

from jitloom._engine.devices import device_named
from jitloom._engine.handles.mode import GRAD, PLACEMENT


class Flags:
    """Settings. Setting one that does not exist raises `AttributeError`."""

    __slots__ = ("auto_convert_64_to_32",)

    def __init__(self) -> None:
        self.auto_convert_64_to_32 = 1
        """Whether `array` narrows 64-bit data when no dtype is given."""

    @property
    def no_grad(self) -> int:
        """Whether results are stopped. Each thread has its own."""
        return int(not GRAD.enabled)

    @no_grad.setter
    def no_grad(self, value: int) -> None:
        GRAD.enabled = not value

    @property
    def device(self) -> str:
        """Where ops recorded from now on run: "cpu", or NumPy as the unfused "reference"."""
        return PLACEMENT.device.name

    @device.setter
    def device(self, name: str) -> None:
        PLACEMENT.device = device_named(name)


flags = Flags()


class flag_scope(ContextDecorator):  # noqa: N801 - Jittor's name
    """Set flags inside a `with` block or a decorated function, and restore them afterwards."""

    def __init__(self, **jt_flags: Any) -> None:
        self._wanted = jt_flags
        self._saved: dict[int, list[dict[str, Any]]] = {}

    def __enter__(self) -> None:
        before = {name: getattr(flags, name) for name in self._wanted}
        try:
            _set(self._wanted)
        except BaseException:
            _set(before)
            raise
        self._saved.setdefault(threading.get_ident(), []).append(before)

    def __exit__(self, *exception: object) -> None:
        stack = self._saved[threading.get_ident()]
        _set(stack.pop())
        if not stack:
            del self._saved[threading.get_ident()]


def _set(values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(flags, name, value)


class no_grad(flag_scope):  # noqa: N801
    """A scope whose results are stopped: no gradient can be taken through them."""

    def __init__(self, **jt_flags: Any) -> None:
        super().__init__(**jt_flags, no_grad=1)


class enable_grad(flag_scope):  # noqa: N801
    """A scope that undoes an enclosing `no_grad`."""

    def __init__(self, **jt_flags: Any) -> None:
        super().__init__(**jt_flags, no_grad=0)
