"""Devices. A process computes on one: the first request for the GPU moves it there."""

from __future__ import annotations

import re
from typing import Any

from jitloom._engine.backends import base, device_named
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DeviceError
from jitloom._engine.purity import impure, pure
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT
from jitloom.torch._compat.absent import unsupported

_SPELLING = re.compile(r"(cpu|cuda|meta|mps|xpu|xla|hpu|mtia)(?::(\d+))?")


@pure
class device:  # noqa: N801
    __slots__ = ("index", "type")
    __module__ = "jitloom.torch"

    type: str
    index: int | None

    def __init__(self, type: Any, index: int | None = None) -> None:
        if not isinstance(type, str | int | device):
            raise TypeError(f"A device is named by a string or a number, but got {type!r}.")
        match = _SPELLING.fullmatch(f"cuda:{type}" if isinstance(type, int) else str(type))
        if match is None or (index is not None and (match[2] or index < 0)):
            raise DeviceError(f"{type!r} does not name a device.", hint="Use 'cpu' or 'cuda'.")
        self.type, self.index = match[1], int(match[2]) if match[2] else index

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and (self.type, self.index) == (other.type, other.index)

    def __hash__(self) -> int:
        return hash((self.type, self.index))

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)

    @impure
    def __enter__(self) -> device:
        CONTEXT.default_devices = (*CONTEXT.default_devices, _as_default(self))
        return self

    def __exit__(self, *error: object) -> None:
        CONTEXT.default_devices = CONTEXT.default_devices[:-1]


CPU, GPU = device("cpu"), device("cuda", WORLD.local_rank)
META = device("meta")


@pure
def current() -> device:
    return GPU if PLACEMENT.device.name == "cuda" else CPU


def use(given: Any) -> device:
    """Make a device ready to compute on, or raise."""
    wanted = given if type(given) is device else device(given)
    if wanted.type == "meta":
        return META
    if wanted.type == "cpu":
        return CPU
    if wanted.type != "cuda":
        raise unsupported(f"the device {wanted.type!r}")
    if wanted.index not in (None, 0, GPU.index):
        raise DeviceError(
            f"A process uses one GPU, {str(GPU)!r}, but {str(wanted)!r} was asked for.",
            hint="Choose it with CUDA_VISIBLE_DEVICES.",
        )
    if current() is CPU:
        gpu = device_named("cuda")
        gpu.check_available()
        PLACEMENT.device = gpu
    return GPU


class MetaDefault:
    """Stands for meta among a thread's default devices, which keeps it in use."""

    def __init__(self) -> None:
        base.META.add_user(self)


def _as_default(given: Any) -> device | MetaDefault:
    chosen = use(given)
    return MetaDefault() if chosen is META else chosen


def get_default_device() -> device:
    return META if isinstance(CONTEXT.default_devices[-1], MetaDefault) else current()


@impure
def set_default_device(device: Any) -> None:
    chosen = None if device is None else _as_default(device)
    CONTEXT.default_devices = (chosen, *CONTEXT.default_devices[1:])
