"""Operations whose results share their operand's elements."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index as as_int
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.node import Shape
from jitloom._engine.ops import shapes
from jitloom._engine.ops.indexing import out_of_range
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor.aliasing import make_view
from jitloom._engine.tensor.view_ops import ViewSpec
from jitloom.torch._ops.registry import attribute, function, method, named, operation
from jitloom.torch._tensor import dtypes
from jitloom.torch._tensor import view_specs as specs
from jitloom.torch._tensor.recording import Dims, ints, record_linear, shape_of, spread_ints
from jitloom.torch._tensor.tensor import Tensor


def sliced(x: Tensor, axis: int, entry: Any) -> Tensor:
    return make_view(x, specs.select_along(x._strided(), axis, entry))


def reshaped(x: Tensor, wanted: Shape, *, must_alias: bool = False) -> Tensor:
    """A view where strides allow one, and otherwise a copy."""
    old = x._strided()
    spec, can_alias = specs.reshape(old, wanted)
    if can_alias or (must_alias and not old.is_known):
        return make_view(x, spec)
    shape = spec[1].shape
    if must_alias:
        raise ShapeError(
            f"view cannot turn shape {list(old.shape)} with strides {list(old.strides)} into "
            f"{list(shape)}.",
            hint="Use reshape, or call contiguous first.",
        )
    return record_linear(shapes.reshape, x, shape=shape)


@method()
def view(input: Tensor, *shape: Any, size: Any = None, dtype: Any = None) -> Tensor:
    if dtype is not None or (shape and type(shape[0]) is dtypes.dtype):
        return input._reinterpreted(dtype or shape[0])
    return reshaped(input, spread_ints("view", shape, size), must_alias=True)


@operation()
def reshape(input: Tensor, *extents: Any, shape: Any = None) -> Tensor:
    return reshaped(input, spread_ints("reshape", extents, shape))


@method()
def view_as(input: Tensor, other: Tensor) -> Tensor:
    return reshaped(input, shape_of(other), must_alias=True)


@method()
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return reshaped(input, shape_of(other))


@operation()
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    old = shape_of(input)
    shape = specs.flattened(old, as_int(start_dim), as_int(end_dim))
    return input if len(shape) == len(old) else reshaped(input, shape)


@operation()
def ravel(input: Tensor) -> Tensor:
    return reshaped(input.contiguous(), (-1,))


@operation()
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return reshaped(input, specs.unflattened(shape_of(input), dim, ints("unflatten", sizes)))


@operation()
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return make_view(input, specs.unsqueeze(input._strided(), as_int(dim)))


@operation()
def squeeze(input: Tensor, *dims: Any, dim: Dims = None) -> Tensor:
    chosen = spread_ints("squeeze", dims, dim) if dims or dim is not None else None
    return make_view(input, specs.squeeze(input._strided(), chosen))


@operation()
def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    return make_view(input, specs.permute(input._strided(), spread_ints("permute", order, dims)))


@operation("swapdims")
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return make_view(input, specs.transpose(input._strided(), as_int(dim0), as_int(dim1)))


@operation()
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(input, axis0, axis1)


@operation()
def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise ShapeError(f"t takes at most 2 axes, but got shape {list(input.shape)}.")
    return transpose(input, 0, -1)


def _matrix_transpose(input: Tensor) -> Tensor:
    shape = shape_of(input)
    if len(shape) == 1:
        raise ShapeError(f"mT is for matrices, but the tensor has shape {list(shape)}.")
    return transpose(input, -2, -1) if shape else input


def _reversed_axes(input: Tensor) -> Tensor:
    return permute(input, tuple(reversed(range(input.ndim))))


def _hermitian(input: Tensor) -> Tensor:
    return t(input).conj()


@operation()
def adjoint(input: Tensor) -> Tensor:
    return _matrix_transpose(input).conj()


attribute("T", _reversed_axes)
attribute("mT", _matrix_transpose)
attribute("H", _hermitian)
attribute("mH", adjoint)


@operation("moveaxis")
def movedim(input: Tensor, source: Dims, destination: Dims) -> Tensor:
    dims = ints("movedim", source), ints("movedim", destination)
    return make_view(input, specs.movedim(input._strided(), *dims))


@method()
def expand(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    return make_view(input, specs.expand(input._strided(), spread_ints("expand", sizes, size)))


@method()
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return expand(input, shape_of(other))


@operation()
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    return expand(input, size)


@operation()
def select(input: Tensor, dim: int, index: int) -> Tensor:
    axis, position = specs.existing_axis("select", shape_of(input), dim), as_int(index)
    extent = shape_of(input)[axis]
    if not -extent <= position < extent:
        raise out_of_range(position, axis, extent)
    return sliced(input, axis, position % extent)


@operation()
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    axis = specs.existing_axis("narrow", shape_of(input), dim)
    if isinstance(start, Tensor) and (start.ndim or not start._stored.type.dtype.is_integer):
        raise ShapeError(f"narrow takes one integer as its start, not {start._stored.type}.")
    first, count = ints("narrow", (start, length))
    extent = shape_of(input)[axis]
    if not -extent <= first <= extent:
        raise out_of_range(first, axis, extent)
    first += extent if first < 0 else 0
    if not 0 <= count <= extent - first:
        raise ShapeError(f"narrow cannot take {count} from {start} on, in an axis of {extent}.")
    return sliced(input, axis, (first, count, 1))


@operation()
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    axis = specs.existing_axis("unbind", shape_of(input), dim)
    return tuple([sliced(input, axis, n) for n in range(shape_of(input)[axis])])


def _all_viewed(x: Tensor, chosen: Sequence[ViewSpec]) -> tuple[Tensor, ...]:
    return tuple([make_view(x, spec) for spec in chosen])


@operation("unsafe_split_with_sizes")
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    return split(input, ints("split", split_sizes), dim)


@method()
def split(input: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    is_listed = isinstance(split_size, (tuple, list))
    sizes = ints("split", split_size) if is_listed else as_int(split_size)
    return _all_viewed(input, specs.split(input._strided(), sizes, as_int(dim)))


def _split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    return split(tensor, split_size_or_sections, dim)


function()(named("split", _split))


@operation()
def unsafe_split(input: Tensor, split_size: int, dim: int = 0) -> tuple[Tensor, ...]:
    return split(input, split_size, dim)


@operation("unsafe_chunk")
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    axis = specs.existing_axis("chunk", shape_of(input), dim)
    if chunks < 1:
        raise ShapeError(f"chunk needs at least one chunk, but got {chunks}.")
    extent = shape_of(input)[axis]
    return split(input, -(-extent // chunks) if extent else [0] * chunks, axis)


def _cuts(who: str, positional: Any, named_cuts: dict[str, Any]) -> Any:
    """Each of PyTorch's overloads has a keyword of its own for the argument."""
    given = [each for each in (positional, *named_cuts.values()) if each is not None]
    if len(given) != 1 or named_cuts.keys() - {"indices", "sections", "tensor_indices_or_sections"}:
        raise TypeError(f"{who} takes either indices or sections, but got {[*named_cuts]}.")
    return given[0]


@operation()
def tensor_split(
    input: Tensor, indices_or_sections: Any = None, dim: int = 0, **named_cuts: Any
) -> tuple[Tensor, ...]:
    axis = specs.existing_axis("tensor_split", shape_of(input), dim)
    cuts = _cuts("tensor_split", indices_or_sections, named_cuts)
    extent = shape_of(input)[axis]
    cuts = cuts.tolist() if isinstance(cuts, Tensor) else cuts
    if isinstance(cuts, tuple | list):
        inner = [slice(cut, None).indices(extent)[0] for cut in ints("tensor_split", cuts)]
    elif cuts < 1:
        raise ShapeError(f"tensor_split needs at least one section, but got {cuts}.")
    else:
        size, longer = divmod(extent, cuts)
        inner = [n * size + min(n, longer) for n in range(1, cuts)]
    return _all_viewed(input, specs.pieces(input._strided(), axis, [0, *inner, extent]))


def _even_split(name: str, axis: int) -> None:
    def cut(
        input: Tensor, indices_or_sections: Any = None, **named_cuts: Any
    ) -> tuple[Tensor, ...]:
        indices_or_sections = _cuts(name, indices_or_sections, named_cuts)
        dim = 0 if name == "hsplit" and input.ndim == 1 else axis
        if isinstance(indices_or_sections, int) and input.size(dim) % (indices_or_sections or 1):
            raise ShapeError(f"{name} cannot cut {input.size(dim)} into {indices_or_sections}.")
        return tensor_split(input, indices_or_sections, dim)

    operation()(named(name, cut))


for _axis, _name in enumerate(("vsplit", "hsplit", "dsplit")):
    _even_split(_name, _axis)


@operation()
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return make_view(input, specs.diagonal(input._strided(), as_int(offset), dim1, dim2))


@method()
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not shape_of(input) and dimension in (0, -1):
        return select(unfold(reshaped(input, (1,)), 0, size, step), 0, 0)
    return make_view(input, specs.unfold(input._strided(), dimension, as_int(size), as_int(step)))


def _changing_shape(plain: Any) -> None:
    """Publish the form of a view that turns the tensor itself into the view."""

    def change(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
        aliasing.check_writable(input)
        aliasing.become_view(input, lambda former: plain(former, *args, **keywords))
        return input

    method()(named(f"{plain.__name__}_", change))


for _plain in (squeeze, unsqueeze, transpose, swapaxes, t):
    _changing_shape(_plain)
