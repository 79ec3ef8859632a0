"""Run `cuda_src` with NVRTC alone: the host part is C++ that calls back to launch the kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import Device
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.cuda.nvrtc import CudaBuilder, compile_cubin, version
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.memory import Memory
from jitloom._engine.errors import DeviceError, JitloomError
from jitloom._engine.ir.dtypes import INT32, DType
from jitloom._engine.ir.node import Shape
from jitloom._jittor.custom import frame
from jitloom._jittor.custom.code import CALL_BODY, Code, Expansion, Signature, as_bits, signature_of
from jitloom._jittor.custom.cuda_split import split
from jitloom._jittor.custom.frame import Array
from jitloom._jittor.custom.syntax import quoting
from jitloom._jittor.custom.toolchain import entry_point, include_folders, preamble

OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "-w")
_NVRTC_ONLY = ("--use_fast_math", "--fmad", "--ftz", "--prec-", "--maxrregcount", "-lineinfo")
_NVCC_ONLY = ("--expt-", "--extended-lambda", "-arch", "-gencode", "-Xptxas", "-Xcudafe")
_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE = 1, 2, 3
_DEFAULT_SHARED_BYTES = 48 << 10
_ATTACH = "jittor::detail::gpu = (jittor::detail::Gpu*)jitloom_frame->context;"
_DIFFERS = """
__global__ void differs(@ARGS_DEF) {
    const int64 step = gridDim.x * blockDim.x;
    for (int64 i = blockIdx.x * blockDim.x + threadIdx.x; i < in0_shape0; i += step)
        if (in0_p[i] != in1_p[i]) out_p[0] = 1;
}
differs<<<std::min<int64>((in0->num + 255) / 256, 4096), 256>>>(@ARGS);
"""


class Program(NamedTuple):
    """The compiled host part of an op, and the source of its kernels."""

    address: int
    unit: str
    options: tuple[str, ...]


@lru_cache(maxsize=1024)
def translate(code: Code, signature: Signature) -> Program:
    """It needs no GPU."""
    for_host = tuple([o for o in code.options if not o.startswith(_NVRTC_ONLY + _NVCC_ONLY)])
    for_device = [o for o in code.options if o.startswith(("-D", "-U", *_NVRTC_ONLY))]
    with quoting(code.texts):
        expansion = Expansion(code, signature)
        parts = split(expansion.header, expansion.body, include_folders(code.options))
        definitions = f"#define JIT_cuda 1\n{expansion.definitions}"
        host = preamble(signature.index_type, "host.h", "cuda_host.h") + definitions
        host += parts.host_header + expansion.function(parts.host_body)
        address = entry_point(host, _ATTACH + CALL_BODY, for_host)
    unit = preamble(signature.index_type, "device.cuh") + definitions + parts.device
    return Program(address, unit, (*OPTIONS, *for_device))


class _KernelBuilder(CudaBuilder):
    """A source is a comment with a kernel's C++ name. Its binary starts with the linker's name."""

    def __init__(self, options: tuple[str, ...]) -> None:
        super().__init__()
        self.options = options

    @cached_property
    def identity(self) -> str:
        return f"custom nvrtc {version()} {self.architecture} {self.options}"

    def compile(self, unit: str) -> bytes:
        name = bytes.fromhex(unit.rpartition("//")[2]).decode()
        cubin, (lowered,) = compile_cubin(unit + "\n", self.architecture, self.options, [name])
        return lowered.encode() + b"\0" + cubin

    def load(self, binary: Path, name: str) -> Any:
        lowered, _, cubin = binary.read_bytes().partition(b"\0")
        gpu = driver()
        return gpu.cuModuleGetFunction(gpu.cuModuleLoadData(cubin), lowered)


_builder = cache(_KernelBuilder)


def _kernel(program: Program, name: bytes) -> Any:
    source = KernelSource(f"//{name.hex()}", program.unit)  # in hex, which the builder leaves alone
    return _builder(program.options).build([source])[source]


class _Callbacks(ctypes.Structure):
    """Mirrors Gpu in cuda_host.h."""

    _fields_ = (
        ("launch", CFUNCTYPE(c_int, c_char_p, POINTER(c_uint), c_void_p)),
        ("fill", CFUNCTYPE(c_int, c_size_t, c_int, c_size_t)),
        ("copy", CFUNCTYPE(c_int, c_size_t, c_size_t, c_size_t, c_int)),
        ("allocate", CFUNCTYPE(c_int, POINTER(c_size_t), c_size_t)),
        ("free", CFUNCTYPE(c_int, c_size_t)),
        ("synchronize", CFUNCTYPE(c_int)),
    )


class GpuRunner:
    """`HostRunner` for `cuda_src`, and its callbacks. The runtime's lock serialises the ops."""

    program: Program

    def __init__(self) -> None:
        self._allocations: dict[int, Memory] = {}
        self._failures: list[BaseException] = []
        self._callbacks = _Callbacks(
            *[field[1](self._guarded(getattr(self, field[0]))) for field in _Callbacks._fields_]
        )

    def _guarded(self, method: Callable[..., None]) -> Callable[..., bool]:
        def call(*args: Any) -> bool:
            try:
                method(*args)
            except BaseException as error:  # it cannot pass through C++, so `run` raises it
                self._failures.append(error)
                return False
            return True

        return call

    @property
    def device(self) -> Device:
        return device_named("cuda")

    def new_array(self, shape: Shape, dtype: DType, start: Array | None = None) -> Array:
        nbytes = frame.capacity_of(shape) * dtype.itemsize
        memory = self.device.pool.allocate(nbytes)
        if start is None:
            self.fill(memory.address, 0, nbytes)
        else:
            self.copy(memory.address, start.memory.address, nbytes, _DEVICE_TO_DEVICE)
        return Array(memory, shape, dtype)

    def differs(self, a: Array, b: Array) -> bool:
        flag = self.new_array((1,), INT32)
        comparison = Code(_DIFFERS, "compare_input", "", "header")
        self.run(comparison, [as_bits(a), as_bits(b)], [flag], {})
        return bool(self.device.read(flag.memory, INT32, 1)[0])

    def run(
        self, code: Code, inputs: list[Array], outputs: list[Array], data: Mapping[str, float]
    ) -> list[Array]:
        self.program = translate(code, signature_of(inputs, outputs))
        table = frame.descriptors([*inputs, *outputs])
        try:
            with frame.profiled(code.label, code.body, inputs, outputs, self.synchronize):
                frame.enter(code.label, self.program.address, table, data, self._callbacks)
        except JitloomError:
            if not self._failures:
                raise
        if self._failures:
            del self._failures[1:]
            with quoting(code.texts):
                raise self._failures.pop()  # a local name for it would keep the arrays in a cycle
        return frame.with_final_shapes(code.label, table[:], inputs, outputs)

    def launch(self, name: bytes, shape: Any, arguments: int | None) -> None:
        *extents, shared = shape[:7]
        if 0 in extents:  # as code that divides an empty array among threads asks for
            return
        gpu, kernel = driver(), _kernel(self.program, name)
        try:
            if shared > _DEFAULT_SHARED_BYTES:
                limit = gpu.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                gpu.cuFuncSetAttribute(kernel, limit, shared)
            gpu.cuLaunchKernel(kernel, *extents, shared, gpu.stream, arguments or 0, 0)
        except DeviceError as error:
            raise DeviceError(
                f"The kernel {name.decode()} cannot be launched with grid {extents[:3]}, "
                f"block {extents[3:]} and {shared} shared bytes: {error}"
            ) from None

    def fill(self, target: int, byte: int, count: int) -> None:
        if count:
            gpu = driver()
            gpu.cuMemsetD8Async(target, byte & 0xFF, count, gpu.stream)

    def copy(self, target: int, source: int, count: int, kind: int) -> None:
        if not count:
            return
        gpu = driver()
        names = {_HOST_TO_DEVICE: "HtoD", _DEVICE_TO_HOST: "DtoH", _DEVICE_TO_DEVICE: "DtoD"}
        getattr(gpu, f"cuMemcpy{names.get(kind, '')}Async")(target, source, count, gpu.stream)
        if kind != _DEVICE_TO_DEVICE:
            gpu.synchronize()

    def allocate(self, result: Any, count: int) -> None:
        memory = device_named("cuda").pool.allocate(count)
        self._allocations[memory.address] = memory
        result[0] = memory.address

    def free(self, address: int) -> None:
        if address and self._allocations.pop(address, None) is None:
            raise DeviceError(f"cudaFree got {address:#x}, which cudaMalloc did not give.")

    def synchronize(self) -> None:
        driver().synchronize()


gpu_runner = cache(GpuRunner)
