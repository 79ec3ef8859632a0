"""The back end for Vars. einops finds it by itself, among the subclasses of its base."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from einops._backends import AbstractBackend

from jitloom._jittor import functions
from jitloom._jittor.var import Var


class VarBackend(AbstractBackend):
    framework_name = "jitloom"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Var)

    def from_numpy(self, x: Any) -> Var:
        return functions.array(x)

    def to_numpy(self, x: Var) -> Any:
        return x.numpy()

    def shape(self, x: Var) -> tuple[int, ...]:
        return tuple(x.shape)

    def transpose(self, x: Var, axes: Sequence[int]) -> Var:
        return x.permute(list(axes))

    def reduce(self, x: Var, operation: str, axes: Sequence[int]) -> Any:
        return getattr(x, operation)(axes)

    def stack_on_zeroth_dimension(self, tensors: list[Var]) -> Var:
        return functions.stack(tensors)

    def add_axis(self, x: Var, new_position: int) -> Var:
        return x.unsqueeze(new_position)

    def add_axes(self, x: Var, n_axes: int, pos2len: Mapping[int, int]) -> Var:
        return x.broadcast([pos2len.get(axis, 1) for axis in range(n_axes)], list(pos2len))

    def concat(self, tensors: list[Var], axis: int) -> Var:
        return functions.concat(tensors, axis)

    def is_float_type(self, x: Var) -> bool:
        return x.dtype.is_float()

    def einsum(self, pattern: str, *x: Var) -> Var:
        return functions.einsum(pattern, *x)
