"""AlexNet, in its form for one device (Krizhevsky, 2014)."""

from __future__ import annotations

from typing import Any

from jitloom._jittor import nn
from jitloom._jittor.models.parts import variant
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["AlexNet", "alexnet"]


class AlexNet(nn.Module):
    """Five convolutions and three linear layers, for images of at least 63 by 63 pixels."""

    def __init__(self, num_classes: int = 1000) -> None:
        self.features = nn.Sequential(
            [nn.Conv(3, 64, 11, stride=4, padding=2), nn.ReLU(), nn.Pool(3, stride=2)],
            [nn.Conv(64, 192, 5, padding=2), nn.ReLU(), nn.Pool(3, stride=2)],
            [nn.Conv(192, 384, 3, padding=1), nn.ReLU()],
            [nn.Conv(384, 256, 3, padding=1), nn.ReLU()],
            [nn.Conv(256, 256, 3, padding=1), nn.ReLU(), nn.Pool(3, stride=2)],
        )
        self.avgpool = nn.Resize((6, 6), "area")  # torchvision's windows, at any size
        self.classifier = nn.Sequential(
            [nn.Dropout(), nn.Linear(256 * 6 * 6, 4096), nn.ReLU()],
            [nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU()],
            nn.Linear(4096, num_classes),
        )

    def execute(self, x: Var) -> Any:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


alexnet = variant(
    "alexnet", AlexNet, weights=Weights("alexnet-owt-7be5be79.pth", ("classifier.6",))
)
