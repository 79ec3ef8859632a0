"""MobileNetV2 (Sandler et al., 2018)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitloom._jittor import nn
from jitloom._jittor.models.parts import conv_bn, rounded_channels, small_init_linear, variant
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["InvertedResidual", "MobileNetV2", "mobilenet_v2"]

_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(conv_bn(inputs, outputs, kernel, stride, groups), nn.ReLU6())


class InvertedResidual(nn.Module):
    """Widens by `expand_ratio`, convolves each channel by itself, and narrows again."""

    def __init__(self, inp: int, oup: int, stride: int, expand_ratio: float) -> None:
        hidden = round(inp * expand_ratio)
        self.stride, self.use_res_connect = stride, stride == 1 and inp == oup
        layers = [] if expand_ratio == 1 else [_unit(inp, hidden, 1)]
        layers.append(_unit(hidden, hidden, 3, stride, groups=hidden))
        self.conv = nn.Sequential(layers, conv_bn(hidden, oup, 1))

    def execute(self, x: Var) -> Any:
        return x + self.conv(x) if self.use_res_connect else self.conv(x)


class MobileNetV2(nn.Module):
    """A row of `inverted_residual_setting` is a stage's expansion, channels, blocks and stride."""

    def __init__(
        self,
        num_classes: int = 1000,
        width_mult: float = 1.0,
        inverted_residual_setting: Sequence[Sequence[int]] | None = None,
        round_nearest: int = 8,
        block: Callable[..., nn.Module] | None = None,
    ) -> None:
        stages = _STAGES if inverted_residual_setting is None else inverted_residual_setting
        if not stages or any(len(stage) != 4 for stage in stages):
            raise ValueError(f"inverted_residual_setting needs rows of four, but is {stages}.")
        inputs = rounded_channels(32 * width_mult, round_nearest)
        layers = [_unit(3, inputs, 3, stride=2)]
        for expansion, channels, count, stride in stages:
            outputs = rounded_channels(channels * width_mult, round_nearest)
            for step in [stride] + [1] * (count - 1):
                layers.append((block or InvertedResidual)(inputs, outputs, step, expansion))
                inputs = outputs
        self.last_channel = rounded_channels(1280 * max(width_mult, 1), round_nearest)
        self.features = nn.Sequential(layers, _unit(inputs, self.last_channel, 1))
        head = small_init_linear(self.last_channel, num_classes)
        self.classifier = nn.Sequential(nn.Dropout(0.2), head)

    def execute(self, x: Var) -> Any:
        return self.classifier(self.features(x).mean((2, 3)))


mobilenet_v2 = variant(
    "mobilenet_v2", MobileNetV2, weights=Weights("mobilenet_v2-b0353104.pth", ("classifier.1",))
)
