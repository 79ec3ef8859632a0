"""The settings that recording reads."""

from __future__ import annotations

import threading

from jitloom._engine.devices import device_named
from jitloom._engine.devices.base import Device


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


GRAD = GradMode()
PLACEMENT = Placement()
