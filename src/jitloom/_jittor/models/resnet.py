"""Residual networks (He et al., 2015), with ResNeXt (Xie et al., 2016) and the wide ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from jitloom._jittor import init, nn
from jitloom._jittor.models.parts import Variant, convolution, variant
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["BasicBlock", "Bottleneck", "ResNet", "conv1x1", "conv3x3"]
__all__ += ["resnet18", "resnet26", "resnet34", "resnet38", "resnet50", "resnet101", "resnet152"]
__all__ += ["resnext50_32x4d", "resnext101_32x8d", "wide_resnet50_2", "wide_resnet101_2"]
__all__ += ["Resnet18", "Resnet26", "Resnet34", "Resnet38", "Resnet50", "Resnet101", "Resnet152"]
__all__ += ["Resnext50_32x4d", "Resnext101_32x8d", "Wide_resnet50_2", "Wide_resnet101_2"]

Norm: TypeAlias = Callable[[int], nn.Module]


def conv3x3(
    in_planes: int, out_planes: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> nn.Conv:
    """A padded convolution with no bias."""
    return convolution(in_planes, out_planes, 3, stride, groups, dilation)


def conv1x1(in_planes: int, out_planes: int, stride: int = 1) -> nn.Conv:
    """A pointwise convolution with no bias."""
    return convolution(in_planes, out_planes, 1, stride)


class BasicBlock(nn.Module):
    """Two 3 by 3 convolutions beside a shortcut."""

    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Norm | None = None,
    ) -> None:
        if (groups, base_width, dilation) != (1, 64, 1):
            raise ValueError("Only Bottleneck takes groups, another width or dilation.")
        norm = norm_layer or nn.BatchNorm
        self.conv1, self.bn1 = conv3x3(inplanes, planes, stride), norm(planes)
        self.relu = nn.ReLU()
        self.conv2, self.bn2 = conv3x3(planes, planes), norm(planes)
        self.downsample, self.stride = downsample, stride

    def execute(self, x: Var) -> Any:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        return self.relu(y + (x if self.downsample is None else self.downsample(x)))


class Bottleneck(nn.Module):
    """A narrow 3 by 3 convolution between two 1 by 1 ones, beside a shortcut."""

    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: Norm | None = None,
    ) -> None:
        norm = norm_layer or nn.BatchNorm
        width, outputs = planes * base_width // 64 * groups, planes * self.expansion
        self.conv1, self.bn1 = conv1x1(inplanes, width), norm(width)
        self.conv2, self.bn2 = conv3x3(width, width, stride, groups, dilation), norm(width)
        self.conv3, self.bn3 = conv1x1(width, outputs), norm(outputs)
        self.relu = nn.ReLU()
        self.downsample, self.stride = downsample, stride

    def execute(self, x: Var) -> Any:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return self.relu(y + (x if self.downsample is None else self.downsample(x)))


Block: TypeAlias = type[BasicBlock] | type[Bottleneck]


class ResNet(nn.Module):
    """`layers` counts the blocks of four stages. The last three may dilate instead of striding."""

    def __init__(
        self,
        block: Block,
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        groups: int = 1,
        width_per_group: int = 64,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        norm_layer: Norm | None = None,
    ) -> None:
        dilate = replace_stride_with_dilation or (False, False, False)
        if len(layers) != 4 or min(layers) < 1 or len(dilate) != 3:
            raise ValueError(
                "ResNet needs four positive counts as layers and three flags as "
                f"replace_stride_with_dilation, but got {layers} and {dilate}."
            )
        # Subclasses read and write these, and call `_make_layer`, as with torchvision's.
        self._norm_layer: Norm = norm_layer or nn.BatchNorm
        self.inplanes, self.dilation = 64, 1
        self.groups, self.base_width = groups, width_per_group
        self.conv1, self.bn1 = convolution(3, 64, 7, stride=2), self._norm_layer(64)
        self.relu = nn.ReLU()
        self.maxpool = nn.Pool(3, stride=2, padding=1)
        self.layer1 = self._make_layer(block, 64, layers[0])
        self.layer2 = self._make_layer(block, 128, layers[1], 2, dilate[0])
        self.layer3 = self._make_layer(block, 256, layers[2], 2, dilate[1])
        self.layer4 = self._make_layer(block, 512, layers[3], 2, dilate[2])
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(self.inplanes, num_classes)
        for module in self.modules() if zero_init_residual else ():
            if isinstance(module, BasicBlock | Bottleneck):
                last: Any = module.bn3 if isinstance(module, Bottleneck) else module.bn2
                if last.weight is None:
                    raise ValueError("zero_init_residual needs a norm_layer that has a weight.")
                last.weight = init.constant(last.weight.shape)

    def _make_layer(
        self, block: Block, planes: int, blocks: int, stride: int = 1, dilate: bool = False
    ) -> nn.Sequential:
        inputs, outputs, before = self.inplanes, planes * block.expansion, self.dilation
        if dilate:
            self.dilation, stride = before * stride, 1
        self.inplanes, norm, shortcut = outputs, self._norm_layer, None
        if stride != 1 or inputs != outputs:
            shortcut = nn.Sequential(conv1x1(inputs, outputs, stride), norm(outputs))
        width = self.groups, self.base_width
        return nn.Sequential(
            block(inputs, planes, stride, shortcut, *width, before, norm),
            [
                block(outputs, planes, 1, None, *width, self.dilation, norm)
                for _ in range(1, blocks)
            ],
        )

    def execute(self, x: Var) -> Any:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


def _variant(
    name: str, block: Block, layers: Sequence[int], weights: str | None, **fixed: Any
) -> Variant[ResNet]:
    published = Weights(f"{name}.{weights}") if weights else None
    return variant(name, partial(ResNet, **fixed), block, layers, weights=published)


resnet18 = Resnet18 = _variant("resnet18", BasicBlock, (2, 2, 2, 2), "a1_in1k")
resnet26 = Resnet26 = _variant("resnet26", Bottleneck, (1, 2, 4, 1), None)
resnet34 = Resnet34 = _variant("resnet34", BasicBlock, (3, 4, 6, 3), "tv_in1k")
resnet38 = Resnet38 = _variant("resnet38", Bottleneck, (2, 3, 5, 2), None)
resnet50 = Resnet50 = _variant("resnet50", Bottleneck, (3, 4, 6, 3), "a1_in1k")
resnet101 = Resnet101 = _variant("resnet101", Bottleneck, (3, 4, 23, 3), "tv_in1k")
resnet152 = Resnet152 = _variant("resnet152", Bottleneck, (3, 8, 36, 3), "tv_in1k")
resnext50_32x4d = Resnext50_32x4d = _variant(
    "resnext50_32x4d", Bottleneck, (3, 4, 6, 3), "tv_in1k", groups=32, width_per_group=4
)
resnext101_32x8d = Resnext101_32x8d = _variant(
    "resnext101_32x8d", Bottleneck, (3, 4, 23, 3), "tv_in1k", groups=32, width_per_group=8
)
wide_resnet50_2 = Wide_resnet50_2 = _variant(
    "wide_resnet50_2", Bottleneck, (3, 4, 6, 3), "tv_in1k", width_per_group=128
)
wide_resnet101_2 = Wide_resnet101_2 = _variant(
    "wide_resnet101_2", Bottleneck, (3, 4, 23, 3), "tv_in1k", width_per_group=128
)
