"""The CUDA driver: one context, and one stream on which all kernels are queued in order.

NVIDIA's libraries are loaded on first use. The error for a missing one says how to install it.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from collections.abc import Callable, Container
from functools import cache
from typing import Any

from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DeviceError, OutOfMemoryError

_INSTALL = 'Install the "cuda" extra: `pip install ".[cuda]"` in a clone of jitloom.'


@cache
def bindings(name: str) -> Any:
    """A module of the cuda-bindings wheel, "driver" or "nvrtc"."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise DeviceError("The cuda-bindings package is missing.", hint=_INSTALL) from None


def missing_wheel(library: str, wheel: str) -> DeviceError:
    return DeviceError(f"{library} was not found; the {wheel} package has it.", hint=_INSTALL)


@cache
def shared_library(name: str, wheel: str) -> Any:
    """One such as "cublas", from a wheel, a toolkit, or wherever this process already has it."""
    try:
        finder = importlib.import_module("cuda.pathfinder")
        return ctypes.CDLL(finder.load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise missing_wheel(f"lib{name}", wheel) from error


class NotSupportedError(DeviceError):
    """A library has no kernel for a valid problem."""


class Library:
    """Typed functions of a C library whose every call returns a status, which is checked."""

    out_of_memory: tuple[int, ...] = ()
    not_supported: Container[int] = ()
    """The statuses that mean each."""
    hint = ""

    def __init__(self, name: str, wheel: str, signatures: dict[str, list[Any]], text: str) -> None:
        """`text` names the function that describes a status."""
        self.library, self._signatures = shared_library(name, wheel), signatures
        self._text = getattr(self.library, text)
        self._text.argtypes, self._text.restype = [ctypes.c_int], ctypes.c_char_p

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.library, name)
        function.argtypes, function.restype = self._signatures[name], ctypes.c_int

        def checked(*args: Any) -> None:
            if status := function(*args):
                kind = OutOfMemoryError if status in self.out_of_memory else DeviceError
                kind = NotSupportedError if status in self.not_supported else kind
                raise kind(f"{name} failed: {self._text(status).decode()}.", hint=self.hint)

        setattr(self, name, checked)
        return checked


_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2
NOT_READY = 600
MIN_DRIVER_VERSION = 13000


class Driver:
    """`driver.cuXxx(...)` calls that function, checks its status, and returns its results."""

    def __init__(self) -> None:
        self.api = bindings("driver")
        try:
            (status,) = self.api.cuInit(0)
        except (RuntimeError, OSError):
            raise DeviceError(
                "No NVIDIA driver was found.", hint="Install one that supports CUDA 13."
            ) from None
        if status == _NO_DEVICE:
            raise DeviceError("No NVIDIA GPU was found.", hint="Check CUDA_VISIBLE_DEVICES.")
        self.check("cuInit", status)
        if (version := self.cuDriverGetVersion()) < MIN_DRIVER_VERSION:
            raise DeviceError(
                f"The NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}.",
                hint="Update it to one that supports CUDA 13.",
            )
        self.pid = os.getpid()
        self.count: int = self.cuDeviceGetCount()
        self.has_allocated = False
        # The ranks on a host take its GPUs round-robin, unless each is shown only its own.
        self._attach(WORLD.local_rank % self.count)

    def select(self, ordinal: int) -> None:
        """Use another GPU, which is possible until something lies on this one."""
        if ordinal == self.ordinal:
            return
        if ordinal >= self.count:
            raise DeviceError(f"There is no GPU {ordinal} among the {self.count} that are visible.")
        if self.has_allocated:
            raise DeviceError(
                f"GPU {ordinal} was chosen, but this process has already used GPU {self.ordinal}.",
                hint="Choose it before the first Var is put on a GPU.",
            )
        self.cuStreamDestroy(self.stream)
        self.cuDevicePrimaryCtxRelease(self.device)
        self._attach(ordinal)

    def _attach(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = self.cuDeviceGet(self.ordinal)
        attribute = self.api.CUdevice_attribute
        major, minor = (
            self.cuDeviceGetAttribute(which, self.device)
            for which in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability: int = 10 * major + minor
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


class Resource:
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


class Event(Resource):
    """A CUDA event."""

    __slots__ = ()

    def __init__(self, driver: Driver, *, timed: bool = False) -> None:
        handle = driver.cuEventCreate(0 if timed else _EVENT_DISABLE_TIMING)
        super().__init__(driver, handle, "cuEventDestroy")

    def record(self, stream: Any = None) -> Event:
        self._driver.cuEventRecord(self.handle, self._driver.stream if stream is None else stream)
        return self

    def block(self, stream: Any) -> None:
        """What is queued on `stream` from now on waits for this event."""
        self._driver.cuStreamWaitEvent(stream, self.handle, 0)

    def query(self) -> bool:
        (status,) = self._driver.api.cuEventQuery(self.handle)
        if status != NOT_READY:
            self._driver.check("cuEventQuery", status)
        return not status

    def wait(self) -> None:
        self._driver.cuEventSynchronize(self.handle)

    def nanoseconds_since(self, earlier: Event) -> int:
        return round(1e6 * float(self._driver.cuEventElapsedTime(earlier.handle, self.handle)))


_shared_driver = cache(Driver)


def driver() -> Driver:
    """The process's driver, ready for use on this thread. Raises `DeviceError` without a GPU."""
    shared = _shared_driver()
    shared.enter()
    return shared
