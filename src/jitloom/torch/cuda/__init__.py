"""The GPU. Where there is none, `is_available` says so and asking for it raises."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NamedTuple, Self

from jitloom._engine.backends import device_named, gpu_count
from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.cuda import driver
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import OutOfMemoryError as OutOfMemoryError
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops import conversion, random
from jitloom.torch._tensor import devices

globals().update(conversion.ON_GPU)


def device_count() -> int:
    """A process uses one GPU at most, so in a job there is one for each rank on this host."""
    return WORLD.local_size if gpu_count() else 0


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return devices.current() is devices.GPU


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return is_available()


def current_device() -> int:
    device_named("cuda").check_available()
    return WORLD.local_rank


def set_device(device: Any) -> None:
    if not isinstance(device, int) or device >= 0:
        devices.use(device)


class device:  # noqa: N801
    def __init__(self, device: Any) -> None:
        self._device = device

    def __enter__(self) -> None:
        if self._device is not None:
            set_device(self._device)

    def __exit__(self, *error: object) -> None:
        return None


class Properties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The free bytes, and all of them."""
    free, total = driver.driver().cuMemGetInfo()
    return free, total


def get_device_name(device: Any = None) -> str:
    name: bytes = driver.driver().cuDeviceGetName(256, driver.driver().device)
    return name.partition(b"\0")[0].decode(errors="replace")


def get_device_capability(device: Any = None) -> tuple[int, int]:
    return divmod(driver.driver().capability, 10)


def get_device_properties(device: Any = None) -> Properties:
    return Properties(get_device_name(), *get_device_capability(), mem_get_info()[1])


def manual_seed(seed: int) -> None:
    """The GPU draws from the default generator, which this seeds once the GPU is in use."""
    if is_initialized():
        random.manual_seed(seed)


manual_seed_all, initial_seed = manual_seed, random.initial_seed


def get_rng_state(device: Any = None) -> Any:
    return random.get_rng_state()


def set_rng_state(new_state: Any, device: Any = None) -> None:
    random.set_rng_state(new_state)


def get_rng_state_all() -> list[Any]:
    return [get_rng_state()] * device_count()


def set_rng_state_all(new_states: Any) -> None:
    for state in new_states:
        set_rng_state(state)


def is_current_stream_capturing() -> bool:
    return False


def synchronize(device: Any = None) -> None:
    """Flush all live tensors, and wait for the GPU."""
    current_device()
    LIVE_TENSORS.flush_all()
    device_named("cuda").synchronize()


def empty_cache() -> None:
    if is_initialized():
        device_named("cuda").release_cache()


def memory_allocated(device: Any = None) -> int:
    return device_named("cuda").pool.used_bytes if is_initialized() else 0


def memory_reserved(device: Any = None) -> int:
    return memory_allocated() + device_named("cuda").pool.idle_bytes if is_initialized() else 0


def max_memory_allocated(device: Any = None) -> int:
    return max(device_named("cuda").pool.peak_bytes, memory_allocated()) if is_initialized() else 0


def reset_peak_memory_stats(device: Any = None) -> None:
    if is_initialized():
        device_named("cuda").pool.peak_bytes = memory_allocated()


reset_max_memory_allocated = reset_peak_memory_stats


def ipc_collect() -> None:
    """No other process holds this one's memory on the GPU."""


# All work goes to one stream, which keeps any order that streams and events ask for.


class Event:
    """Recording it first flushes all live tensors, so that it times the work before it."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._is_timed = enable_timing
        self._marker: driver.Event | None = None

    def record(self, stream: Stream | None = None) -> None:
        LIVE_TENSORS.flush_all()
        with LOCK:
            self._marker = driver.Event(driver.driver(), timed=self._is_timed).record()

    def query(self) -> bool:
        if self._marker is None:
            return True
        driver.driver()  # this thread may be new to the GPU
        return self._marker.query()

    def synchronize(self) -> None:
        if self._marker is not None and not self.query():
            self._marker.wait()

    def wait(self, stream: Stream | None = None) -> None:
        """Later work follows it anyway."""

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if not (self._is_timed and end_event._is_timed and self._marker and end_event._marker):
            raise RuntimeError("Both events need enable_timing=True, and must have been recorded.")
        end_event.synchronize()
        return end_event._marker.nanoseconds_since(self._marker) / 1e6


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device = devices.use(devices.GPU if device is None else device)
        self.priority = priority

    def synchronize(self) -> None:
        synchronize()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def wait_stream(self, stream: Stream | Event) -> None:
        """Later work follows it anyway."""

    wait_event = wait_stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        return None


class StreamContext(nullcontext[None]):
    def __init__(self, stream: Stream | None) -> None:
        super().__init__()
        self.stream = stream


current_stream = default_stream = Stream
stream = StreamContext

publish_module(globals(), *conversion.ON_GPU, "OutOfMemoryError")
