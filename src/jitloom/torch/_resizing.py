"""Giving a tensor another size, or other storage."""

from __future__ import annotations

from typing import Any

from jitloom._engine.errors import JitloomError
from jitloom.torch import _aliasing
from jitloom.torch._joining import cat
from jitloom.torch._publishing import method
from jitloom.torch._recording import spread_ints
from jitloom.torch._size import Size
from jitloom.torch._tensor import Tensor


@method()
def resize_(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    """The tensor gets storage of its own, unless the number of its elements stays."""
    shape, flat = Size(spread_ints("resize_", sizes, size)), input.detach().flatten()
    if input.requires_grad:
        raise JitloomError("A tensor that requires grad cannot be resized.")
    if shape.numel() != len(flat):
        flat = cat([flat[: shape.numel()], flat.new_zeros(max(shape.numel() - len(flat), 0))])
    input.data = flat.view(shape)
    return input


@method()
def set_(input: Tensor, source: Tensor | None = None) -> Tensor:
    """Share the elements of `source`."""
    _aliasing.check_writable(input)
    input.data = input.new_empty(0) if source is None else source
    return input


@method()
def resize_as_(input: Tensor, the_template: Tensor) -> Tensor:
    return resize_(input, the_template.shape)
