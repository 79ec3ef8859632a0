"""One switch of the engine stands behind PyTorch's two for TensorFloat-32."""

from __future__ import annotations

from types import ModuleType

from jitloom._engine.devices.settings import SETTINGS


class WithTf32(ModuleType):
    @property
    def allow_tf32(self) -> bool:
        return SETTINGS.allow_tf32

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        SETTINGS.allow_tf32 = bool(allowed)
