"""What the networks share: their kinds of convolution, and their named sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from jitloom._jittor import init, nn
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

M = TypeVar("M", bound=nn.Module, covariant=True)


def convolution(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int = 1,
    groups: int = 1,
    dilation: int = 1,
    *,
    bias: bool = False,
) -> nn.Conv:
    """Padded to keep the size, and initialised for ReLU as by He et al. (2015)."""
    conv = nn.Conv(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, groups, bias)
    conv.weight = init.relu_invariant_gauss(conv.weight.shape, mode="fan_out")
    if bias:
        conv.bias = init.constant([outputs])
    return conv


def small_init_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    layer.weight, layer.bias = init.gauss(layer.weight.shape, std=0.01), init.constant([outputs])
    return layer


def conv_bn(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, momentum: float = 0.1
) -> list[nn.Module]:
    """A convolution and its batch norm."""
    conv = convolution(inputs, outputs, kernel, stride, groups)
    return [conv, nn.BatchNorm(outputs, momentum=momentum)]


class BasicConv2d(nn.Module):
    """The unit of the Inception networks. The keywords are `nn.Conv`'s."""

    def __init__(self, in_channels: int, out_channels: int, **kwargs: Any) -> None:
        self.conv = nn.Conv(in_channels, out_channels, bias=False, **kwargs)
        self.bn = nn.BatchNorm(out_channels, eps=1e-3)

    def execute(self, x: Var) -> Any:
        return nn.relu(self.bn(self.conv(x)))


def initialise_for_relu(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv):
            init.relu_invariant_gauss_(layer.weight, mode="fan_out")


def rounded_channels(channels: float, step: int) -> int:
    """The nearest multiple of `step` that loses no more than a tenth."""
    nearest = max(int(channels / step + 0.5), 1) * step
    return nearest + step if nearest < 0.9 * channels else nearest


class Variant(Protocol[M]):
    def __call__(self, pretrained: bool = False, **kwargs: Any) -> M:
        """With `pretrained`, it has ImageNet weights. The other arguments are the network's."""


def variant(
    name: str, network: Callable[..., M], *fixed: Any, weights: Weights | None
) -> Variant[M]:
    """The function that builds one size of a network."""

    def build(pretrained: bool = False, **kwargs: Any) -> M:
        """With `pretrained`, it has ImageNet weights. The other arguments are the network's."""
        if not pretrained:
            return network(*fixed, **kwargs)
        if weights is None:
            raise ValueError(
                f"jitloom knows no published weights for {name}. Build it without pretrained=True, "
                "and call its load(path) on a checkpoint that has torchvision's names."
            )
        return weights.loaded_into(network(*fixed, **{**weights.settings, **kwargs}))

    build.__name__ = build.__qualname__ = name
    return build
