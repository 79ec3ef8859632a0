"""From example inputs, and PyTorch's ways to call their extents dynamic, to a `Signature`."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from jitloom._capture.serialize.examples import Signature
from jitloom._capture.spec import InputSpec, parameter_names
from jitloom._engine.errors import AxisError, ShapeError
from jitloom._engine.layers.trees import sequence_like, tree_map
from jitloom.torch._tensor.tensor import Tensor


class _Hint(enum.Enum):
    AUTO, DYNAMIC, STATIC = range(3)


class Dim:
    """A dynamic extent. Those of one name are equal."""

    AUTO, DYNAMIC, STATIC = _Hint.AUTO, _Hint.DYNAMIC, _Hint.STATIC

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if max is not None and max <= (min or 0):
            raise ValueError(f"Dim {name!r} needs min < max, but got {min} and {max}.")
        self.__name__, self.min, self.max = name, min, max

    def __repr__(self) -> str:
        return f"Dim({self.__name__!r})"

    def _derived(self, text: str, other: int, function: Callable[[int], int]) -> Dim:
        if type(other) is not int:
            raise NotImplementedError(f"A Dim can only be combined with an int, not {other!r}.")
        low, high = (None if each is None else function(each) for each in (self.min, self.max))
        return Dim(f"{self.__name__}{text}{other}", min=low, max=high)

    def __add__(self, other: int) -> Dim:
        return self._derived(" + ", other, lambda size: size + other)

    def __sub__(self, other: int) -> Dim:
        return self._derived(" - ", other, lambda size: size - other)

    def __mul__(self, other: int) -> Dim:
        return self._derived("*", other, lambda size: size * other)

    __radd__, __rmul__ = __add__, __mul__


def signature_for(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Signature:
    """`dynamic_shapes` mirrors the arguments, in their order or by their names."""
    given = [*args, *kwargs.values()]
    if dynamic_shapes is None:
        dynamic_shapes = [None] * len(given)
    elif isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = _in_order(function, len(args), kwargs, dynamic_shapes)
    extents = _Extents()
    specs = extents.specs("the arguments", given, list(dynamic_shapes))
    keywords = dict(zip(kwargs, specs[len(args) :], strict=True))
    return Signature(
        specs[: len(args)],
        keywords,
        extents.examples,
        may_specialize=not extents.is_strict,
        only_results=True,
        bounds=extents.bounds,
    )


def traced_signature(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Signature:
    """Every extent may vary, but for those of 1 after the first, which usually broadcast."""

    def axes(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return None
        return {n: Dim.AUTO for n, extent in enumerate(x.shape) if n == 0 or extent > 1}

    return signature_for(None, args, kwargs, tree_map(axes, [*args, *kwargs.values()]))


def _in_order(
    function: Any, count: int, kwargs: Mapping[str, Any], by_name: Mapping[str, Any]
) -> list[Any]:
    names, by_name = parameter_names(function)[:count], dict(by_name)
    found = [by_name.pop(name, None) for name in names]
    if count > len(names):
        parameters = inspect.signature(function).parameters.values()
        rest = next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), "")
        found += by_name.pop(rest, None) or [None] * (count - len(names))
    found += [by_name.pop(name, None) for name in kwargs]
    if by_name:
        raise ValueError(
            f"dynamic_shapes names {min(by_name)!r}, which is no argument of the call."
        )
    return found


class _Extents:
    def __init__(self) -> None:
        self.examples: dict[str, int] = {}
        self.bounds: dict[str, tuple[int | None, int | None]] = {}
        self.is_strict = False
        """Whether some extent must stay dynamic."""

    def specs(self, what: str, value: Any, shapes: Any) -> Any:
        if isinstance(value, Tensor):
            return self._spec(what, value, shapes)
        if isinstance(value, Mapping) and isinstance(shapes := shapes or {}, Mapping):
            if shapes.keys() <= value.keys():
                return {k: self.specs(f"{what}[{k!r}]", x, shapes.get(k)) for k, x in value.items()}
        elif isinstance(value, list | tuple):
            shapes = [None] * len(value) if shapes is None else shapes
            if isinstance(shapes, list | tuple) and len(shapes) == len(value):
                specs = [self.specs(f"{what}[{n}]", x, shapes[n]) for n, x in enumerate(value)]
                return sequence_like(value, specs)
        elif shapes is None:
            return value
        raise ValueError(f"dynamic_shapes has {shapes!r} for {what}, which it does not fit.")

    def _spec(self, what: str, x: Tensor, dims: Any) -> InputSpec:
        shape: list[Any] = list(x.shape)
        for axis, dim in dims.items() if isinstance(dims, Mapping) else enumerate(dims or ()):
            if not -len(shape) <= axis < len(shape):
                raise AxisError(
                    f"Axis {axis} of {what} is called dynamic, but its shape is {list(x.shape)}."
                )
            if isinstance(dim, int) and dim != shape[axis]:
                raise ShapeError(
                    f"dynamic_shapes has {dim} for axis {axis} of shape {list(x.shape)}."
                )
            if dim is not None and dim is not Dim.STATIC and not isinstance(dim, int):
                shape[axis] = self._name(dim, x.shape[axis])
        return InputSpec(shape, x.dtype)

    def _name(self, dim: Dim | _Hint | str, size: int) -> str:
        self.is_strict |= dim is not Dim.AUTO
        name = dim.__name__ if isinstance(dim, Dim) else dim
        if isinstance(dim, Dim):
            if self.examples.get(dim.__name__, size) != size:
                raise ShapeError(
                    f"The examples have both {self.examples[dim.__name__]} and {size} as {dim}."
                )
            if size > (dim.max or size) or size < (dim.min or 0):
                raise ShapeError(f"The example has {size} as {dim}, which is outside its range.")
            self.bounds[dim.__name__] = dim.min, dim.max
        if not isinstance(name, str) or self.examples.get(name, size) != size:  # a mere label
            stem = f"{name}_" if isinstance(name, str) else "s"
            name = next(f"{stem}{n}" for n in count() if f"{stem}{n}" not in self.examples)
        self.examples[name] = size
        return name
