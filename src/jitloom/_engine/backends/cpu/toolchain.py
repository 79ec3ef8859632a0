"""Find a C compiler, run it, and load what it made."""

from __future__ import annotations

import _ctypes
import ctypes
import platform
import sys
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary, finalize

from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.host import find_compiler, run_compiler
from jitloom._engine.backends.kernel_cache import Builder
from jitloom._engine.errors import CompileError

FLAGS = (
    *("-O2", "-std=gnu11", "-shared", "-fPIC", "-w", "-Wno-psabi", "-fwrapv", "-g0"),
    # Results must not depend on what was fused: no contraction, and none of fast-math.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
)


class _Address(int):
    library: ctypes.CDLL


class CBuilder(Builder[int]):
    """Gives the address of each kernel."""

    unloads = True

    def __init__(self) -> None:
        super().__init__()
        self._libraries: WeakValueDictionary[Path, ctypes.CDLL] = WeakValueDictionary()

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
        return run_compiler("C", self.command, {"kernels.c": unit}, ["-lm", "-pthread"])

    def load(self, binary: Path, name: str) -> int:
        try:
            library = self._libraries.get(binary) or self._open(binary)
            address = _Address(ctypes.cast(library[name], ctypes.c_void_p).value or 0)
        except (OSError, AttributeError) as error:
            raise CompileError(
                f"A kernel that {self.command[0]} compiled cannot be loaded: {error}.",
                hint="Set JITLOOM_CACHE to a folder that allows running programs, "
                "and CC to a compiler for this machine.",
            ) from None
        address.library = library
        return address

    def _open(self, binary: Path) -> ctypes.CDLL:
        library = self._libraries[binary] = ctypes.CDLL(str(binary))
        if self.unloads:
            # Each library takes several of the 65,530 mappings that Linux gives a process.
            finalize(library, _ctypes.dlclose, library._handle).atexit = False
        return library
