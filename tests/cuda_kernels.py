"""Compile the CUDA kernels of many checks together, since starting a compiler is expensive."""

from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from emulated_gpu import new_gpu
from emulated_gpu.runtime_state import isolated_runtime

import jitloom as jt
from jitloom._engine.backends import device_named
from jitloom._engine.backends.cuda import nvrtc
from jitloom._engine.backends.cuda.device import CudaDevice
from jitloom._engine.backends.cuda.plan import CudaPlan
from jitloom._engine.backends.cuda.steps import KernelStep
from jitloom._engine.backends.kernel_cache import Builder
from jitloom._engine.errors import DeviceError

ARCHITECTURES = ("sm_80", "sm_90")
GATHERING_ROUNDS = 3


class _Postponed(BaseException):
    """Ends a check at the first flush that would compile."""


class Outcome(NamedTuple):
    failures: list[Exception]
    sources: list

    def raise_failures(self):
        if self.failures:
            raise ExceptionGroup(f"{len(self.failures)} failed on the emulated GPU", self.failures)


def run_emulated(checks):
    """Run each of a dict of functions on an emulated GPU.

    One that needs new kernels is put off, and starts again once those of all have been compiled.
    """
    gpu, failures, built, wanted = new_gpu(), [], {}, {}
    with gpu.installed(), jt.flag_scope(device="cuda"), pytest.MonkeyPatch.context() as patch:
        builder = device_named("cuda").runner.builder
        compile_now = builder.build

        def build(sources):
            wanted.update(dict.fromkeys(each for each in sources if each not in built))
            if rounds_left and any(each not in built for each in sources):
                raise _Postponed
            return compile_now(sources)

        patch.setattr(builder, "build", build)
        for rounds_left in range(GATHERING_ROUNDS, -1, -1):  # noqa: B007 - `build` reads it
            for name, check in list(checks.items()):
                try:
                    jt.seed(0)
                    check()
                except _Postponed:
                    continue
                except Exception as error:
                    error.add_note(f"in {name}")
                    failures.append(error)
                checks = {key: each for key, each in checks.items() if key != name}
            built.update(compile_now(wanted))
    return Outcome(failures, list(built))


@contextmanager
def planning_only():
    """Flushes on the "cuda" device plan and compute nothing. Gives a list that gets the kernels."""
    sources = []

    def bind(plan, sizes):
        sources.extend(step.source for step in plan.steps if isinstance(step, KernelStep))
        return lambda inputs, commit: commit([None] * len(plan.orders))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaPlan, "bind", bind)
        patch.setattr(CudaDevice, "check_available", lambda device: None)
        patch.setattr(CudaDevice, "upload", lambda device, array, dtype: None)
        with isolated_runtime(), jt.flag_scope(device="cuda"):
            yield sources


class _CubinBuilder(Builder):
    """Gives whether a kernel is in its machine code. The disk cache spares repeated work."""

    def __init__(self, architecture, options):
        super().__init__()
        self.architecture, self.options = architecture, options
        self._read = cache(Path.read_bytes)

    @property
    def identity(self):
        return f"compiled only: {nvrtc.version()} {self.architecture} {self.options}"

    def compile(self, unit):
        return nvrtc.compile_cubin(unit, self.architecture, self.options)[0]

    def load(self, binary, name):
        return f".text.{name}".encode() in self._read(binary)


def require_nvrtc():
    try:
        nvrtc.version()
    except DeviceError as error:
        pytest.skip(str(error))


def assert_nvrtc_compiles(sources, *, optimised=True):
    """To machine code, for each architecture. Leaving out the optimiser halves the time."""
    require_nvrtc()
    assert sources
    options = nvrtc.OPTIONS if optimised else (*nvrtc.OPTIONS, "--Ofast-compile=max")
    for architecture in ARCHITECTURES:
        assert all(_CubinBuilder(architecture, options).build(sources).values())
