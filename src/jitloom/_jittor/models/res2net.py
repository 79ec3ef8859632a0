"""Res2Net (Gao et al., 2019)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom._engine.ops.checks import check_choice
from jitloom._jittor import nn
from jitloom._jittor.array_ops import concat
from jitloom._jittor.models.parts import Variant, conv_bn, convolution, variant
from jitloom._jittor.models.resnet import ResNet
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["Bottle2neck", "Res2Net", "res2net50", "res2net101"]
__all__ += ["res2net50_26w_4s", "res2net50_26w_6s", "res2net50_26w_8s", "res2net101_26w_4s"]
__all__ += ["res2net50_14w_8s", "res2net50_48w_2s"]


class Bottle2neck(nn.Module):
    """A bottleneck cut into `scale` groups, each of which also sees the result of the one before.

    In the first block of a stage, whose `stype` is "stage", the groups are independent.
    """

    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        baseWidth: int = 26,  # noqa: N803 - Jittor's name
        scale: int = 4,
        stype: str = "normal",
    ) -> None:
        check_choice("Bottle2neck", "stype", stype, ("normal", "stage"))
        width, count = planes * baseWidth // 64, max(scale - 1, 1)
        self.width, self.scale, self.stype = width, scale, stype
        self.conv1, self.bn1 = conv_bn(inplanes, width * scale, 1)
        self.convs = nn.ModuleList([convolution(width, width, 3, stride) for _ in range(count)])
        self.bns = nn.ModuleList([nn.BatchNorm(width) for _ in range(count)])
        self.pool = nn.AvgPool2d(3, stride, padding=1) if stype == "stage" else nn.Identity()
        self.conv3, self.bn3 = conv_bn(width * scale, planes * self.expansion, 1)
        self.downsample = downsample

    def execute(self, x: Var) -> Var:
        groups = nn.relu(self.bn1(self.conv1(x))).split(self.width, 1)
        results: list[Var] = []
        for group, conv, norm in zip(groups, self.convs, self.bns, strict=False):
            is_chained = results and self.stype == "normal"
            results.append(nn.relu(norm(conv(group + results[-1] if is_chained else group))))
        results += [self.pool(group) for group in groups[len(results) :]]
        y = self.bn3(self.conv3(concat(results, 1)))
        return nn.relu(y + (x if self.downsample is None else self.downsample(x)))


class Res2Net(ResNet):
    """A `ResNet` of `Bottle2neck`s, whose groups have `baseWidth` channels in the first stage."""

    def __init__(
        self,
        block: Any,
        layers: Sequence[int],
        baseWidth: int = 26,  # noqa: N803 - Jittor's name
        scale: int = 4,
        num_classes: int = 1000,
    ) -> None:
        self.baseWidth, self.scale = baseWidth, scale
        super().__init__(block, layers, num_classes)

    def _make_layer(
        self, block: Any, planes: int, blocks: int, stride: int = 1, dilate: bool = False
    ) -> nn.Sequential:
        inputs, self.inplanes = self.inplanes, planes * block.expansion
        shortcut = conv_bn(inputs, self.inplanes, 1, stride)
        groups = self.baseWidth, self.scale
        return nn.Sequential(
            block(inputs, planes, stride, nn.Sequential(shortcut), *groups, "stage"),
            [block(self.inplanes, planes, 1, None, *groups) for _ in range(1, blocks)],
        )


def _variant(depth: int, width: int, scale: int) -> Variant[Res2Net]:
    name, layers = f"res2net{depth}_{width}w_{scale}s", (3, 4, {50: 6, 101: 23}[depth], 3)
    return variant(
        name, Res2Net, Bottle2neck, layers, width, scale, weights=Weights(f"{name}.in1k")
    )


res2net50 = res2net50_26w_4s = _variant(50, 26, 4)
res2net50_26w_6s, res2net50_26w_8s = _variant(50, 26, 6), _variant(50, 26, 8)
res2net50_48w_2s, res2net50_14w_8s = _variant(50, 48, 2), _variant(50, 14, 8)
res2net101 = res2net101_26w_4s = _variant(101, 26, 4)
