"""Linear maps, convolutions, and the patches that they slide over."""

from __future__ import annotations

import operator
from typing import Any

from jitloom._engine.errors import DTypeError
from jitloom._engine.ops import convolution, planar, products
from jitloom._engine.ops.checks import PerAxis, per_axis
from jitloom._engine.ops.convolution import sliding
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.autocast import CUDA_PROMOTE, FUSED
from jitloom.torch._ops.products import add_matmul
from jitloom.torch._tensor.dtypes import contiguous_format
from jitloom.torch._tensor.memory_formats import in_format_of
from jitloom.torch._tensor.recording import Op, record, record_all, record_linear
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.functional._common import (
    check_same_dtype,
    is_batched,
    pad_widths,
    padding_sides,
    with_rank,
)
from jitloom.torch.nn.functional._resampling import pad


@FUSED
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    check_same_dtype("linear", input, weight)
    shape = weight._stored.type.shape
    is_plain = len(shape) == 2 and (bias is None or bias._stored.type.shape == shape[:1])
    if is_plain and weight._parts is None:
        return record(products.linear, input, weight, bias)
    if bias is not None and CONTEXT.autocast is None:
        return add_matmul(bias, input, weight.t())
    product: Tensor = input @ weight.t()
    return product if bias is None else product + bias.to(product.dtype)


@CUDA_PROMOTE
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return record(products.bilinear, input1, input2, weight, bias)


def _convolved(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Tensor:
    settings["tf32"] = True
    if weight._parts is None and x._parts is None:
        return record(op, x, weight, bias, **settings)
    given = [each for each in (x, weight, bias) if each is not None]
    if any(each.dtype is not x.dtype for each in given):
        raise DTypeError(f"A convolution needs one dtype, not {[each.dtype for each in given]}.")
    parts = [part for each in (x, weight, bias) for part in getattr(each, "_parts", (None, None))]
    return Tensor._from_parts(*record_all(planar.layer_on_parts(op), *parts, **settings))


def _conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`weight` is [filters, channels / groups, *kernel]. `padding` may be "valid" or "same"."""
    who = f"conv{rank}d"
    check_same_dtype(who, input, weight)
    if not is_batched(who, input, rank):
        return _conv(rank, input[None], weight, bias, stride, padding, dilation, groups)[0]
    if isinstance(padding, str):
        window = sliding(who, rank, stride, 0, dilation)
        widths = padding_sides(who, padding, weight.shape[-rank:], window.stride, window.dilation)
        padding = [before for before, _ in widths]
        if any(before != after for before, after in widths):  # a window pads both sides alike
            input = pad(input, pad_widths([(0, after - before) for before, after in widths]))
    window, groups = sliding(who, rank, stride, padding, dilation), operator.index(groups)
    output = _convolved(convolution.convolution, input, weight, bias, sliding=window, groups=groups)
    return in_format_of(output, input, weight)


def _conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`weight` is [channels, filters / groups, *kernel]."""
    who = f"conv_transpose{rank}d"
    check_same_dtype(who, input, weight)
    has_batch = is_batched(who, input, rank)
    batch = input if has_batch else input[None]
    output = _convolved(
        convolution.transposed_convolution,
        batch,
        weight,
        bias,
        sliding=sliding(who, rank, stride, padding, dilation),
        groups=operator.index(groups),
        output_padding=per_axis(who, "output_padding", output_padding, rank),
    )
    output = in_format_of(output, batch, weight, ranks=(4,))
    return output if has_batch else output[0]


conv1d, conv2d, conv3d = (FUSED(with_rank(_conv, n)) for n in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    FUSED(with_rank(_conv_transpose, n)) for n in (1, 2, 3)
)


def unfold(
    input: Tensor,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """[batch, channels, height, width] to [batch, channels * taps, windows]."""
    if not is_batched("unfold", input, 2):
        return unfold(input[None], kernel_size, dilation, padding, stride)[0]
    kernel = per_axis("unfold", "kernel_size", kernel_size, 2)
    window = sliding("unfold", 2, stride, padding, dilation)
    return record_linear(convolution.unfold, input, kernel=kernel, sliding=window)


def fold(
    input: Tensor,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """The adjoint of `unfold`: overlaps add up."""
    if not is_batched("fold", input, 1):
        return fold(input[None], output_size, kernel_size, dilation, padding, stride)[0]
    return record_linear(
        convolution.fold,
        input,
        shape=per_axis("fold", "output_size", output_size, 2),
        kernel=per_axis("fold", "kernel_size", kernel_size, 2),
        sliding=sliding("fold", 2, stride, padding, dilation),
    )


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    output = record_linear(convolution.pixel_shuffle, input, factor=operator.index(upscale_factor))
    return in_format_of(output, input)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    output = record_linear(
        convolution.pixel_unshuffle, input, factor=operator.index(downscale_factor)
    )
    return in_format_of(output, input)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    shuffled = input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
    return in_format_of(shuffled.clone(memory_format=contiguous_format), input)


publish_module(globals())
