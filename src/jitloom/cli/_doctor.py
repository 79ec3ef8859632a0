"""Check what jitloom can use on this machine, and say how to mend what is lacking.

The exit status is 1 only if something is broken, not if a GPU or MPI is absent.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
import textwrap
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jitloom._engine.backends.cpu import host
from jitloom._engine.backends.cpu.toolchain import CBuilder
from jitloom._engine.backends.cuda import cublas, cudnn, nvrtc
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.host import find_compiler, usable_cpus
from jitloom._engine.backends.kernel_cache import kernel_cache
from jitloom._engine.errors import CompileError, DeviceError
from jitloom._version import __version__
from jitloom.cli._cache import cached_files, summary
from jitloom.cli._main import UsageError
from jitloom.cli._torchrun import find_mpiexec
from jitloom.insight._tables import counted, in_units

WIDTH = 100
VERSION_SECONDS = 30


class Finding(NamedTuple):
    state: Literal["ok", "lacking", "broken"]
    fact: str
    remedy: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _compiler() -> Finding:
    """Compiles and calls a function, with the flags of real kernels and past the cache."""
    try:
        binary = CBuilder().compile("int successor(int n) { return n + 1; }")
    except CompileError as error:
        return Finding("broken", str(error))
    name = _named(find_compiler())
    with tempfile.TemporaryDirectory(prefix="jitloom-") as folder:
        library = Path(folder, "probe.so")
        library.write_bytes(binary)
        try:
            works = ctypes.CDLL(str(library)).successor(1) == 2
        except (OSError, AttributeError) as error:
            remedy = "Set CC to a compiler for this machine, or TMPDIR to a folder without noexec."
            return Finding("broken", f"What {name} makes cannot be loaded: {error}.", remedy)
    if not works:
        return Finding("broken", f"{name} makes wrong code.", "Set CC to a working GCC or Clang.")
    return Finding("ok", name)


def _cxx_compiler() -> Finding:
    try:
        return Finding("ok", _named(find_compiler("C++")))
    except CompileError as error:
        return Finding("lacking", str(error), "Only custom ops in C++ need it.")


def _named(command: list[str]) -> str:
    try:
        said = subprocess.run(
            [*command, "--version"], capture_output=True, timeout=VERSION_SECONDS, check=False
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        said = ""
    return ", ".join([shlex.join(command), *said.splitlines()[:1]])


def _vectors() -> Finding:
    found = host.instruction_set()
    fact = f"{found.name}, {32 * found.lanes} bits"
    if found is not host.BASELINE:
        return Finding("ok", fact)
    return Finding(
        "lacking",
        f"{fact}, so products are several times slower than with AVX2.",
        "In a virtual machine, pass the host's CPU model through; on a Mac, use an arm64 Python.",
    )


def _threads() -> Finding:
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        threads, cpus = host.thread_count.__wrapped__(), usable_cpus()
    fact = f"{counted(threads, 'thread')} on {counted(cpus, 'usable CPU')}"
    if complaints:
        return Finding("lacking", f"{fact}. {complaints[0].message}", "Correct it, or unset it.")
    if threads != cpus:
        return Finding("lacking", f"{fact}.", "Unset OMP_NUM_THREADS for one thread on each.")
    return Finding("ok", fact)


def _gpu() -> Finding:
    try:
        gpu = driver()
        name = gpu.cuDeviceGetName(256, gpu.device).partition(b"\0")[0].decode(errors="replace")
        _, total = gpu.cuMemGetInfo()
        compiler, architecture = ".".join(map(str, nvrtc.version())), nvrtc.architecture()
        cublas.Cublas(), cudnn.Cudnn()
    except (DeviceError, CompileError) as error:
        return Finding("lacking", str(error))
    fact = f"{name} ({architecture}, {in_units(total)}), with NVRTC {compiler}, cuBLAS, cuDNN"
    return Finding("ok", fact + f"; the first of {gpu.count}" * (gpu.count > 1))


def _mpi() -> Finding:
    """Imports nothing of mpi4py, since that would start MPI."""
    try:
        fact = f"mpi4py {metadata.version('mpi4py')}"
    except metadata.PackageNotFoundError:
        remedy = 'To train in several processes, run `pip install ".[mpi]"` in a clone of jitloom.'
        return Finding("lacking", "mpi4py is not installed.", remedy)
    if launcher := find_mpiexec():
        return Finding("ok", f"{fact}, {launcher}")
    remedy = "Run `pip install mpich`, or put your cluster's MPI on the PATH."
    return Finding("lacking", f"{fact}, but no mpiexec.", remedy)


def _cache() -> Finding:
    folder = kernel_cache().folder
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        fact = f"{folder} cannot be written ({error.strerror}), so every run compiles anew."
        return Finding("lacking", fact, "Set JITLOOM_CACHE to a writable folder.")
    if os.statvfs(existing).f_flag & getattr(os, "ST_NOEXEC", 0):
        remedy = "Set JITLOOM_CACHE to a folder that allows running programs."
        return Finding("broken", f"{folder} is mounted with noexec.", remedy)
    try:
        return Finding("ok", f"{folder}, {summary(cached_files())}")
    except UsageError as error:
        return Finding("lacking", str(error), "Set JITLOOM_CACHE to a folder of your own.")


CHECKS: dict[str, Callable[[], Finding]] = {
    "C compiler": _compiler,
    "C++ compiler": _cxx_compiler,
    "Vectors": _vectors,
    "Threads": _threads,
    "GPU": _gpu,
    "MPI": _mpi,
    "Cache": _cache,
}


def run(arguments: argparse.Namespace) -> None:
    versions = f"Python {platform.python_version()}, NumPy {np.__version__}"
    print(f"jitloom {__version__}, {versions}, {platform.system()} {platform.machine()}\n")
    broken = []
    for name, check in CHECKS.items():
        finding = check()
        label = f"{name:<14}{finding.state:<9}"
        lines = [
            line
            for paragraph in (*finding.fact.splitlines(), finding.remedy)
            for line in textwrap.wrap(
                paragraph, WIDTH - len(label), break_long_words=False, break_on_hyphens=False
            )
        ]
        print(label + f"\n{' ' * len(label)}".join(lines), flush=True)
        broken += [name] * (finding.state == "broken")
    if broken:
        raise UsageError(f"Kernels cannot run until this is mended: {', '.join(broken)}.")
