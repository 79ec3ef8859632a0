"""Densely connected networks (Huang et al., 2017)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom._jittor import nn
from jitloom._jittor.array_ops import concat
from jitloom._jittor.models.parts import Variant, convolution, variant
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["DenseNet", "densenet121", "densenet161", "densenet169", "densenet201"]


class _DenseLayer(nn.Module):
    """Appends `growth` channels to those that it is given."""

    def __init__(self, inputs: int, growth: int, width: int, drop_rate: float) -> None:
        self.norm1, self.conv1 = nn.BatchNorm(inputs), convolution(inputs, width, 1)
        self.norm2, self.conv2 = nn.BatchNorm(width), convolution(width, growth, 3)
        self.drop = nn.Dropout(drop_rate)

    def execute(self, x: Var) -> Var:
        new = self.conv2(nn.relu(self.norm2(self.conv1(nn.relu(self.norm1(x))))))
        return concat([x, self.drop(new)], 1)


def _transition(inputs: int) -> nn.Sequential:
    norm, conv = nn.BatchNorm(inputs), convolution(inputs, inputs // 2, 1)
    return nn.Sequential({"norm": norm, "relu": nn.ReLU(), "conv": conv, "pool": nn.AvgPool2d(2)})


class DenseNet(nn.Module):
    """`block_config` counts each block's layers, whose bottlenecks are `bn_size` growths wide."""

    def __init__(
        self,
        growth_rate: int = 32,
        block_config: Sequence[int] = (6, 12, 24, 16),
        num_init_features: int = 64,
        bn_size: int = 4,
        drop_rate: float = 0,
        num_classes: int = 1000,
    ) -> None:
        channels = num_init_features
        layers: dict[str, nn.Module] = {
            "conv0": convolution(3, channels, 7, stride=2),
            "norm0": nn.BatchNorm(channels),
            "relu0": nn.ReLU(),
            "pool0": nn.Pool(3, stride=2, padding=1),
        }
        for number, depth in enumerate(block_config, 1):
            layers[f"denseblock{number}"] = block = nn.Sequential()
            for position in range(1, depth + 1):
                layer = _DenseLayer(channels, growth_rate, bn_size * growth_rate, drop_rate)
                block.add_module(f"denselayer{position}", layer)
                channels += growth_rate
            if number < len(block_config):
                layers[f"transition{number}"] = _transition(channels)
                channels //= 2
        self.features = nn.Sequential(layers | {"norm5": nn.BatchNorm(channels)})
        self.classifier = nn.Linear(channels, num_classes)

    def execute(self, x: Var) -> Any:
        return self.classifier(nn.relu(self.features(x)).mean((2, 3)))


def _variant(name: str, *sizes: Any) -> Variant[DenseNet]:
    return variant(name, DenseNet, *sizes, weights=Weights(f"{name}.tv_in1k", ("classifier",)))


densenet121 = _variant("densenet121", 32, (6, 12, 24, 16), 64)
densenet161 = _variant("densenet161", 48, (6, 12, 36, 24), 96)
densenet169 = _variant("densenet169", 32, (6, 12, 32, 32), 64)
densenet201 = _variant("densenet201", 32, (6, 12, 48, 32), 64)
