"""A double of `cuda.bindings.nvrtc` that compiles for the host."""

# ruff: noqa: N802 - NVIDIA's names

from dataclasses import dataclass, field

from cuda.bindings.nvrtc import nvrtcResult

from emulated_gpu import host_compiler
from emulated_gpu.bindings import Bindings, gives
from emulated_gpu.rules import Refusal, require

ARCHITECTURES = 75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121


@dataclass
class Program:
    text: str
    expressions: list[bytes] = field(default_factory=list)
    log: bytes = b"\0"
    image: bytes = b""


def _fill(buffer, content):
    require(len(buffer) >= len(content), "INVALID_INPUT", "the buffer has the size that was given")
    buffer[: len(content)] = content


class Nvrtc:
    def __init__(self, machine):
        self.machine = machine

    def _program(self, handle):
        return self.machine.find(handle, Program, "INVALID_PROGRAM")

    @gives(2)
    def nvrtcVersion(self):
        """The version is part of each kernel's key, so these never mix with real ones on disk."""
        return "emulated", host_compiler.identity()

    @gives(1)
    def nvrtcGetSupportedArchs(self):
        return list(ARCHITECTURES)

    @gives(1)
    def nvrtcCreateProgram(self, text, name, header_count, headers, header_names):
        assert header_count == len(headers) == len(header_names) == 0, "headers have no double"
        return self.machine.register(Program(f'#line 1 "{name.decode()}"\n{text.decode()}'))

    def nvrtcDestroyProgram(self, program):
        self.machine.destroy(program, Program, "INVALID_PROGRAM")

    def nvrtcAddNameExpression(self, program, expression):
        found = self._program(program)
        require(not found.image, "NO_NAME_EXPRESSIONS_AFTER_COMPILATION", "names come first")
        found.expressions.append(expression)

    def nvrtcCompileProgram(self, program, count, options):
        found = self._program(program)
        require(count == len(options), "INVALID_INPUT", "the options are counted")
        is_known = any(f"--gpu-architecture=sm_{n}".encode() in options for n in ARCHITECTURES)
        require(is_known, "INVALID_OPTION", "machine code is made for a supported architecture")
        self.machine.lock.release()  # programs compile in parallel
        try:
            expressions = [each.decode() for each in found.expressions]
            found.image = host_compiler.compile_module(found.text, expressions)
        except host_compiler.HostCompileError as error:
            found.log = f"{error}\0".encode()
            raise Refusal("COMPILATION") from None
        finally:
            self.machine.lock.acquire()

    @gives(1)
    def nvrtcGetLoweredName(self, program, expression):
        found = self._program(program)
        require(expression in found.expressions, "NAME_EXPRESSION_NOT_VALID", "the name was added")
        return host_compiler.lowered_name(found.expressions.index(expression)).encode()

    @gives(1)
    def nvrtcGetProgramLogSize(self, program):
        return len(self._program(program).log)

    def nvrtcGetProgramLog(self, program, buffer):
        _fill(buffer, self._program(program).log)

    @gives(1)
    def nvrtcGetCUBINSize(self, program):
        return len(self._program(program).image)

    def nvrtcGetCUBIN(self, program, buffer):
        _fill(buffer, self._program(program).image)


def nvrtc_bindings(machine):
    def status_named(status):
        return getattr(nvrtcResult, f"NVRTC_ERROR_{status}" if status else "NVRTC_SUCCESS")

    return Bindings("nvrtc", Nvrtc(machine), machine.call, status_named)
