"""Attributes of modules that are settings of the engine."""

from __future__ import annotations

from types import ModuleType

from jitloom._engine.backends.settings import SETTINGS


def _switch(name: str) -> property:
    return property(
        lambda _: getattr(SETTINGS, name), lambda _, value: setattr(SETTINGS, name, bool(value))
    )


class Matmul(ModuleType):
    allow_tf32 = _switch("allow_tf32")


class Cudnn(ModuleType):
    allow_tf32 = _switch("cudnn_allow_tf32")
    deterministic = _switch("cudnn_deterministic")
