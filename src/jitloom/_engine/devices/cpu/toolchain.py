"""Find a C compiler, run it, and load what it made."""

from __future__ import annotations

import ctypes
import platform
import sys
from functools import cached_property
from pathlib import Path

from jitloom._engine.devices.building import Builder
from jitloom._engine.devices.cpu.host import instruction_set
from jitloom._engine.devices.host_compilers import find_compiler
from jitloom._engine.errors import CompileError

FLAGS = (
    *("-O2", "-std=gnu11", "-shared", "-fPIC", "-w", "-Wno-psabi", "-fwrapv", "-g0"),
    # Results must not depend on what was fused: no contraction, and none of fast-math.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
)


class CBuilder(Builder[int]):
    """Gives the address of each kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._libraries: dict[Path, ctypes.CDLL] = {}

    @cached_property
    def command(self) -> list[str]:
        isa = instruction_set()
        return [*find_compiler(), *FLAGS, *isa.flags, f"-DLANES={isa.lanes}"]

    @cached_property
    def identity(self) -> str:
        program = Path(self.command[0]).resolve().stat()
        version = program.st_size, program.st_mtime
        return f"{self.command} {version} {platform.machine()} {sys.platform}"

    def compile(self, unit: str) -> bytes:
        import subprocess  # noqa: PLC0415 - a warm start needs neither
        import tempfile  # noqa: PLC0415

        with tempfile.TemporaryDirectory(prefix="jitloom-") as folder:
            source, library = Path(folder, "kernels.c"), Path(folder, "kernels.so")
            source.write_text(unit, "utf-8")
            command = [*self.command, str(source), "-o", str(library), "-lm", "-pthread"]
            try:
                result = subprocess.run(
                    command, capture_output=True, text=True, errors="replace", check=False
                )
            except OSError as error:
                raise CompileError(f"The C compiler {command[0]} cannot run: {error}") from None
            if result.returncode or not library.exists():
                raise CompileError(
                    f"The C compiler {command[0]} failed with status {result.returncode}:\n"
                    f"{result.stderr[:4000]}",
                    hint="Set CC to a working GCC or Clang.",
                )
            return library.read_bytes()

    def load(self, binary: Path, name: str) -> int:
        if binary not in self._libraries:
            try:
                self._libraries[binary] = ctypes.CDLL(str(binary))
            except OSError as error:
                raise CompileError(
                    f"A compiled kernel cannot be loaded: {error}.",
                    hint="Set JITLOOM_CACHE to a folder that allows running programs.",
                ) from None
        return ctypes.cast(self._libraries[binary][name], ctypes.c_void_p).value or 0
