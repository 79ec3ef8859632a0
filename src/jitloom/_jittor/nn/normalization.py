"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import normalization
from jitloom._engine.ops.checks import as_int
from jitloom._engine.purity import impure
from jitloom._jittor.arguments import ints
from jitloom._jittor.creation import ones, zeros
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var, record
from jitloom.distributed._data_parallel import batch_norm_training

Factor: TypeAlias = Var | float | None


def _affine(weight: Factor, bias: Factor) -> tuple[Factor, Factor]:
    """None stands for a weight of 1 or a bias of 0."""
    return (
        weight if isinstance(weight, Var) or weight != 1 else None,
        bias if isinstance(bias, Var) or bias != 0 else None,
    )


@impure
def batch_norm(
    x: Var,
    running_mean: Var,
    running_var: Var,
    weight: Factor = 1,
    bias: Factor = 0,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    sync: bool = False,
) -> Var:
    """`BatchNorm` as a function. In `training` it updates the two running Vars."""
    if running_mean is None or running_var is None or (training and momentum is None):
        raise TypeError("batch_norm needs running_mean, running_var and momentum, but got None.")
    operands = x, *_affine(weight, bias), running_mean, running_var, eps
    if not training:
        return record(normalization.batch_norm_inference, *operands)
    y, mean, variance = batch_norm_training(Var, *operands, momentum, unbiased=False, sync=sync)
    running_mean._assign(mean, keep_grad_fn=False)
    running_var._assign(variance, keep_grad_fn=False)
    return y


def layer_norm(
    x: Var,
    normalized_shape: int | Sequence[int],
    weight: Factor = 1,
    bias: Factor = 0,
    eps: float = 1e-5,
    elementwise_affine: bool = True,
) -> Var:
    """Standardise over the last axes, whose extents are `normalized_shape`."""
    affine = _affine(weight, bias) if elementwise_affine else (None, None)
    shape = ints("layer_norm", normalized_shape)
    return record(normalization.layer_norm, x, *affine, eps, shape=shape)


def instance_norm(
    x: Var,
    running_mean: None = None,
    running_var: None = None,
    weight: Factor = 1,
    bias: Factor = 0,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Var:
    """Standardise each channel of each sample. It tracks nothing, so `momentum` has no effect."""
    if running_mean is not None or running_var is not None:
        raise ValueError("instance_norm tracks no statistics; pass None for the running ones.")
    return record(normalization.instance_norm, x, *_affine(weight, bias), eps)


def group_norm(
    x: Var, num_groups: int, weight: Factor = 1, bias: Factor = 0, eps: float = 1e-5
) -> Var:
    """Standardise each of `num_groups` runs of channels of each sample."""
    groups = as_int("group_norm", "num_groups", num_groups)
    return record(normalization.group_norm, x, *_affine(weight, bias), eps, groups=groups)


class _Norm(Module):
    def _make_affine(self, shape: int | Sequence[int], wanted: bool | None) -> None:
        self.weight = ones(shape) if wanted else None
        self.bias = zeros(shape) if wanted else None

    def _check_channels(self, x: Var, expected: int) -> None:
        if x.ndim < 2 or x.shape[1] != expected:
            raise ShapeError(
                f"{type(self).__name__} expects {expected} channels on axis 1, "
                f"but the input has shape {x.shape}."
            )


class _ChannelNorm(_Norm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool | None = True,
        is_train: bool = True,
        sync: bool = True,
    ) -> None:
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = bool(affine)
        self.is_train = is_train
        self.sync = sync
        self._make_affine(num_features, affine)
        self._make_buffers(num_features)

    def _make_buffers(self, num_features: int) -> None:
        pass


class BatchNorm(_ChannelNorm):
    """Standardises each channel of [batch, channels, ...].

    In training it uses the batch's mean and biased variance, and tracks them; otherwise it uses
    what it has tracked. `sync` says whether the statistics span all processes of a parallel job.
    """

    running_mean: Var
    running_var: Var

    def _make_buffers(self, num_features: int) -> None:
        self.register_buffer("running_mean", zeros(num_features))
        self.register_buffer("running_var", ones(num_features))

    def execute(self, x: Var) -> Var:
        state = self.running_mean, self.running_var, self.weight, self.bias
        return batch_norm(x, *state, self.is_train, self.momentum, self.eps, sync=self.sync)


class InstanceNorm(_ChannelNorm):
    """`instance_norm` as a layer. It is the same in every mode and in every process."""

    def execute(self, x: Var) -> Var:
        self._check_channels(x, self.num_features)
        return instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)


class LayerNorm(_Norm):
    """`layer_norm` as a layer."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
    ) -> None:
        self.normalized_shape = ints("LayerNorm", normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self._make_affine(self.normalized_shape, elementwise_affine)

    def execute(self, x: Var) -> Var:
        operands = x, self.weight, self.bias, self.eps
        return record(normalization.layer_norm, *operands, shape=self.normalized_shape)


class GroupNorm(_Norm):
    """`group_norm` as a layer."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool | None = True,
        is_train: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ShapeError(
                f"GroupNorm cannot split {num_channels} channels into {num_groups} groups."
            )
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = bool(affine)
        self.is_train = is_train
        self._make_affine(num_channels, affine)

    def execute(self, x: Var) -> Var:
        self._check_channels(x, self.num_channels)
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
