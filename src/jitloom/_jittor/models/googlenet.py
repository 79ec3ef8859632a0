"""GoogLeNet (Szegedy et al., 2015)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitloom._jittor import nn
from jitloom._jittor.array_ops import concat
from jitloom._jittor.models.parts import BasicConv2d, initialise_for_relu, variant
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["BasicConv2d", "GoogLeNet", "Inception", "InceptionAux", "googlenet"]


class Inception(nn.Module):
    """Four branches side by side. As in the published weights, the "5x5" one is 3 by 3."""

    def __init__(
        self,
        in_channels: int,
        ch1x1: int,
        ch3x3red: int,
        ch3x3: int,
        ch5x5red: int,
        ch5x5: int,
        pool_proj: int,
        conv_block: Callable[..., nn.Module] | None = None,
    ) -> None:
        unit = conv_block or BasicConv2d
        self.branch1 = unit(in_channels, ch1x1, kernel_size=1)
        self.branch2, self.branch3 = (
            nn.Sequential(
                unit(in_channels, narrow, kernel_size=1),
                unit(narrow, outputs, kernel_size=3, padding=1),
            )
            for narrow, outputs in ((ch3x3red, ch3x3), (ch5x5red, ch5x5))
        )
        pool = nn.Pool(3, stride=1, padding=1)
        self.branch4 = nn.Sequential(pool, unit(in_channels, pool_proj, kernel_size=1))

    def execute(self, x: Var) -> Var:
        return concat([self.branch1(x), self.branch2(x), self.branch3(x), self.branch4(x)], 1)


class InceptionAux(nn.Module):
    """An auxiliary classifier, whose loss helps the early layers to learn."""

    def __init__(
        self, in_channels: int, num_classes: int, conv_block: Callable[..., nn.Module] | None = None
    ) -> None:
        self.conv = (conv_block or BasicConv2d)(in_channels, 128, kernel_size=1)
        self.fc1, self.fc2 = nn.Linear(2048, 1024), nn.Linear(1024, num_classes)
        self.dropout = nn.Dropout(0.7)

    def execute(self, x: Var) -> Any:
        features = self.conv(nn.resize(x, (4, 4), "area")).flatten(1)
        return self.fc2(self.dropout(nn.relu(self.fc1(features))))


class GoogLeNet(nn.Module):
    """`blocks` stand in for `BasicConv2d`, `Inception` and `InceptionAux`.

    `init_weights` starts the convolutions as He et al. (2015) do.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        aux_logits: bool = True,
        init_weights: bool = True,
        blocks: Sequence[Callable[..., nn.Module]] | None = None,
    ) -> None:
        if blocks is not None and len(blocks) != 3:
            raise ValueError(f"GoogLeNet takes three blocks, but got {len(blocks)}.")
        unit, mixed, auxiliary = blocks or (BasicConv2d, Inception, InceptionAux)
        self.aux_logits = aux_logits
        self.conv1 = unit(3, 64, kernel_size=7, stride=2, padding=3)
        self.maxpool1 = nn.Pool(3, stride=2, ceil_mode=True)
        self.conv2 = unit(64, 64, kernel_size=1)
        self.conv3 = unit(64, 192, kernel_size=3, padding=1)
        self.maxpool2 = nn.Pool(3, stride=2, ceil_mode=True)
        self.inception3a = mixed(192, 64, 96, 128, 16, 32, 32)
        self.inception3b = mixed(256, 128, 128, 192, 32, 96, 64)
        self.maxpool3 = nn.Pool(3, stride=2, ceil_mode=True)
        self.inception4a = mixed(480, 192, 96, 208, 16, 48, 64)
        self.inception4b = mixed(512, 160, 112, 224, 24, 64, 64)
        self.inception4c = mixed(512, 128, 128, 256, 24, 64, 64)
        self.inception4d = mixed(512, 112, 144, 288, 32, 64, 64)
        self.inception4e = mixed(528, 256, 160, 320, 32, 128, 128)
        self.maxpool4 = nn.Pool(2, stride=2, ceil_mode=True)
        self.inception5a = mixed(832, 256, 160, 320, 32, 128, 128)
        self.inception5b = mixed(832, 384, 192, 384, 48, 128, 128)
        self.aux1 = auxiliary(512, num_classes) if aux_logits else None
        self.aux2 = auxiliary(528, num_classes) if aux_logits else None
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.dropout = nn.Dropout(0.2)
        self.fc = nn.Linear(1024, num_classes)
        if init_weights:
            initialise_for_relu(self)

    def execute(self, x: Var, *, auxiliary: bool = False) -> Any:
        """The logits; with `auxiliary`, also those of `aux2` and `aux1`."""
        x = self.maxpool2(self.conv3(self.conv2(self.maxpool1(self.conv1(x)))))
        early = self.inception4a(self.maxpool3(self.inception3b(self.inception3a(x))))
        late = self.inception4d(self.inception4c(self.inception4b(early)))
        x = self.inception5b(self.inception5a(self.maxpool4(self.inception4e(late))))
        logits = self.fc(self.dropout(self.avgpool(x).flatten(1)))
        if not auxiliary:
            return logits
        if self.aux1 is None or self.aux2 is None:
            raise ValueError("This GoogLeNet was built with aux_logits=False.")
        return logits, self.aux2(late), self.aux1(early)


googlenet = variant(
    "googlenet",
    GoogLeNet,
    weights=Weights("googlenet-1378be20.pth", ("fc", "aux1.fc2", "aux2.fc2")),
)
