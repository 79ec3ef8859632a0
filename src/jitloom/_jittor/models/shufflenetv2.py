"""ShuffleNet V2 (Ma et al., 2018)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from jitloom._jittor import nn
from jitloom._jittor.array_ops import concat
from jitloom._jittor.models.parts import Variant, conv_bn, variant
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["InvertedResidual", "ShuffleNetV2", "channel_shuffle"]
__all__ += ["shufflenet_v2_x0_5", "shufflenet_v2_x1_0", "shufflenet_v2_x1_5", "shufflenet_v2_x2_0"]


def channel_shuffle(x: Var, groups: int) -> Var:
    """Interleave the channels of `groups` equal groups."""
    batch, channels, *space = x.shape
    return x.reshape(batch, groups, channels // groups, *space).transpose(1, 2).reshape(x.shape)


def _separable(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    depthwise = conv_bn(inputs, inputs, 3, stride, groups=inputs)
    return [*depthwise, *conv_bn(inputs, outputs, 1), nn.ReLU()]


class InvertedResidual(nn.Module):
    """With a stride of 1, half of the channels pass unchanged."""

    def __init__(self, inp: int, oup: int, stride: int) -> None:
        half = oup // 2
        if not 1 <= stride <= 3 or (stride == 1 and inp != 2 * half):
            raise ValueError(f"No block goes from {inp} to {oup} channels with stride {stride}.")
        self.stride = stride
        self.branch1 = nn.Sequential(_separable(inp, half, stride) if stride > 1 else [])
        first = conv_bn(inp if stride > 1 else half, half, 1)
        self.branch2 = nn.Sequential(first, nn.ReLU(), _separable(half, half, stride))

    def execute(self, x: Var) -> Var:
        left, right = (x, x) if self.stride > 1 else x.chunk(2, 1)
        return channel_shuffle(concat([self.branch1(left), self.branch2(right)], 1), 2)


class ShuffleNetV2(nn.Module):
    """`stages_out_channels` are those of the stem, the three stages and the last convolution."""

    def __init__(
        self,
        stages_repeats: Sequence[int],
        stages_out_channels: Sequence[int],
        num_classes: int = 1000,
        inverted_residual: Callable[..., nn.Module] = InvertedResidual,
    ) -> None:
        if len(stages_repeats) != 3 or len(stages_out_channels) != 5:
            raise ValueError(
                "ShuffleNetV2 needs three counts of blocks and five of channels, but got "
                f"{stages_repeats} and {stages_out_channels}."
            )
        *widths, last = stages_out_channels
        self.conv1 = nn.Sequential(conv_bn(3, widths[0], 3, stride=2), nn.ReLU())
        self.maxpool = nn.Pool(3, stride=2, padding=1)
        self.stage2, self.stage3, self.stage4 = (
            nn.Sequential(
                inverted_residual(inputs, outputs, 2),
                [inverted_residual(outputs, outputs, 1) for _ in range(1, count)],
            )
            for (inputs, outputs), count in zip(pairwise(widths), stages_repeats, strict=True)
        )
        self.conv5 = nn.Sequential(conv_bn(widths[-1], last, 1), nn.ReLU())
        self.fc = nn.Linear(last, num_classes)

    def execute(self, x: Var) -> Any:
        x = self.stage4(self.stage3(self.stage2(self.maxpool(self.conv1(x)))))
        return self.fc(self.conv5(x).mean((2, 3)))


def _variant(size: str, file: str, *channels: int) -> Variant[ShuffleNetV2]:
    name, weights = f"shufflenet_v2_{size}", Weights(f"shufflenetv2_{file}.pth")
    return variant(name, ShuffleNetV2, (4, 8, 4), (24, *channels), weights=weights)


shufflenet_v2_x0_5 = _variant("x0_5", "x0.5-f707e7126e", 48, 96, 192, 1024)
shufflenet_v2_x1_0 = _variant("x1_0", "x1-5666bf0f80", 116, 232, 464, 1024)
shufflenet_v2_x1_5 = _variant("x1_5", "x1_5-3c479a10", 176, 352, 704, 1024)
shufflenet_v2_x2_0 = _variant("x2_0", "x2_0-8be3c8ee", 244, 488, 976, 2048)
