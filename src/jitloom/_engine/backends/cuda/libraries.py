"""Load NVIDIA's libraries on first use. A missing one is named, with its remedy."""

from __future__ import annotations

import ctypes
import importlib
from functools import cache
from typing import Any

from jitloom._engine.errors import DeviceError

_INSTALL = 'Install the "cuda" extra: `pip install ".[cuda]"` in a clone of jitloom.'


@cache
def bindings(name: str) -> Any:
    """A module of the cuda-bindings wheel, "driver" or "nvrtc"."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise DeviceError("The cuda-bindings package is missing.", hint=_INSTALL) from None


def missing_wheel(library: str, wheel: str) -> DeviceError:
    return DeviceError(f"{library} was not found; the {wheel} package has it.", hint=_INSTALL)


@cache
def shared_library(name: str, wheel: str) -> Any:
    """One such as "cublas", from a wheel, a toolkit, or wherever this process already has it."""
    try:
        finder = importlib.import_module("cuda.pathfinder")
        return ctypes.CDLL(finder.load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        raise missing_wheel(f"lib{name}", wheel) from error


class Functions:
    """Typed functions of a C library whose every call returns a status, which is checked."""

    def __init__(self, library: Any, signatures: dict[str, list[Any]]) -> None:
        self.library = library
        self._signatures = signatures

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.library, name)
        function.argtypes, function.restype = self._signatures[name], ctypes.c_int

        def checked(*args: Any) -> None:
            if status := function(*args):
                raise self.failure(name, status)

        setattr(self, name, checked)
        return checked

    def failure(self, name: str, status: int) -> Exception:
        raise NotImplementedError

    def status_text(self, function_name: str, status: int) -> str:
        function = getattr(self.library, function_name)
        function.argtypes, function.restype = [ctypes.c_int], ctypes.c_char_p
        return str(function(status).decode())
