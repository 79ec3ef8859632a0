"""`InputSpec`: the declared shapes and dtypes of a function's arguments."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from jitloom._capture.tracer.values import Immutable
from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import dtype_named
from jitloom._engine.layers.trees import tree_map
from jitloom._engine.tensor.base import TensorBase


@dataclass(frozen=True, init=False)
class InputSpec(Immutable):
    """The shape and dtype of a tensor. An extent of None or -1 may differ from call to call.

    So may one that is given as a name. In a saved graph, extents of one name are equal.
    """

    shape: tuple[int | None, ...]
    dtype: str
    name: str | None
    names: tuple[str | None, ...] = field(default=(), repr=False)
    """Of the axes, if any has one."""

    def __init__(
        self, shape: Sequence[int | str | None], dtype: Any = "float32", name: str | None = None
    ) -> None:
        try:
            names = [n if isinstance(n, str) else None for n in shape]
            extents = [
                None if n is None or isinstance(n, str) or n == -1 else operator.index(n)
                for n in shape
            ]
        except TypeError:
            raise TypeError(
                f"InputSpec takes a shape of ints, names and None, not {shape!r}."
            ) from None
        if any(n is not None and n < 0 for n in extents):
            raise ShapeError(f"InputSpec got the shape {list(shape)}, with a negative extent.")
        is_numpy = isinstance(dtype, np.dtype | type)
        spelled = np.dtype(dtype).name if is_numpy else str(dtype).rpartition(".")[2]
        vars(self).update(shape=tuple(extents), dtype=dtype_named(spelled).name, name=name)
        vars(self).update(names=tuple(names) if any(names) else ())

    @classmethod
    def from_tensor(cls, x: TensorBase, name: str | None = None) -> InputSpec:
        return cls(x._stored.type.shape, x._stored.type.dtype.name, name)

    @property
    def named_shape(self) -> tuple[int | str | None, ...]:
        return tuple([name or extent for name, extent in zip_longest(self.names, self.shape)])

    @property
    def dynamic_axes(self) -> frozenset[int]:
        return frozenset(axis for axis, extent in enumerate(self.shape) if extent is None)

    def check(self, who: str, what: str, x: Any) -> None:
        what = self.name or what
        if not isinstance(x, TensorBase):
            raise TypeError(f"{who} expects a tensor as {what}, but got a {type(x).__name__}.")
        shape, dtype = x._stored.type.shape, x._stored.type.dtype
        pairs = zip(self.shape, shape, strict=False)
        if len(shape) != len(self.shape) or any(n not in (None, size) for n, size in pairs):
            raise ShapeError(
                f"{who} expects {what} to have the shape {list(self.shape)}, but got {list(shape)}."
            )
        if dtype.name != self.dtype:
            raise DTypeError(f"{who} expects {what} to be {self.dtype}, but got {dtype}.")


def normalised(who: str, specs: Any) -> list[Any]:
    """An entry for each argument, in which tensors have become the specs that they fit."""
    if isinstance(specs, InputSpec | TensorBase):
        specs = [specs]
    if not isinstance(specs, list | tuple):
        raise TypeError(f"{who} takes a list as input_spec, but got a {type(specs).__name__}.")
    return [tree_map(_as_spec, each) for each in specs]


def _as_spec(leaf: Any) -> Any:
    return InputSpec.from_tensor(leaf) if isinstance(leaf, TensorBase) else leaf


def parameter_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def matched(who: str, what: str, spec: Any, value: Any) -> Iterator[tuple[InputSpec, TensorBase]]:
    """Check `value` against `spec`, and yield each `InputSpec` with its tensor."""
    if isinstance(spec, InputSpec):
        spec.check(who, what, value)
        yield spec, value
    elif isinstance(spec, dict):
        if not isinstance(value, Mapping) or not spec.keys() <= value.keys():
            raise TypeError(f"{who} expects {what} to be a dict with the keys {list(spec)}.")
        for key, each in spec.items():
            yield from matched(who, f"{what}[{key!r}]", each, value[key])
    elif isinstance(spec, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(spec):
            raise TypeError(f"{who} expects {what} to be a list or tuple of {len(spec)} items.")
        for n, each in enumerate(spec):
            yield from matched(who, f"{what}[{n}]", each, value[n])
