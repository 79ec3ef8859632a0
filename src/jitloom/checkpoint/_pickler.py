"""Writing pickles that name PyTorch's and Jittor's functions, without having either."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from jitloom.checkpoint._errors import CheckpointError
from jitloom.checkpoint._placeholder import Placeholder


class Foreign:
    """A global of another library, which the standard pickler would insist on importing."""

    def __init__(self, module: str, name: str) -> None:
        self.opcode = pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError("Only the reader of the pickle can call this.")


class Recipe(NamedTuple):
    """An object that the reader of the pickle is to make."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Pickler(pickle._Pickler):
    """The pickler that is written in Python, since only it lets a subclass write an opcode."""

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, Foreign):
            self.write(obj.opcode)  # type: ignore[attr-defined,unused-ignore]
        elif isinstance(obj, Placeholder):
            raise unwritable(obj, "It")
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc,unused-ignore]


def unwritable(placeholder: Placeholder, subject: str) -> CheckpointError:
    return CheckpointError(
        f"{subject} holds {placeholder!r}, which is not the object itself.",
        hint="Leave it out, or load its file with weights_only=False.",
    )
