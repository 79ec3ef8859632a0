"""The device of values that have a type and no elements."""

from __future__ import annotations

from typing import Any, NoReturn
from weakref import ref

from jitloom._engine.backends.base import Device
from jitloom._engine.errors import DeviceError

_EMPTY: frozenset[Any] = frozenset()


class NoDataError(DeviceError, NotImplementedError, TypeError):
    """PyTorch raises one or another of these, by the way in which the elements are asked for."""


def no_data(*args: Any, **keywords: Any) -> NoReturn:
    raise NoDataError(
        "Cannot copy out of meta tensor; no data! It has only a shape and a dtype.",
        hint="Give a module memory with to_empty(), or with load_state_dict(assign=True).",
    )


class _Meta(Device):
    name = "meta"
    pool: Any = None
    plan = upload = read = no_data

    def __init__(self) -> None:
        self.is_in_use = False
        """Whether any of its users is alive. Until then, ops need not look for its values."""
        self._users: set[ref[Any]] = set()

    def add_user(self, user: object) -> None:
        self._users.add(ref(user, self._remove_user))
        self.is_in_use = True

    def _remove_user(self, user: ref[Any]) -> None:
        self._users.discard(user)
        self.is_in_use = self._users != _EMPTY  # with no call, at which threads could switch


META = _Meta()
