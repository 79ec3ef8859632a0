"""MnasNet-B1 (Tan et al., 2019)."""

from __future__ import annotations

from functools import partial
from typing import Any

from jitloom._jittor import nn
from jitloom._jittor.models.parts import (
    Variant,
    conv_bn,
    rounded_channels,
    small_init_linear,
    variant,
)
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["MNASNet", "mnasnet0_5", "mnasnet0_75", "mnasnet1_0", "mnasnet1_3"]

# Channels, kernel, stride, expansion and blocks.
_STAGES = (
    (24, 3, 2, 3, 3),
    (40, 5, 2, 3, 3),
    (80, 5, 2, 6, 3),
    (96, 3, 1, 6, 2),
    (192, 5, 2, 6, 4),
    (320, 3, 1, 6, 1),
)

_unit = partial(conv_bn, momentum=3e-4)


def _separable(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    return [*_unit(inputs, inputs, kernel, stride, inputs), nn.ReLU(), *_unit(inputs, outputs, 1)]


class _InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, expansion: int) -> None:
        hidden = inputs * expansion
        self.apply_residual = inputs == outputs and stride == 1
        self.layers = nn.Sequential(
            _unit(inputs, hidden, 1), nn.ReLU(), _separable(hidden, outputs, kernel, stride)
        )

    def execute(self, x: Var) -> Any:
        return self.layers(x) + x if self.apply_residual else self.layers(x)


class MNASNet(nn.Module):
    """`alpha` scales the channels of the stages. As in Jittor, the stem keeps its width.

    With `scales_stem` it does not, as in torchvision and its published weights.
    """

    def __init__(
        self, alpha: float, num_classes: int = 1000, dropout: float = 0.2, scales_stem: bool = False
    ) -> None:
        if not alpha > 0:
            raise ValueError(f"MNASNet needs a positive alpha, but got {alpha}.")
        self.alpha, self.num_classes = alpha, num_classes
        first, inputs = (rounded_channels(n * alpha, 8) if scales_stem else n for n in (32, 16))
        layers = [*_unit(3, first, 3, 2), nn.ReLU(), *_separable(first, inputs, 3, 1)]
        for channels, kernel, stride, expansion, count in _STAGES:
            outputs, stage = rounded_channels(channels * alpha, 8), nn.Sequential()
            for step in [stride] + [1] * (count - 1):
                stage.append(_InvertedResidual(inputs, outputs, kernel, step, expansion))
                inputs = outputs
            layers.append(stage)
        self.layers = nn.Sequential(layers, _unit(inputs, 1280, 1), nn.ReLU())
        self.classifier = nn.Sequential(nn.Dropout(dropout), small_init_linear(1280, num_classes))

    def execute(self, x: Var) -> Any:
        return self.classifier(self.layers(x).mean((2, 3)))


def _variant(alpha: float, file: str) -> Variant[MNASNet]:
    weights = Weights(file, ("classifier.1",), settings={"scales_stem": True})
    return variant(f"mnasnet{alpha}".replace(".", "_"), MNASNet, alpha, weights=weights)


mnasnet0_5 = _variant(0.5, "mnasnet0.5_top1_67.823-3ffadce67e.pth")
mnasnet0_75 = _variant(0.75, "mnasnet0_75-7090bc5f.pth")
mnasnet1_0 = _variant(1.0, "mnasnet1.0_top1_73.512-f206786ef8.pth")
mnasnet1_3 = _variant(1.3, "mnasnet1_3-a4c69d6f.pth")
