"""Write a model as a shared library and its header."""

from __future__ import annotations

import io
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from jitloom._engine.atomic_file import replacing
from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.cpu.host import InstructionSet, cross_compile_for, instruction_set
from jitloom._engine.backends.cpu.toolchain import FLAGS, CBuilder
from jitloom._engine.backends.host import find_compiler, run_compiler
from jitloom._engine.backends.kernel_cache import Builder, KernelSource
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.errors import CompileError
from jitloom._engine.ir.composite import Composite
from jitloom._interop.exported_model import ExportedModel
from jitloom._interop.native.instruction_sets import instruction_set_named
from jitloom._interop.native.literals import string
from jitloom._interop.native.program import ProgramWriter
from jitloom._interop.native.weights import WeightSection

_HIDING = "-fvisibility=hidden", "-ffunction-sections"
# The pool's threads outlive a `dlclose`, so their code must too.
_LINKING = "-Wl,--gc-sections", "-Wl,-z,nodelete", "-Wl,-z,noexecstack", "-lm", "-pthread"
_WEIGHTS = """\
.pushsection .lrodata, "a"
.balign 4096
.globl jitloom_weights
.hidden jitloom_weights
jitloom_weights: .incbin {}
.popsection
"""
"""The linker puts that section last, so it may be larger than the 2 GiB that code can reach."""


def write(
    model: ExportedModel,
    path: Path,
    *,
    instruction_set: str | None = None,
    specialize: Sequence[Mapping[str, int]] = (),
) -> None:
    if sys.platform != "linux":
        raise NotImplementedError("export writes native libraries on Linux only.")
    prefix = re.sub(r"^(?=\d)", "model_", re.sub(r"\W", "_", path.stem, flags=re.ASCII))
    job = _Job(model, prefix, specialize, instruction_set_named(instruction_set))
    with replacing(path.with_suffix(".h")) as header_file, replacing(path) as library_file:
        header, library = job.run()
        header_file.write(header.encode())
        header_file.flush()  # so that a full disk fails before either file is replaced
        library_file.write(library)


class _Job(NamedTuple):
    model: ExportedModel
    prefix: str
    specialize: Sequence[Mapping[str, int]]
    target: InstructionSet

    def run(self) -> tuple[str, bytes]:
        """The header and the library."""
        if self.target != instruction_set():
            return _in_new_process(self)
        with tempfile.TemporaryDirectory(prefix="jitloom-") as folder:
            with (weights := Path(folder, "weights")).open("wb") as file, LOCK:
                section = WeightSection(file)
                program = ProgramWriter(self.model, self.prefix, self.specialize, section)
                source = program.source()
            source += f"__asm__({string(_WEIGHTS.format(string(str(weights))))});\n"
            objects = _objects(program.variants.kernels, Path(folder))
            # Without the instruction set's flags, so that any processor gets as far as the refusal.
            command = [*find_compiler(), *FLAGS, "-O1", *_HIDING]
            return program.header(), run_compiler(
                "C", command, {"model.c": source}, [*objects, *_LINKING]
            )


def _objects(kernels: Iterable[KernelSource], folder: Path) -> list[str]:
    contents = dict.fromkeys(_ObjectBuilder().build(kernels).values())
    paths = [folder / f"{n}.o" for n in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return list(map(str, paths))


class _ObjectBuilder(Builder[bytes]):
    """Gives an object file that has each kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._backend, self._contents = CBuilder(), dict[Path, bytes]()
        self._command = [*(x for x in self._backend.command if x != "-shared"), "-c", *_HIDING]

    @cached_property
    def identity(self) -> str:
        return f"{self._backend.identity} {self._command}"

    def compile(self, unit: str) -> bytes:
        """Two files from the cache may have the same kernel, so all are weak."""
        names = dict.fromkeys(re.findall(r"\bkernel_[0-9a-f]{16}\b", unit))
        weak = "".join(f"#pragma weak {name}\n" for name in names)
        return run_compiler("C", self._command, {"kernels.c": weak + unit}, [])

    def load(self, binary: Path, name: str) -> bytes:
        if binary not in self._contents:
            self._contents[binary] = binary.read_bytes()
        return self._contents[binary]


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """A stage's composite is a closure, and only serves to run it lazily."""
        return (type(None), ()) if isinstance(obj, Composite) else NotImplemented


def _in_new_process(job: _Job) -> tuple[str, bytes]:
    """A process plans for one instruction set."""
    request = io.BytesIO()
    settings = {name: getattr(SETTINGS, name) for name in ("allow_winograd", "debug_passes")}
    for part in (job.target, settings), job:
        _Pickler(request, pickle.HIGHEST_PROTOCOL).dump(part)
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
    command = [sys.executable, "-c", code, *map(str, sys.path)]
    done = subprocess.run(command, input=request.getbuffer(), stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise CompileError(f"The process that builds the library ended with {done.returncode}.")
    result: tuple[str, bytes] | Exception = pickle.loads(done.stdout)
    if isinstance(result, Exception):
        raise result
    return result


def serve() -> None:
    target, settings = pickle.load(sys.stdin.buffer)
    cross_compile_for(target)
    for name, value in settings.items():
        setattr(SETTINGS, name, value)
    try:
        result = pickle.load(sys.stdin.buffer).run()
    except Exception as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)
