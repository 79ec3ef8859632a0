"""Which GPU it is."""

from __future__ import annotations

from typing import Any, NamedTuple

from jitloom._engine.backends.cuda.driver import driver


class Properties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The free bytes, and all of them."""
    free, total = driver().cuMemGetInfo()
    return free, total


def get_device_name(device: Any = None) -> str:
    name: bytes = driver().cuDeviceGetName(256, driver().device)
    return name.partition(b"\0")[0].decode(errors="replace")


def get_device_capability(device: Any = None) -> tuple[int, int]:
    return divmod(int(driver().architecture.removeprefix("sm_")), 10)


def get_device_properties(device: Any = None) -> Properties:
    return Properties(get_device_name(), *get_device_capability(), mem_get_info()[1])
