"""Choosing the device, and asking which there are."""

from __future__ import annotations

import warnings

from jitloom._engine.backends import device_named, gpu_count
from jitloom._engine.backends.base import Device
from jitloom._engine.errors import DeviceError
from jitloom._engine.tensor.mode import PLACEMENT


class Selector:
    """Remembers the host device, so that leaving the GPU goes back to it."""

    def __init__(self) -> None:
        self.host = "cpu"
        self.has_warned = False

    def select(self, name: str) -> None:
        device = device_named(name)
        device.check_available()
        PLACEMENT.device = device
        if not is_gpu(device):
            self.host = name

    def use_gpu(self, wanted: bool) -> None:
        if wanted == is_gpu(PLACEMENT.device):
            return
        if not wanted:
            self.select(self.host)
            return
        try:
            self.select("cuda")
        except DeviceError as error:
            if not self.has_warned:
                self.has_warned = True
                warnings.warn(
                    f"use_cuda is set, but jitloom stays on the CPU: {error}", stacklevel=3
                )


SELECTOR = Selector()


def is_gpu(device: Device) -> bool:
    return device.name == "cuda"


def get_device_count() -> int:
    """How many GPUs can be used."""
    return gpu_count()


def has_cuda() -> bool:
    return gpu_count() > 0
