"""Residual networks (He et al., 2015)."""

from __future__ import annotations

from collections.abc import Sequence

from jitloom import init, nn
from jitloom._var.tensor import Var

__all__ = ["BasicBlock", "Bottleneck", "ResNet", "resnet18", "resnet34", "resnet50"]


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv:
    conv = nn.Conv(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    conv.weight = init.relu_invariant_gauss(conv.weight.shape, mode="fan_out")
    return conv


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(
        self, inplanes: int, planes: int, stride: int = 1, downsample: nn.Module | None = None
    ) -> None:
        self.conv1, self.bn1 = _conv(inplanes, planes, 3, stride), nn.BatchNorm(planes)
        self.conv2, self.bn2 = _conv(planes, planes, 3), nn.BatchNorm(planes)
        self.downsample = downsample

    def execute(self, x: Var) -> Var:
        y = nn.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        return nn.relu(y + (x if self.downsample is None else self.downsample(x)))


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(
        self, inplanes: int, planes: int, stride: int = 1, downsample: nn.Module | None = None
    ) -> None:
        self.conv1, self.bn1 = _conv(inplanes, planes, 1), nn.BatchNorm(planes)
        self.conv2, self.bn2 = _conv(planes, planes, 3, stride), nn.BatchNorm(planes)
        self.conv3, self.bn3 = _conv(planes, 4 * planes, 1), nn.BatchNorm(4 * planes)
        self.downsample = downsample

    def execute(self, x: Var) -> Var:
        y = nn.relu(self.bn1(self.conv1(x)))
        y = nn.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return nn.relu(y + (x if self.downsample is None else self.downsample(x)))


Block = type[BasicBlock] | type[Bottleneck]


def _stage(block: Block, inputs: int, planes: int, count: int, stride: int) -> nn.Sequential:
    outputs, downsample = planes * block.expansion, None
    if stride != 1 or inputs != outputs:
        downsample = nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm(outputs))
    first = block(inputs, planes, stride, downsample)
    return nn.Sequential(first, [block(outputs, planes) for _ in range(count - 1)])


class ResNet(nn.Module):
    def __init__(self, block: Block, layers: Sequence[int], num_classes: int = 1000) -> None:
        wide = block.expansion
        self.conv1, self.bn1 = _conv(3, 64, 7, stride=2), nn.BatchNorm(64)
        self.relu = nn.ReLU()
        self.maxpool = nn.Pool(3, stride=2, padding=1)
        self.layer1 = _stage(block, 64, 64, layers[0], stride=1)
        self.layer2 = _stage(block, 64 * wide, 128, layers[1], stride=2)
        self.layer3 = _stage(block, 128 * wide, 256, layers[2], stride=2)
        self.layer4 = _stage(block, 256 * wide, 512, layers[3], stride=2)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512 * wide, num_classes)

    def execute(self, x: Var) -> Var:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Var = self.fc(self.avgpool(x).flatten(1))
        return logits


def resnet18(*, num_classes: int = 1000) -> ResNet:
    return ResNet(BasicBlock, (2, 2, 2, 2), num_classes)


def resnet34(*, num_classes: int = 1000) -> ResNet:
    return ResNet(BasicBlock, (3, 4, 6, 3), num_classes)


def resnet50(*, num_classes: int = 1000) -> ResNet:
    return ResNet(Bottleneck, (3, 4, 6, 3), num_classes)
