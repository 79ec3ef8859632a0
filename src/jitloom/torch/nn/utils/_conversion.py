"""A module's parameters in other forms: one vector, folded with a batch norm, or uninitialised."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from jitloom import torch
from jitloom._engine.ops.normalization import fold_batch_norm
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.recording import record_all
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.parameter import Parameter


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return torch.cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Each becomes a view of its slice of `vec`."""
    start = 0
    for parameter in parameters:
        parameter.data = vec.data[start : start + parameter.numel()].view_as(parameter)
        start += parameter.numel()


def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    operands = conv_w, conv_b, bn_w, bn_b, bn_rm, bn_rv, bn_eps
    weight, bias = record_all(fold_batch_norm, *operands, axis=int(transpose))
    own_bias = conv_w if conv_b is None else conv_b
    return Parameter(weight, conv_w.requires_grad), Parameter(bias, own_bias.requires_grad)


def fuse_conv_bn_eval(conv: Any, bn: Any, transpose: bool = False) -> Any:
    """A copy of `conv` that gives what `bn(conv(x))` does."""
    if conv.training or bn.training or bn.running_mean is None:
        raise AssertionError("Fusing needs both layers in eval mode, and running statistics.")
    fused, statistics = copy.deepcopy(conv), (bn.running_mean, bn.running_var, bn.eps)
    fused.weight, fused.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, *statistics, bn.weight, bn.bias, transpose
    )
    return fused


def fuse_linear_bn_weights(
    linear_w: Tensor,
    linear_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor,
    bn_b: Tensor,
) -> tuple[Parameter, Parameter]:
    return fuse_conv_bn_weights(linear_w, linear_b, bn_rm, bn_rv, bn_eps, bn_w, bn_b)


def fuse_linear_bn_eval(linear: Any, bn: Any) -> Any:
    return fuse_conv_bn_eval(linear, bn)


def skip_init(module_cls: Any, *args: Any, **kwargs: Any) -> Any:
    """It is built on the meta device, so it draws no random numbers."""
    device = kwargs.pop("device", None) or "cpu"
    return module_cls(*args, **kwargs, device="meta").to_empty(device=device)


publish_module(globals())
