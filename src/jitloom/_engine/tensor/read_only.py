"""The backing of a storage that refuses writes."""

from __future__ import annotations

from typing import NoReturn

from jitloom._engine.errors import JitloomError
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.storage import Storage


@opaque
@intrinsic
class ReadOnly:
    """For a tensor that is made anew for each reader, so that a write to it would be lost."""

    def __init__(self, message: str, hint: str) -> None:
        self.message, self.hint = message, hint

    def read(self, storage: Storage) -> Value:
        return storage.stored

    def write(self, storage: Storage, value: Value) -> NoReturn:
        raise JitloomError(self.message, hint=self.hint)
