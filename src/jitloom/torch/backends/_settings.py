"""Attributes of modules that are settings of the engine."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from jitloom._engine.backends.settings import SETTINGS

_SWITCHES = {("cuda", "matmul"): "allow_tf32", ("cudnn", "conv"): "cudnn_allow_tf32"}
"""The other precisions only permit a rounding that jitloom never makes."""
_REQUESTED: dict[tuple[str, ...], str] = {}


def setting(name: str) -> property:
    return property(
        lambda _: getattr(SETTINGS, name), lambda _, value: setattr(SETTINGS, name, bool(value))
    )


def _inherited(path: tuple[str, ...]) -> str:
    """In PyTorch, that of `cudnn` is the whole GPU's."""
    own, parent = _REQUESTED.get(path, "none"), ("cudnn",) if path[:1] == ("cuda",) else path[:-1]
    return own if own != "none" or not path else _inherited(parent)


def _is_tf32(path: tuple[str, ...]) -> bool:
    """Convolutions are, until some precision is asked for."""
    precision = _inherited(path)
    is_default = precision == "none" and path not in _REQUESTED
    return path == ("cudnn", "conv") if is_default else precision == "tf32"


class WithPrecision(ModuleType):
    """A module under `backends`, whose `fp32_precision` of "none" follows its parent's."""

    @property
    def _path(self) -> tuple[str, ...]:
        return tuple(self.__name__.partition(".backends")[2].split(".")[1:])

    @property
    def fp32_precision(self) -> str:
        precision = _inherited(self._path)
        if self._path not in _SWITCHES:
            return precision
        if getattr(SETTINGS, _SWITCHES[self._path]):  # which `allow_tf32` also sets
            return "tf32"
        return "none" if precision == "none" else "ieee"

    @fp32_precision.setter
    def fp32_precision(self, precision: Any) -> None:
        is_gpu = self._path[:1] in (("cuda",), ("cudnn",))
        known = ["none", "ieee", "tf32"] + ["bf16"] * (not is_gpu)
        if precision not in known:
            raise RuntimeError(f"This fp32_precision is one of {known}, not {precision!r}.")
        before = {path: _inherited(path) for path in _SWITCHES}
        _REQUESTED[self._path] = precision
        for path, name in _SWITCHES.items():
            if path == self._path or _inherited(path) != before[path]:
                setattr(SETTINGS, name, _is_tf32(path))
