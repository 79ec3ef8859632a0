"""Run `cuda_src` without nvcc, by splitting it between NVRTC and the host's C++ compiler.

On the host each kernel becomes a function that passes its name and its arguments to the driver, so
C++ itself converts the arguments and deduces template parameters.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from jitloom._engine.backends import device_named
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.cuda.nvrtc import CudaBuilder, compile_cubin, version
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.memory import Memory
from jitloom._engine.errors import CompileError, DeviceError, JitloomError
from jitloom._engine.ir.dtypes import INT32
from jitloom._jittor.custom import frame
from jitloom._jittor.custom.code import CALL_BODY, Code, Expansion, Signature, as_bits, signature_of
from jitloom._jittor.custom.frame import Array
from jitloom._jittor.custom.preprocessor import (
    DIRECTIVE,
    LITERAL,
    Item,
    blanked,
    closing,
    items,
    line_marker,
    masked,
    parameters,
    quoting,
    without_comments,
)
from jitloom._jittor.custom.toolchain import entry_point, include_folders, preamble

_INCLUDE = re.compile(r'(?m)^[ \t]*#\s*include\s*["<]([^">\n]+)[">].*')
_BUILT_IN = re.compile(r"(cuda(_\w+)?|device_\w+|math_(functions|constants)|vector_\w+)\.h")
_TOOLKIT = re.compile(r"(thrust|cub|cuda)/|(cublas|cudnn|curand|cufft|cusparse|mma|cooperative_)")
_LAUNCH = re.compile(rf"{LITERAL}|<<<(?P<shape>(?s:.*?))>>>(?P<gap>[\s\\]*)\((?P<none>\s*\))?")
_UNSHARED = re.compile(r"\b(const|constexpr|__constant__|__shared__)\b")
"""Each kernel is a module of its own, which makes no difference to such variables."""
_LAST_NAME = re.compile(r"\b(\w++\s*+(<[^<]*>)?)$")
_DECLARATION = re.compile(r"(template|typedef|using|constexpr|namespace)\b")


class Split(NamedTuple):
    device: str
    host_header: str
    host_body: str


def split(header: str, body: str, folders: Sequence[Path]) -> Split:
    """Both texts have had their macros expanded. Quoted includes are looked for in `folders`."""
    seen: set[Path] = set()
    header, body = (_with_includes(text, folders, seen) for text in (header, body))
    spaces = _ExecutionSpaces(header + body)
    hoisted, body = _hoist(body, spaces)
    includes = "".join(f"{match[0]}\n" for match in _INCLUDE.finditer(hoisted))
    shared = f"{header}\n{includes}namespace jittor {{{_INCLUDE.sub('', hoisted)}}}\n"
    # Names with internal linkage cannot be asked of the driver.
    shared = re.sub(r"\bnamespace(\s*\{)", r"inline namespace jitloom_unnamed\1", shared)
    device, host = _Splitter(shared, spaces).split(0, len(shared), "")
    return Split(_INCLUDE.sub("", device), _with_launches(host), _with_launches(body))


def _place(text: str, position: int) -> tuple[int, str]:
    """The line and the label that the compiler would report for a position."""
    *_, marker = re.finditer(r'(?m)^#line (\d+) "(.*)"\n', text[:position])
    return int(marker[1]) + text.count("\n", marker.end(), position), marker[2]


def _error(text: str, position: int, problem: str) -> CompileError:
    line, label = _place(text, position)
    return CompileError(f"{label}:{line}: error: {problem}")


def _with_includes(text: str, folders: Sequence[Path], seen: set[Path]) -> str:
    """The user's own headers are pasted in, once each, since they need splitting too."""

    def pasted(match: re.Match[str]) -> str:
        name = match[1]
        path = next(
            (p for f in (*folders, Path("/")) if (p := (f / name).resolve()).is_file()), None
        )
        if _BUILT_IN.fullmatch(name) or path in seen:
            return ""
        if path is None:
            if _TOOLKIT.match(name):
                raise _error(text, match.start(), f"{name} needs nvcc, which jitloom does not use")
            return match[0]
        seen.add(path)
        content = re.sub(r"#\s*pragma\s+once", "", without_comments(path.read_text("utf-8")))
        inner = _with_includes(line_marker(1, str(path)) + content, [path.parent, *folders], seen)
        return inner + line_marker(*_place(text, match.start()))

    return _INCLUDE.sub(pasted, text)


def _with_launches(text: str) -> str:
    def call(match: re.Match[str]) -> str:
        if match["shape"] is None:
            return match[0]
        return f"(jittor::detail::Launch({match['shape']}){match['gap']}{match['none'] or ', '}"

    return _LAUNCH.sub(call, text)


class _ExecutionSpaces:
    """Finds CUDA's execution space specifiers, also those that a macro expands to."""

    def __init__(self, text: str) -> None:
        self.words = {word: {word} for word in ("__host__", "__device__", "__global__")}
        self.words["__device__"] |= {"__constant__", "__shared__"}
        for directive in re.findall(DIRECTIVE, text):
            if macro := re.match(r"(?s)\s*#\s*define\s+(\w+)\s(.*)", directive):
                for words in self.words.values():
                    if not words.isdisjoint(re.findall(r"\w+", macro[2])):
                        words.add(macro[1])

    def of(self, text: str) -> set[str]:
        found = set(re.findall(r"\w+", text))
        return {space for space, words in self.words.items() if words & found}


def _hoist(body: str, spaces: _ExecutionSpaces) -> tuple[str, str]:
    """The device code of a body, with the declarations before it, and then what remains."""
    mask = masked(body)
    every = list(items(mask, 0, len(body)))
    on_device = [i for i in every if spaces.of(mask[i.start : i.end] if i.is_class else i.head)]
    last = on_device[-1].start if on_device else -1
    hoisted, remaining, done = [], [], 0
    for item in every:
        gap, text = body[done : item.start], body[item.start : item.end]
        declares = item.is_class or _DECLARATION.match(item.head)
        moves = item in on_device or (declares and item.start < last)
        hoisted += [gap, text if moves else blanked(text)]
        remaining += [gap, blanked(text) if moves else text]
        done = item.end
    return "".join([*hoisted, body[done:]]), _INCLUDE.sub("", "".join([*remaining, body[done:]]))


class _Splitter:
    def __init__(self, text: str, spaces: _ExecutionSpaces) -> None:
        self.text, self.mask, self.spaces = text, masked(text), spaces

    def split(self, start: int, end: int, scope: str | None) -> tuple[str, str]:
        """A span as the device and as the host see it. Inside a class, `scope` is None."""
        device, host = [], []
        for item in items(self.mask, start, end):
            gap = self.text[start : item.start]
            own_device, own_host = self._item(item, scope)
            device += [gap, own_device]
            host += [gap, own_host]
            start = item.end
        return "".join([*device, self.text[start:end]]), "".join([*host, self.text[start:end]])

    def _item(self, item: Item, scope: str | None) -> tuple[str, str]:
        text, spaces = self.text[item.start : item.end], self.spaces.of(item.head)
        block = re.fullmatch(r"(?:inline\s+)?namespace\s+([\w:]+)|extern", item.declarator)
        if item.brace and (block or (item.is_class and "enum" not in item.head.split())):
            close = closing(self.mask, item.brace) or item.end
            inner = f"{scope}::{block[1]}" if block and block[1] else scope if block else None
            before, after = self.text[item.start : item.brace + 1], self.text[close : item.end]
            device, host = self.split(item.brace + 1, close, inner)
            return before + device + after, before + host + after
        if "__global__" in spaces:
            head = re.sub(r"\b(static|inline)\b", "", text[: len(item.head)])
            return head + text[len(item.head) :], self._stub(item, scope or "")
        if "__device__" in spaces:
            if not item.is_function and not _UNSHARED.search(item.head):
                problem = "kernels cannot share a __device__ variable; use cudaMalloc"
                raise _error(self.text, item.start, problem)
            return text, text if "__host__" in spaces else blanked(text)
        is_free = scope is not None and item.is_function and "constexpr" not in item.head
        uses_library = not item.is_function and re.search(r"\bstd::(?!\w+_t\b)", item.head)
        is_host_only = spaces or is_free or uses_library or "<<<" in text
        return blanked(text) if is_host_only else text, text

    def _stub(self, item: Item, scope: str) -> str:
        close = self.mask.rfind(")", item.start, item.start + len(item.head))
        opens = (n for n in range(item.start, close) if self.mask[n] == "(")
        start = next((n for n in opens if closing(self.mask, n) == close), None)
        name = start and _LAST_NAME.search(self.mask[item.start : start].rstrip())
        if not start or not name:
            raise _error(self.text, item.start, "__global__ must be on a function")
        declared = parameters(self.mask[start + 1 : close])
        template = parameters(item.template.partition("<")[2][:-1])
        if not all(each for _, each, _ in (*declared, *template)):
            raise _error(self.text, item.start, f"each parameter of {name[1]} needs a name")
        head = self.text[item.start : start + 1] + "const jittor::detail::Launch& jitloom_launch"
        head += (
            ", " + self.text[start + 1 : close]
            if declared
            else "\n" * self.text.count("\n", start, close)
        )
        if item.brace is None:
            return head + self.text[close : item.end]
        addresses = [f"(void*)&{each}{'...' * ('...' in type)}" for type, each, _ in declared]
        spelled = [
            f"jitloom_spelled<{each}>(){'...' * ('...' in type)}" for type, each, _ in template
        ]
        call = f'"{scope}::{name[1].strip()}", {{{", ".join(spelled)}}}, {{{", ".join(addresses)}}}'
        return f"{head}) {{ jitloom_launch.run({call}); }}{blanked(self.text[close : item.end])}"


OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "-w")
_NVRTC_ONLY = ("--use_fast_math", "--fmad", "--ftz", "--prec-", "--maxrregcount", "-lineinfo")
_NVCC_ONLY = (
    "--expt-",
    "--extended-lambda",
    "-arch",
    "-gencode",
    "-Xptxas",
    "-Xcudafe",
    "-Xcompiler",
    "--compiler-options",
    "-allow-unsupported",
    "-code",
    "--gpu-",
    "arch=",
    "sm_",
    "compute_",
)
HOST_TO_DEVICE, DEVICE_TO_HOST, _DEVICE_TO_DEVICE = 1, 2, 3
_DEFAULT_SHARED_BYTES = 48 << 10
_ATTACH = "jittor::detail::gpu = (jittor::detail::Gpu*)jitloom_frame->context;"
_PROBE = "\n__global__ void jitloom_probe() {}\n"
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

    def prepare(self, code: Code, signature: Signature) -> None:
        """A kernel is compiled at its launch, so one that does nothing stands for them all."""
        program = translate(code, signature)
        with quoting(code.texts):
            _kernel(program._replace(unit=program.unit + _PROBE), b"jitloom_probe")

    def differs(self, a: Array, b: Array) -> bool:
        flag, found = Array(device_named("cuda").pool.allocate(4), (1,), INT32), c_int()
        self.fill(flag.memory.address, 0, 4)
        comparison = Code(_DIFFERS, "compare_input", "", "header")
        self.run(comparison, [as_bits(a), as_bits(b)], [flag], {})
        self.copy(ctypes.addressof(found), flag.memory.address, 4, DEVICE_TO_HOST)
        return bool(found.value)

    def run(
        self, code: Code, inputs: list[Array], outputs: list[Array], data: Mapping[str, float]
    ) -> list[Array]:
        self.program = translate(code, signature_of(inputs, outputs))
        table = frame.descriptors([*inputs, *outputs])
        try:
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

    def copy(self, target: int, source: int, count: int, kind: int = _DEVICE_TO_DEVICE) -> None:
        if not count:
            return
        gpu = driver()
        names = {HOST_TO_DEVICE: "HtoD", DEVICE_TO_HOST: "DtoH", _DEVICE_TO_DEVICE: "DtoD"}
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
