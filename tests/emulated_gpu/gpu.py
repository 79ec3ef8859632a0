"""Put the doubles in the place of NVIDIA's libraries, for a while."""

import importlib
import pkgutil
from contextlib import contextmanager
from functools import cache, lru_cache

import pytest

from emulated_gpu.c_library import CLibrary
from emulated_gpu.cublas import Cublas
from emulated_gpu.cudnn import Cudnn
from emulated_gpu.driver import Driver, driver_bindings
from emulated_gpu.machine import Machine
from emulated_gpu.nccl import Nccl
from emulated_gpu.nvrtc import nvrtc_bindings
from emulated_gpu.runtime_state import isolated_runtime
from jitloom._engine.backends import cuda, device_named
from jitloom._engine.backends.cuda import driver, nvrtc
from jitloom._engine.tensor.flushing import FETCHES


@cache
def _back_end_caches():
    """Each place where a module of the back end holds one of the back end's cached functions."""
    listed = pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")
    return [
        (module, name, value)
        for module in [importlib.import_module(each.name) for each in listed]
        for name, value in vars(module).items()
        if hasattr(value, "cache_clear") and value.__module__.startswith(cuda.__name__)
    ]


class EmulatedGpu(Machine):
    def __init__(self, **options):
        super().__init__(**options)
        self.driver, self.cublas, self.cudnn = Driver(self), Cublas(self), Cudnn(self)
        self.bindings = {"driver": driver_bindings(self.driver), "nvrtc": nvrtc_bindings(self)}
        doubles = {"cublas": self.cublas, "cudnn": self.cudnn, "nccl": Nccl(self)}
        self.libraries = {name: CLibrary(double) for name, double in doubles.items()}
        self._device_state = vars(type(device_named("cuda"))())
        self._own_caches = {
            cached: lru_cache(**cached.cache_parameters())(cached.__wrapped__)
            for _, _, cached in _back_end_caches()
        }

    @contextmanager
    def installed(self):
        """Inside, the "cuda" device is this GPU. Leaving fails if a rule has been broken.

        The back end's own state is set aside meanwhile, so none is shared with a real GPU.
        """
        with isolated_runtime(), pytest.MonkeyPatch.context() as patch:
            for module, name, cached in _back_end_caches():
                patch.setattr(module, name, self._own_caches[cached])
            for module in (driver, nvrtc):
                patch.setattr(module, "bindings", self.bindings.__getitem__)
            patch.setattr(driver, "shared_library", lambda name, _wheel: self.libraries[name])
            patch.setattr(device_named("cuda"), "__dict__", self._device_state)
            try:
                yield self
                FETCHES.deliver(wait=True)
            finally:
                self.finish()
                broken, self.violations, self.kernel_fault = self.violations, [], None
                assert not broken, "\n".join(dict.fromkeys(broken))
