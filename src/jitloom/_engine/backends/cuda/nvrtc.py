"""Compile CUDA C with NVRTC, and load the result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jitloom._engine.backends.cuda.driver import bindings, driver, missing_wheel
from jitloom._engine.backends.kernel_cache import Builder
from jitloom._engine.errors import CompileError, DeviceError

# As on the CPU, no fused multiply-add: a value that is computed twice must come out the same.
OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space", "-w")


def _call(name: str, *args: Any) -> list[Any]:
    try:
        status, *results = getattr(bindings("nvrtc"), name)(*args)
    except RuntimeError as error:
        if isinstance(error, DeviceError):
            raise
        raise missing_wheel("NVRTC", "nvidia-cuda-nvrtc") from error
    if status:
        raise CompileError(f"{name} failed with {status.name}.")
    return list(results)


def version() -> tuple[int, ...]:
    return tuple(_call("nvrtcVersion"))


def architecture() -> str:
    """The GPU's. Raises `DeviceError` unless NVRTC can compile for it."""
    own, (supported,) = driver().capability, _call("nvrtcGetSupportedArchs")
    if own not in supported:
        is_old = own < min(supported)
        raise DeviceError(
            f"The GPU has compute capability {own / 10}, but NVRTC compiles only for "
            f"{', '.join(str(each / 10) for each in supported)}.",
            hint="Use a newer GPU." if is_old else "Update the nvidia-cuda-nvrtc package.",
        )
    return f"sm_{own}"


def compile_cubin(
    unit: str, architecture: str, options: Sequence[str] = OPTIONS, names: Sequence[str] = ()
) -> tuple[bytes, list[str]]:
    """Machine code for an architecture such as "sm_90", and the linker's name for each of `names`.

    It needs no GPU.
    """
    (program,) = _call("nvrtcCreateProgram", unit.encode(), b"kernels.cu", 0, [], [])
    try:
        for name in names:
            _call("nvrtcAddNameExpression", program, name.encode())
        flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *options)]
        try:
            _call("nvrtcCompileProgram", program, len(flags), flags)
        except CompileError as error:
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"{error}\n{log[:4000]}") from None
        lowered = [_call("nvrtcGetLoweredName", program, n.encode())[0].decode() for n in names]
        return _fetch(program, "CUBIN"), lowered
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(program: Any, what: str) -> bytes:
    content = bytearray(_call(f"nvrtcGet{what}Size", program)[0])
    _call(f"nvrtcGet{what}", program, content)
    return bytes(content)


class CudaBuilder(Builder[Any]):
    """Gives the driver's handle for each kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._modules: dict[Path, Any] = {}

    @cached_property
    def architecture(self) -> str:
        return architecture()

    @cached_property
    def identity(self) -> str:
        return f"nvrtc {version()} {self.architecture} {OPTIONS}"

    def compile(self, unit: str) -> bytes:
        return compile_cubin(unit, self.architecture)[0]

    def load(self, binary: Path, name: str) -> Any:
        gpu = driver()
        if binary not in self._modules:
            self._modules[binary] = gpu.cuModuleLoadData(binary.read_bytes())
        return gpu.cuModuleGetFunction(self._modules[binary], name.encode())
