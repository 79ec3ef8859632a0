"""The GPU. Where there is none, `is_available` says so and asking for it raises."""

from __future__ import annotations

from typing import Any

from jitloom._engine.backends import device_named, gpu_count
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import OutOfMemoryError
from jitloom._engine.tensor.upkeep import LIVE_TENSORS
from jitloom.torch import _device, _generator, _typed
from jitloom.torch._absent import absent, name_only
from jitloom.torch.cuda._properties import (
    get_device_capability,
    get_device_name,
    get_device_properties,
    mem_get_info,
)
from jitloom.torch.cuda._streams import Event, Stream, StreamContext

__all__ = [
    "CUDAGraph",
    "Event",
    "OutOfMemoryError",
    "Stream",
    "StreamContext",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "graph",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "stream",
    "synchronize",
]

__all__ += _typed.ON_GPU

globals().update(_typed.ON_GPU)
CUDAGraph, graph = name_only("cuda.CUDAGraph"), name_only("cuda.graph")
current_stream = default_stream = Stream
stream = StreamContext


def device_count() -> int:
    """A process uses one GPU at most, so in a job there is one for each rank on this host."""
    return WORLD.local_size if gpu_count() else 0


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return _device.current() is _device.GPU


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return is_available()


def current_device() -> int:
    device_named("cuda").check_available()
    return WORLD.local_rank


def set_device(device: Any) -> None:
    if not isinstance(device, int) or device >= 0:
        _device.use(device)


class device:  # noqa: N801
    def __init__(self, device: Any) -> None:
        self._device = device

    def __enter__(self) -> None:
        if self._device is not None:
            set_device(self._device)

    def __exit__(self, *error: object) -> None:
        return None


def manual_seed(seed: int) -> None:
    """The GPU draws from the default generator, which this seeds once the GPU is in use."""
    if is_initialized():
        _generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Any = None) -> Any:
    return _generator.get_rng_state()


def set_rng_state(new_state: Any, device: Any = None) -> None:
    _generator.set_rng_state(new_state)


def get_rng_state_all() -> list[Any]:
    return [get_rng_state()] * device_count()


def set_rng_state_all(new_states: Any) -> None:
    for state in new_states:
        set_rng_state(state)


def is_current_stream_capturing() -> bool:
    return False


def synchronize(device: Any = None) -> None:
    """Compute every tensor that the program holds, and wait for it."""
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


__getattr__ = absent(__name__)
