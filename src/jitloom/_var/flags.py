"""`jt.flags`, and the scopes that set them for a while."""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
from typing import Any

from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.tensor.mode import CONTEXT, PLACEMENT, scope_modes, set_mode
from jitloom._engine.tensor.upkeep import LIVE_TENSORS
from jitloom._var.dtypes import DTypeLike, engine_dtype
from jitloom._var.placement import SELECTOR, is_gpu
from jitloom.insight._log import LOG
from jitloom.insight._memory_info import PEAK_RECORDER
from jitloom.insight._profiler import profiler

WITHOUT_EFFECT: dict[str, Any] = {
    **dict.fromkeys(("cc_flags", "cc_path", "cc_type", "nvcc_flags", "nvcc_path"), ""),
    **dict.fromkeys(("cpu_mem_limit", "device_mem_limit"), -1),
    **dict.fromkeys(("enable_tuner", "lazy_execution", "log_sync", "use_sfrl_allocator"), 1),
    **dict.fromkeys(("check_graph", "gopt_disable", "no_fuse", "node_order", "th_mode"), 0),
    **dict.fromkeys(("profiler_record_shape", "profiler_rerun", "profiler_warmup"), 0),
    **dict.fromkeys(("reuse_array", "trace_py_var"), 0),
    **dict.fromkeys(("use_cuda_host_allocator", "use_cuda_managed_allocator"), 0),
    **dict.fromkeys(("use_parallel_op_compiler", "use_stat_allocator", "use_threading"), 0),
    "cuda_archs": [],
    "para_opt_level": 3,
}
"""Flags that steer Jittor's internals, with their defaults. They keep what they are set to."""

_AMP_REG_OF_LEVEL = (0, 0, 0, 12, 2, 18, 30)
PREFER_16_BITS = 2

_ALSO_CHANGED = {
    "device": "_host_device",
    "amp_level": "amp_reg",
    "auto_mixed_precision_level": "amp_reg",
}
"""What setting a flag changes beside it, and a scope must restore after it."""


_AMP_MODES = frozenset(("amp_flags", "autocast"))
_MODES_OF_FLAG = {
    **dict.fromkeys(
        ("amp_level", "auto_mixed_precision_level", "amp_reg", "amp_dtype"), _AMP_MODES
    ),
    "auto_convert_64_to_32": frozenset(("narrows_64_bits",)),
}
"""A scope sets these flags for its own thread alone, since they change what is computed."""


def _set_amp(level: int, bits: int, dtype: str) -> None:
    from jitloom._engine.tensor.autocast import autocast_to  # noqa: PLC0415 - rarely needed

    set_mode("amp_flags", (level, bits, dtype))
    set_mode("autocast", autocast_to(engine_dtype(dtype) if bits & PREFER_16_BITS else None))


def _forwarded(owner: object, name: str) -> Any:
    return property(lambda _: getattr(owner, name), lambda _, value: setattr(owner, name, value))


class Flags:
    """Settings. Setting one that does not exist raises `AttributeError`."""

    __slots__ = ("_device_id", "compile_options", *WITHOUT_EFFECT)

    def __init__(self) -> None:
        self.compile_options: dict[str, Any] = {}
        """Each key of the form "FLAGS: -O2" gives the compiler of `code` those arguments."""
        self._device_id = -1
        for name, default in WITHOUT_EFFECT.items():
            setattr(self, name, copy.copy(default))

    @property
    def no_grad(self) -> int:
        """Whether results are stopped. Each thread has its own."""
        return int(not CONTEXT.grad_enabled)

    @no_grad.setter
    def no_grad(self, value: int) -> None:
        CONTEXT.grad_enabled = not value

    @property
    def auto_convert_64_to_32(self) -> int:
        """Whether `array` narrows 64-bit data when no dtype is given."""
        return CONTEXT.narrows_64_bits

    @auto_convert_64_to_32.setter
    def auto_convert_64_to_32(self, value: int) -> None:
        set_mode("narrows_64_bits", value)

    @property
    def device(self) -> str:
        """Where ops recorded from now on run: "cpu", "cuda", or the unfused NumPy "reference"."""
        return PLACEMENT.device.name

    @device.setter
    def device(self, name: str) -> None:
        SELECTOR.select(name)

    @property
    def use_cuda(self) -> int:
        """Whether the device is the GPU. Without one, setting it warns once and it stays 0."""
        return int(is_gpu(PLACEMENT.device))

    @use_cuda.setter
    def use_cuda(self, value: int) -> None:
        SELECTOR.use_gpu(bool(value))

    use_device = use_cuda
    _host_device = _forwarded(SELECTOR, "host")

    @property
    def device_id(self) -> int:
        """Only the first visible GPU is used, so choosing another warns."""
        return self._device_id

    @device_id.setter
    def device_id(self, number: int) -> None:
        if number > 0 and os.environ.get("CUDA_VISIBLE_DEVICES") != str(number):
            warnings.warn(
                f"device_id has no effect; start Python with CUDA_VISIBLE_DEVICES={number}.",
                stacklevel=2,
            )
        self._device_id = number

    @property
    def cuda_allow_tf32(self) -> int:
        """Whether a GPU may round the factors of float32 contractions to 10 bits of fraction."""
        return int(SETTINGS.allow_tf32)

    @cuda_allow_tf32.setter
    def cuda_allow_tf32(self, value: int) -> None:
        SETTINGS.allow_tf32 = SETTINGS.cudnn_allow_tf32 = bool(value)

    use_tensorcore = cuda_allow_tf32

    @property
    def allow_winograd(self) -> int:
        """Whether a convolution may use Winograd's algorithm, which rounds differently."""
        return int(SETTINGS.allow_winograd)

    @allow_winograd.setter
    def allow_winograd(self, value: int) -> None:
        SETTINGS.allow_winograd = bool(value)

    @property
    def amp_level(self) -> int:
        """Levels 4 to 6 turn mixed precision on, and 0 to 3 off."""
        return CONTEXT.amp_flags[0]

    @amp_level.setter
    def amp_level(self, level: int) -> None:
        if level not in range(len(_AMP_REG_OF_LEVEL)):
            raise ValueError(f"amp_level is a whole number from 0 to 6, but got {level!r}.")
        _set_amp(int(level), _AMP_REG_OF_LEVEL[int(level)], self.amp_dtype)

    auto_mixed_precision_level = amp_level

    @property
    def amp_reg(self) -> int:
        """Jittor's bit field behind `amp_level`. The bit of value 2 turns mixed precision on."""
        return CONTEXT.amp_flags[1]

    @amp_reg.setter
    def amp_reg(self, bits: int) -> None:
        _set_amp(self.amp_level, bits, self.amp_dtype)

    @property
    def amp_dtype(self) -> str:
        """The narrow dtype of mixed precision: "float16" or "bfloat16"."""
        return CONTEXT.amp_flags[2]

    @amp_dtype.setter
    def amp_dtype(self, dtype: DTypeLike) -> None:
        chosen = engine_dtype(dtype)
        if chosen.working is chosen:
            raise ValueError(f"amp_dtype is float16 or bfloat16, but got {chosen}.")
        _set_amp(self.amp_level, self.amp_reg, chosen.name)

    @property
    def profiler_enable(self) -> int:
        """Whether `profiler` is timing kernels."""
        return int(profiler.enabled)

    @profiler_enable.setter
    def profiler_enable(self, value: int) -> None:
        profiler.enabled = bool(value)

    profile_memory_enable = _forwarded(PEAK_RECORDER, "enabled")
    """Whether the peak is recorded."""
    log_v = _forwarded(LOG, "verbosity")
    """The greatest verbosity that is logged."""
    log_vprefix = _forwarded(LOG, "verbosity_by_file")
    """The same by file: "train=1,model=10"."""
    log_silent = _forwarded(LOG, "silent")
    """Whether only errors are written."""
    log_file = _forwarded(LOG, "file")
    """A file that messages are added to, in place of stderr."""


flags = Flags()
"""Settings, such as `use_cuda`. `flag_scope` sets them for a while."""


class flag_scope(ContextDecorator):  # noqa: N801 - Jittor's name
    """Set flags inside a `with` block or a decorated function, and restore them afterwards."""

    def __init__(self, **jt_flags: Any) -> None:
        self._wanted = jt_flags
        self._saved: dict[int, list[tuple[dict[str, Any], frozenset[str]]]] = {}

    def __enter__(self) -> None:
        before = {}
        outer = scoped = CONTEXT.scoped
        for name in self._wanted:
            before[name] = getattr(flags, name)
            if other := _ALSO_CHANGED.get(name):
                before.pop(other, None)
                before[other] = getattr(flags, other)
            if name in _MODES_OF_FLAG:
                scoped = scoped | _MODES_OF_FLAG[name]
        self._saved.setdefault(threading.get_ident(), []).append((before, outer))
        scope_modes(scoped)
        try:
            _set(self._wanted)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        stack = self._saved[threading.get_ident()]
        before, outer = stack.pop()
        _set(before)
        scope_modes(outer)
        if not stack:
            del self._saved[threading.get_ident()]


def _set(values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(flags, name, value)


class no_grad(flag_scope):  # noqa: N801
    """A scope whose results are stopped: no gradient can be taken through them."""

    def __init__(self, **jt_flags: Any) -> None:
        super().__init__(**jt_flags, no_grad=1)


class enable_grad(flag_scope):  # noqa: N801
    """A scope that undoes an enclosing `no_grad`."""

    def __init__(self, **jt_flags: Any) -> None:
        super().__init__(**jt_flags, no_grad=0)


@contextmanager
def profile_scope(warmup: int = 0, rerun: int = 0, **jt_flags: Any) -> Iterator[list[list[str]]]:
    """Time the kernels of a block. The list that it yields gets `profiler.report()` on exit."""
    if profiler.enabled:
        raise RuntimeError("profile_scope cannot start while the profiler is already running.")
    report: list[list[str]] = []
    with flag_scope(**jt_flags):
        LIVE_TENSORS.flush_all()
        profiler.start(warmup, rerun)
        try:
            yield report
            LIVE_TENSORS.flush_all()
        finally:
            profiler.stop()
        report += profiler.report()


@contextmanager
def log_capture_scope(**jt_flags: Any) -> Iterator[list[dict[str, str]]]:
    """Yields a list that gets a dict for each message that is logged inside the block."""
    LIVE_TENSORS.flush_all()
    with flag_scope(**jt_flags), LOG.capturing() as messages:
        yield messages
        LIVE_TENSORS.flush_all()
