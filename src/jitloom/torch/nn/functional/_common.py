"""What the families of functions share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._tensor.recording import laid_out_like
from jitloom.torch._tensor.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def with_rank(function: Callable[Concatenate[int, P], R], name: str) -> Callable[P, R]:
    """The public function `name`, whose digit says over how many axes `function` works."""
    rank = int(next(filter(str.isdigit, name)))

    def ranked(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(rank, *args, **kwargs)

    return published(ranked, name, function.__doc__)


def published(function: Callable[P, R], name: str, doc: str | None) -> Callable[P, R]:
    """Named so that it can be pickled, as a model's activation is."""
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = __package__, doc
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
