"""The settings that recording reads."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from jitloom._engine.devices import device_named
from jitloom._engine.devices.base import Device
from jitloom._engine.ir.composite import Composite


class GradMode(threading.local):
    enabled = True


class Placement:
    """The device that new values are recorded for, in every thread."""

    device: Device

    def __getattr__(self, name: str) -> Device:
        if name != "device":
            raise AttributeError(name)
        self.device = device_named("cpu")  # on first use, so that importing stays quick
        return self.device


class Precision:
    """Mixed precision, in every thread."""

    __slots__ = ("substitute",)

    def __init__(self) -> None:
        self.substitute: Callable[[Composite[..., Any]], Composite[..., Any]] | None = None
        """While it is on, gives the op to record in place of each op."""


GRAD = GradMode()
PLACEMENT = Placement()
PRECISION = Precision()
