"""The back end for Vars. einops finds it by itself, among the subclasses of its base."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from einops._backends import AbstractBackend

from jitloom._jittor import functions
from jitloom._jittor.var import Var


class VarBackend(AbstractBackend):
    framework_name = "jitloom"
    from_numpy, to_numpy = staticmethod(functions.array), staticmethod(Var.numpy)
    add_axis, einsum = staticmethod(Var.unsqueeze), staticmethod(functions.einsum)

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Var)

    def shape(self, x: Var) -> tuple[int, ...]:
        return tuple(x.shape)

    def reduce(self, x: Var, operation: str, axes: Sequence[int]) -> Any:
        return getattr(x, operation)(axes)

    def stack_on_zeroth_dimension(self, tensors: list[Var]) -> Var:
        return functions.stack(tensors)

    def add_axes(self, x: Var, n_axes: int, pos2len: Mapping[int, int]) -> Var:
        return x.broadcast([pos2len.get(axis, 1) for axis in range(n_axes)], list(pos2len))

    def concat(self, tensors: list[Var], axis: int) -> Var:
        return functions.concat(tensors, axis)

    def is_float_type(self, x: Var) -> bool:
        return x.dtype.is_float()
