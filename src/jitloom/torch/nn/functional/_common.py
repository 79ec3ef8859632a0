"""What the families of functions share with each other and with the layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ops.checks import check_choice
from jitloom._engine.purity import pure
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._tensor.recording import laid_out_like
from jitloom.torch._tensor.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")
Legacy: TypeAlias = bool | None


def with_rank(function: Callable[Concatenate[int, P], R], rank: int) -> Callable[P, R]:
    """The public form of `function` over `rank` axes, such as `conv2d` of `_conv`."""

    def ranked(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(rank, *args, **kwargs)

    return variant(ranked, function, f"{rank}d")


def variant(function: Callable[P, R], base: Callable[..., object], suffix: str) -> Callable[P, R]:
    """Name `function` after `base`, so that it can be pickled, as a model's activation is."""
    function.__name__ = function.__qualname__ = base.__name__.lstrip("_") + suffix
    function.__module__, function.__doc__ = base.__module__, base.__doc__
    return function


def is_batched(who: str, x: Tensor, rank: int) -> bool:
    """Whether `x` has a batch axis before its channels and `rank` more axes."""
    shape = x._stored.type.shape
    if not rank < len(shape) <= rank + 2:
        raise ShapeError(f"{who} expects {rank + 1} or {rank + 2} axes, not shape {list(shape)}.")
    return len(shape) == rank + 2


def check_same_dtype(who: str, x: Tensor, weight: Tensor) -> None:
    try:
        dtypes = x._stored.type.dtype, weight._stored.type.dtype
    except AttributeError:
        kinds = f"{type(x).__name__} and {type(weight).__name__}"
        raise TypeError(f"{who} takes Tensors, but got {kinds}.") from None
    if dtypes[0] is not dtypes[1] and CONTEXT.autocast is None:
        raise DTypeError(
            f"{who} has a weight of {dtypes[1]}, but the input is {dtypes[0]}.",
            hint="Cast one of them, or use torch.autocast.",
        )


def maybe_in_place(x: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return x._write(result) if inplace else laid_out_like(result, x)


@pure
def padding_sides(
    who: str,
    padding: str | Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
) -> list[tuple[int, int]]:
    """The widths before and after each axis."""
    if not isinstance(padding, str):
        return [(width, width) for width in padding]
    check_choice(who, "padding", padding, ("valid", "same"))
    if padding == "valid":
        return [(0, 0)] * len(kernel)
    if max(stride) > 1:
        raise ShapeError(f"{who} cannot have padding='same' with stride {list(stride)}.")
    spans = [(taps - 1) * gap for taps, gap in zip(kernel, dilation, strict=True)]
    return [(span // 2, span - span // 2) for span in spans]


@pure
def pad_widths(widths: Sequence[tuple[int, int]]) -> list[int]:
    """In the order that `pad` takes them."""
    return [width for sides in reversed(widths) for width in sides]


def resolve_reduction(size_average: Legacy, reduce: Legacy, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"
