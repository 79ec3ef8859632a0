"""SqueezeNet (Iandola et al., 2016)."""

from __future__ import annotations

from typing import Any

from jitloom._engine.ops.checks import check_choice
from jitloom._jittor import nn
from jitloom._jittor.array_ops import concat
from jitloom._jittor.models.parts import Variant, variant
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["Fire", "SqueezeNet", "squeezenet1_0", "squeezenet1_1"]

# The stem's channels and kernel, and the squeezed widths of the modules that follow each pooling.
_VERSIONS = {
    "1_0": (96, 7, ((16, 16, 32), (32, 48, 48, 64), (64,))),
    "1_1": (64, 3, ((16, 16), (32, 32), (48, 48, 64, 64))),
}


class Fire(nn.Module):
    """Squeezes the channels, and expands them again through two kernels side by side."""

    def __init__(
        self, inplanes: int, squeeze_planes: int, expand1x1_planes: int, expand3x3_planes: int
    ) -> None:
        self.squeeze = nn.Conv(inplanes, squeeze_planes, 1)
        self.expand1x1 = nn.Conv(squeeze_planes, expand1x1_planes, 1)
        self.expand3x3 = nn.Conv(squeeze_planes, expand3x3_planes, 3, padding=1)

    def execute(self, x: Var) -> Var:
        x = nn.relu(self.squeeze(x))
        return concat([nn.relu(self.expand1x1(x)), nn.relu(self.expand3x3(x))], 1)


class SqueezeNet(nn.Module):
    """`version` is "1_0", or "1_1", which pools earlier and so costs less."""

    def __init__(self, version: str = "1_0", num_classes: int = 1000) -> None:
        check_choice("SqueezeNet", "version", version, list(_VERSIONS))
        self.num_classes = num_classes
        channels, kernel, stages = _VERSIONS[version]
        self.features = nn.Sequential(nn.Conv(3, channels, kernel, stride=2), nn.ReLU())
        for widths in stages:
            self.features.append(nn.Pool(3, stride=2, ceil_mode=True))
            for width in widths:
                self.features.append(Fire(channels, width, 4 * width, 4 * width))
                channels = 8 * width
        self.classifier = nn.Sequential(
            nn.Dropout(), nn.Conv(channels, num_classes, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        )

    def execute(self, x: Var) -> Any:
        return self.classifier(self.features(x)).flatten(1)


def _variant(version: str, digest: str) -> Variant[SqueezeNet]:
    weights = Weights(f"squeezenet{version}-{digest}.pth", ("classifier.1",))
    return variant(f"squeezenet{version}", SqueezeNet, version, weights=weights)


squeezenet1_0, squeezenet1_1 = _variant("1_0", "b66bff10"), _variant("1_1", "b8a52dc0")
