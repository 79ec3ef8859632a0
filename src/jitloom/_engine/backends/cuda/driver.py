"""The CUDA driver: one context, and one stream on which all kernels are queued in order."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from jitloom._engine.backends.cuda import libraries
from jitloom._engine.backends.job.world import WORLD
from jitloom._engine.errors import DeviceError, OutOfMemoryError

_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2
NOT_READY = 600
LEAST_DRIVER = 13000


class Driver:
    """`driver.cuXxx(...)` calls that function, checks its status, and returns its results."""

    def __init__(self) -> None:
        self.api = libraries.bindings("driver")
        try:
            (status,) = self.api.cuInit(0)
        except (RuntimeError, OSError):
            raise DeviceError(
                "No NVIDIA driver was found.", hint="Install one that supports CUDA 13."
            ) from None
        if status == _NO_DEVICE:
            raise DeviceError("No NVIDIA GPU was found.", hint="Check CUDA_VISIBLE_DEVICES.")
        self.check("cuInit", status)
        if (version := self.cuDriverGetVersion()) < LEAST_DRIVER:
            raise DeviceError(
                f"The NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}.",
                hint="Update it to one that supports CUDA 13.",
            )
        self.pid = os.getpid()
        self.count: int = self.cuDeviceGetCount()
        self.ordinal = WORLD.local_rank % self.count
        """The ranks on a host take its GPUs in turn, unless each is shown only its own."""
        self.device = self.cuDeviceGet(self.ordinal)
        attribute = self.api.CUdevice_attribute
        major, minor = (
            self.cuDeviceGetAttribute(which, self.device)
            for which in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.architecture = f"sm_{major}{minor}"
        self.context = self.cuDevicePrimaryCtxRetain(self.device)
        self.enter()
        self.stream = self.new_stream()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith("cu"):
            raise AttributeError(name)
        function = getattr(self.api, name)

        def checked(*args: Any) -> Any:
            status, *results = function(*args)
            if status:
                self.check(name, status)
            return results[0] if len(results) == 1 else tuple(results)

        setattr(self, name, checked)
        return checked

    def check(self, name: str, status: Any) -> None:
        if status:
            kind = OutOfMemoryError if status == _OUT_OF_MEMORY else DeviceError
            raise kind(f"{name} failed with {getattr(status, 'name', status)}.")

    def enter(self) -> None:
        """Make the context this thread's."""
        if os.getpid() != self.pid:
            raise DeviceError(
                "A forked process cannot use the GPU that its parent has used.",
                hint='Use the "cpu" device in it, or start it with "spawn".',
            )
        self.cuCtxSetCurrent(self.context)

    def new_stream(self) -> Any:
        return self.cuStreamCreate(_STREAM_NON_BLOCKING)

    def synchronize(self) -> None:
        self.cuStreamSynchronize(self.stream)


class Owned:
    """A handle of the driver's, destroyed with this object."""

    __slots__ = ("_destroy", "_driver", "_getpid", "handle")

    def __init__(self, driver: Driver, handle: Any, destroy: str) -> None:
        self.handle = handle
        self._driver, self._destroy, self._getpid = driver, getattr(driver.api, destroy), os.getpid

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_exiting():  # the bindings may be gone, and the driver frees everything anyway
            return
        # A destructor cannot raise. A failure here is sticky, and the next checked call reports it.
        if hasattr(self, "_getpid") and self._getpid() == self._driver.pid:
            self._driver.api.cuCtxSetCurrent(self._driver.context)
            self._destroy(self.handle)


class Event(Owned):
    """A place in a stream."""

    __slots__ = ()

    def __init__(self, driver: Driver, *, timed: bool = False) -> None:
        handle = driver.cuEventCreate(0 if timed else _EVENT_DISABLE_TIMING)
        super().__init__(driver, handle, "cuEventDestroy")

    def record(self, stream: Any = None) -> Event:
        self._driver.cuEventRecord(self.handle, self._driver.stream if stream is None else stream)
        return self

    def hold_back(self, stream: Any) -> None:
        """What is queued on `stream` from now on waits for this place."""
        self._driver.cuStreamWaitEvent(stream, self.handle, 0)

    def is_reached(self) -> bool:
        (status,) = self._driver.api.cuEventQuery(self.handle)
        if status != NOT_READY:
            self._driver.check("cuEventQuery", status)
        return not status

    def wait(self) -> None:
        self._driver.cuEventSynchronize(self.handle)

    def nanoseconds_since(self, earlier: Event) -> int:
        return round(1e6 * float(self._driver.cuEventElapsedTime(earlier.handle, self.handle)))


@cache
def _shared_driver() -> Driver:
    return Driver()


def driver() -> Driver:
    """The process's driver, ready for use on this thread. Raises `DeviceError` without a GPU."""
    shared = _shared_driver()
    shared.enter()
    return shared
