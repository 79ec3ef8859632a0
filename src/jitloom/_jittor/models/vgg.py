"""VGG (Simonyan and Zisserman, 2014)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom._jittor import nn
from jitloom._jittor.models.parts import Variant, convolution, small_init_linear, variant
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["VGG", "vgg11", "vgg13", "vgg16", "vgg19"]
__all__ += ["vgg11_bn", "vgg13_bn", "vgg16_bn", "vgg19_bn"]

_WIDTHS = 64, 128, 256, 512, 512
_TIMM_NAMES = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}


class VGG(nn.Module):
    """`features` ends in 512 channels. `init_weights` starts the classifier as in the paper."""

    def __init__(
        self, features: nn.Module, num_classes: int = 1000, init_weights: bool = True
    ) -> None:
        linear = small_init_linear if init_weights else nn.Linear
        self.features = features
        self.avgpool = nn.Resize((7, 7), "area")  # torchvision's windows, at any size
        self.classifier = nn.Sequential(
            [linear(512 * 7 * 7, 4096), nn.ReLU(), nn.Dropout()],
            [linear(4096, 4096), nn.ReLU(), nn.Dropout()],
            linear(4096, num_classes),
        )

    def execute(self, x: Var) -> Any:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


def _features(depths: Sequence[int], normalised: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    inputs = 3
    for width, depth in zip(_WIDTHS, depths, strict=True):
        for _ in range(depth):
            layers.append(convolution(inputs, width, 3, bias=True))
            layers += [nn.BatchNorm(width), nn.ReLU()] if normalised else [nn.ReLU()]
            inputs = width
        layers.append(nn.Pool(2))
    return nn.Sequential(layers)


def _variant(name: str, depths: Sequence[int]) -> Variant[VGG]:
    def network(**kwargs: Any) -> VGG:
        return VGG(_features(depths, normalised=name.endswith("_bn")), **kwargs)

    return variant(
        name, network, weights=Weights(f"{name}.tv_in1k", ("classifier.6",), _TIMM_NAMES)
    )


vgg11, vgg11_bn = (_variant(name, (1, 1, 2, 2, 2)) for name in ("vgg11", "vgg11_bn"))
vgg13, vgg13_bn = (_variant(name, (2, 2, 2, 2, 2)) for name in ("vgg13", "vgg13_bn"))
vgg16, vgg16_bn = (_variant(name, (2, 2, 3, 3, 3)) for name in ("vgg16", "vgg16_bn"))
vgg19, vgg19_bn = (_variant(name, (2, 2, 4, 4, 4)) for name in ("vgg19", "vgg19_bn"))
