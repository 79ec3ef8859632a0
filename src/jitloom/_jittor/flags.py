"""`jt.flags`, the choice of device, and the scopes that set flags for a while."""

from __future__ import annotations

import copy
import os
import shlex
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ContextDecorator, contextmanager
from numbers import Real
from typing import Any

from jitloom._engine.backends import device_named, gpu_count
from jitloom._engine.backends.base import LOCK, Device
from jitloom._engine.backends.kernel_cache import cache_root
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.errors import DeviceError
from jitloom._engine.purity import intrinsic, pure
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.value import Value, is_virtual
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT, scope_modes, set_mode
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._jittor.arguments import DTypeLike, engine_dtype
from jitloom._jittor.log import LOG
from jitloom._jittor.memory import PEAK_RECORDER
from jitloom._jittor.methods.base import VarBase
from jitloom._jittor.profiler import profiler

WITHOUT_EFFECT: dict[str, Any] = {
    **dict.fromkeys(("cc_type", "nvcc_path"), ""),
    **dict.fromkeys(("enable_tuner", "log_sync", "sync_run", "use_sfrl_allocator"), 1),
    **dict.fromkeys(("rewrite_op", "use_temp_allocator"), 1),
    **dict.fromkeys(("check_graph", "gopt_disable", "node_order", "reuse_array"), 0),
    **dict.fromkeys(("disable_lock", "jit_search_kernel", "try_use_32bit_index"), 0),
    **dict.fromkeys(("trace_py_var", "use_nfef_allocator"), 0),
    **dict.fromkeys(("use_cuda_host_allocator", "use_cuda_managed_allocator"), 0),
    **dict.fromkeys(("use_parallel_op_compiler", "use_stat_allocator", "use_threading"), 0),
    "cuda_archs": [],
    "para_opt_level": 3,
}
"""Flags that steer Jittor's internals, with their defaults. They keep what they are set to."""
_NOT_FROM_ENVIRONMENT = "amp_dtype", "device", "no_grad", "exclude_pass", "cache_path"
_AMP_REG_OF_LEVEL = (0, 0, 0, 12, 2, 18, 30)
PREFER_16_BITS = 2
_STATE_OF_FLAG = {
    **dict.fromkeys(("device", "use_cuda", "use_device", "use_acl", "use_rocm"), "_placement"),
    **dict.fromkeys(("amp_level", "auto_mixed_precision_level", "amp_reg", "amp_dtype"), "_amp"),
    "exclude_pass": "debug_passes",
    "use_tensorcore": "cuda_allow_tf32",
}
"""Flags that share one state, which a scope saves and restores as a whole."""
_THREAD_MODES: dict[str, frozenset[str]] = {
    "_amp": frozenset(("amp_flags", "autocast")),
    "auto_convert_64_to_32": frozenset(("narrows_64_bits",)),
    "no_grad": frozenset(),
}
"""A scope sets these states for its own thread alone, since they change what is computed."""
_OPEN_SCOPES: list[dict[str, Any]] = []
"""What each open scope of any thread will restore of the other states, oldest first."""


def is_gpu(device: Device) -> bool:
    return device.name == "cuda"


def get_device_count() -> int:
    """How many GPUs can be used."""
    return gpu_count()


_MIXED_DTYPES: set[str] = set()


@intrinsic
def note_mixed_precision(dtype: str) -> None:
    _MIXED_DTYPES.add(dtype)


@intrinsic
def has_mixed_float16() -> bool:
    """Whether mixed precision has ever used float16. An optimiser may step outside its scope."""
    return "float16" in _MIXED_DTYPES


def _set_amp(level: int, bits: int, dtype: str) -> None:
    from jitloom._engine.ops.traits import autocast_to  # noqa: PLC0415 - rarely needed

    if bits & PREFER_16_BITS:
        note_mixed_precision(dtype)
    set_mode("amp_flags", (level, bits, dtype))
    set_mode("autocast", autocast_to(engine_dtype(dtype) if bits & PREFER_16_BITS else None))


def _compute_now(call: object, operands: object, outputs: Sequence[Value | None]) -> None:
    """Views and products of broadcasts stay pending, since they may be too large to store."""
    flush([each for each in outputs if each is not None and not is_virtual(each)])


def _forwarded(owner: object, name: str) -> Any:
    return property(lambda _: getattr(owner, name), lambda _, value: setattr(owner, name, value))


def _switch(owner: object, name: str) -> Any:
    """A bool elsewhere, which Jittor shows as 0 or 1."""
    return property(lambda _: int(getattr(owner, name)), lambda _, x: setattr(owner, name, bool(x)))


def _memory_limit(name: str) -> Any:
    def set_limit(flags: Flags, nbytes: float) -> None:
        if not isinstance(nbytes, Real):
            raise TypeError(f"{name} is a number of bytes, or -1, but got {nbytes!r}.")
        if (limit := max(int(nbytes), -1)) != getattr(flags, name):
            from jitloom._engine.runtime import swap  # noqa: PLC0415 - rarely needed

            (swap.limit_host_memory if name == "cpu_mem_limit" else swap.limit_device_memory)(limit)
            flags._limits[name] = limit

    return property(lambda flags: flags._limits.get(name, -1), set_limit)


class Flags:
    """Settings. Setting one that does not exist raises `AttributeError`."""

    __slots__ = (
        *("_device_id", "_has_warned", "_host", "_is_eager", "_is_unfused", "_limits"),
        *("cc_flags", "cc_path", "compile_options", "nvcc_flags", *WITHOUT_EFFECT),
    )

    def __init__(self) -> None:
        self.compile_options: dict[str, Any] = {}
        """Each key of the form "FLAGS: -O2" gives the compiler of `code` those arguments."""
        self.cc_path = self.cc_flags = self.nvcc_flags = ""
        """The C++ compiler of custom ops, its arguments, and those for `cuda_src`."""
        self._is_eager = self._is_unfused = False
        self._device_id = -1
        self._has_warned = False
        self._limits: dict[str, int] = {}
        self._host = "cpu"
        """The device that leaving the GPU goes back to."""
        for name, default in WITHOUT_EFFECT.items():
            setattr(self, name, copy.copy(default))

    @property
    def no_grad(self) -> int:
        """Whether autograd is off. Each thread has its own."""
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
        device = device_named(name)
        device.check_available()
        PLACEMENT.device = device
        if not is_gpu(device):
            self._host = name

    @property
    def use_cuda(self) -> int:
        """Whether the device is the GPU. Without one, setting it warns once and it stays 0."""
        return int(is_gpu(PLACEMENT.device))

    @use_cuda.setter
    def use_cuda(self, value: int) -> None:
        if bool(value) == is_gpu(PLACEMENT.device):
            return
        try:
            self.device = "cuda" if value else self._host
        except DeviceError as error:
            if not value:
                raise
            if not self._has_warned:
                self._has_warned = True
                message = f"use_cuda is set, but jitloom stays on the CPU: {error}"
                warnings.warn(message, stacklevel=2)

    use_device = use_acl = use_rocm = use_cuda

    @property
    def _placement(self) -> tuple[Device, str]:
        return PLACEMENT.device, self._host

    @_placement.setter
    def _placement(self, state: tuple[Device, str]) -> None:
        PLACEMENT.device, self._host = state

    @property
    def device_id(self) -> int:
        """Which of the visible GPUs is used. It can change until one has been computed on."""
        return self._device_id

    @device_id.setter
    def device_id(self, number: int) -> None:
        # Jittor's programs also name the one GPU that they have made visible by its outer number.
        is_only = os.environ.get("CUDA_VISIBLE_DEVICES") == str(number)
        if number >= 0 and not is_only and gpu_count():
            from jitloom._engine.backends.cuda.driver import driver  # noqa: PLC0415 - needs a GPU

            driver().select(number)
        self._device_id = number

    @property
    def lazy_execution(self) -> int:
        """At 0, each op is computed at its call, and so raises there."""
        return int(not self._is_eager)

    @lazy_execution.setter
    def lazy_execution(self, value: int) -> None:
        if self._is_eager == bool(value):
            self._is_eager = not value
            OBSERVERS.observe_ops(_compute_now, self._is_eager)

    @property
    def no_fuse(self) -> int:
        """Whether each op gets kernels of its own. It is then computed at its call."""
        return int(self._is_unfused)

    @no_fuse.setter
    def no_fuse(self, value: int) -> None:
        if self._is_unfused != bool(value):
            self._is_unfused = bool(value)
            OBSERVERS.observe_ops(_compute_now, self._is_unfused)

    @property
    def th_mode(self) -> int:
        """Whether, as in PyTorch, a new Var has no gradient until `requires_grad` is set."""
        return CONTEXT.stops_new_leaves

    @th_mode.setter
    def th_mode(self, value: int) -> None:
        set_mode("stops_new_leaves", int(bool(value)))  # which converted functions are guarded on
        VarBase._tracks_by_default = not value

    @property
    def cache_path(self) -> str:
        """The folder of compiled kernels, which `JITLOOM_CACHE` sets."""
        return str(cache_root())

    @property
    def cuda_allow_tf32(self) -> int:
        """Whether a GPU may round the operands of float32 contractions to TF32."""
        return int(SETTINGS.allow_tf32)

    @cuda_allow_tf32.setter
    def cuda_allow_tf32(self, value: int) -> None:
        SETTINGS.allow_tf32 = bool(value)

    use_tensorcore = cuda_allow_tf32

    cpu_mem_limit = _memory_limit("cpu_mem_limit")
    """The resident bytes past which arrays are swapped to the disk, or -1."""
    device_mem_limit = _memory_limit("device_mem_limit")
    """The bytes on the GPU past which arrays move to the host, or -1."""

    allow_winograd = _switch(SETTINGS, "allow_winograd")
    """Whether a convolution may use Winograd's algorithm, which rounds differently."""
    debug_passes = _forwarded(SETTINGS, "debug_passes")
    """Words for the compiler: "time", "print", "verify", and "-fuse" to skip the pass "fuse"."""

    @property
    def exclude_pass(self) -> str:
        """The passes that `debug_passes` skips, as "fuse,unroll"."""
        return ",".join(word[1:] for word in _words(self.debug_passes) if word[0] == "-")

    @exclude_pass.setter
    def exclude_pass(self, names: str) -> None:
        others = [word for word in _words(self.debug_passes) if word[0] != "-"]
        self.debug_passes = ",".join([*others, *(f"-{name}" for name in _words(names))])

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
    _amp = property(lambda _: CONTEXT.amp_flags, lambda _, state: _set_amp(*state))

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

    profiler_enable = _switch(profiler, "enabled")
    """Whether `profiler` is timing kernels."""
    profiler_warmup = _forwarded(profiler, "_warmup")
    """How often the profiler runs each kernel before it times it."""
    profiler_rerun = _forwarded(profiler, "_rerun")
    """How many more times it times each."""
    profiler_record_shape = _forwarded(profiler, "_record_shape")
    """Whether the names in its report have the operands' shapes."""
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


def _read_environment() -> None:
    """As in Jittor, `use_cuda=1 python train.py` sets a flag. `device_id` comes before that."""
    for name in dir(Flags):
        if name not in os.environ or name[0] == "_" or name in _NOT_FROM_ENVIRONMENT:
            continue
        text, kind = os.environ[name], type(getattr(flags, name))
        try:
            if kind in (int, str):
                setattr(flags, name, kind(text))
        except ValueError as error:
            raise ValueError(f"The environment sets the flag {name} to {text!r}: {error}") from None


@pure
def automatic_float() -> str:
    return flags.amp_dtype if flags.amp_reg & PREFER_16_BITS else "float32"


def compiler_options(*others: Mapping[str, Any], for_cuda: bool = False) -> tuple[str, ...]:
    """`cc_flags` or `nvcc_flags`, and the "FLAGS:" keys of `compile_options` and of `others`."""
    keys = dict.fromkeys(key for each in (flags.compile_options, *others) for key in each)
    chosen = [key.removeprefix("FLAGS:") for key in keys if key.startswith("FLAGS:")]
    compiler = (f"--compiler={flags.cc_path}",) if flags.cc_path else ()
    return compiler + _arguments(flags.nvcc_flags if for_cuda else flags.cc_flags, *chosen)


@pure
def _arguments(*texts: str) -> tuple[str, ...]:
    return tuple([word for text in texts for word in shlex.split(text)])


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


class flag_scope(ContextDecorator):  # noqa: N801 - Jittor's name
    """Set flags inside a `with` block or a decorated function, and restore them afterwards."""

    def __init__(self, **jt_flags: Any) -> None:
        self._wanted = jt_flags
        self._saved: dict[int, list[tuple[dict[str, Any], dict[str, Any], frozenset[str]]]] = {}

    def __enter__(self) -> None:
        own: dict[str, Any] = {}
        shared: dict[str, Any] = {}
        outer = scoped = CONTEXT.scoped
        for name in self._wanted:
            state = _STATE_OF_FLAG.get(name, name)
            if state in _THREAD_MODES:
                own[state], scoped = getattr(flags, state), scoped | _THREAD_MODES[state]
            else:
                shared[state] = getattr(flags, state)
        self._saved.setdefault(threading.get_ident(), []).append((own, shared, outer))
        scope_modes(scoped)
        try:
            if shared:
                _open_shared(shared, self._wanted)
            else:
                _set(self._wanted)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        stack = self._saved[threading.get_ident()]
        own, shared, outer = stack.pop()
        _set(own)
        if shared:
            _close_shared(shared)
        scope_modes(outer)
        if not stack:
            del self._saved[threading.get_ident()]


def _set(values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(flags, name, value)


def _open_shared(saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    with LOCK:
        saved.update({state: getattr(flags, state) for state in saved})
        _OPEN_SCOPES.append(saved)
        _set(wanted)


def _close_shared(saved: dict[str, Any]) -> None:
    """Threads close scopes in any order. A later one that is still open restores in its place."""
    with LOCK:
        position = [each is saved for each in _OPEN_SCOPES].index(True)
        del _OPEN_SCOPES[position]
        for state, value in saved.items():
            later = next((each for each in _OPEN_SCOPES[position:] if state in each), None)
            if later is None:
                setattr(flags, state, value)
            else:
                later[state] = value


class no_grad(flag_scope):  # noqa: N801
    """A scope that turns autograd off: no gradient can be taken through its results."""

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


_read_environment()
