"""Inception v3 (Szegedy et al., 2016), for images of 299 by 299 pixels or at least 75 by 75."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jitloom._jittor import nn
from jitloom._jittor.array_ops import concat
from jitloom._jittor.models.parts import BasicConv2d, initialise_for_relu
from jitloom._jittor.models.weights import Weights
from jitloom._jittor.var import Var

__all__ = ["InceptionA", "InceptionB", "InceptionC", "InceptionD", "InceptionE"]
__all__ += ["BasicConv2d", "Inception3", "InceptionAux", "inception_v3"]

Block: TypeAlias = Callable[..., nn.Module]


def _same_padded(size: int, across: int | None = None) -> dict[str, Any]:
    """The settings of a convolution that keeps the image's size."""
    kernel = size, across or size
    return {"kernel_size": kernel, "padding": (kernel[0] // 2, kernel[1] // 2)}


_1X1, _3X3, _5X5 = _same_padded(1), _same_padded(3), _same_padded(5)
_1X3, _3X1 = _same_padded(1, 3), _same_padded(3, 1)
_1X7, _7X1 = _same_padded(1, 7), _same_padded(7, 1)
_STRIDE_2 = {"kernel_size": 3, "stride": 2}


class _Mixed(nn.Module):
    """Branches side by side. The layers of a branch are attributes, numbered if it has several."""

    def __init__(self, in_channels: int, conv_block: Block | None) -> None:
        self._inputs, self._unit = in_channels, conv_block or BasicConv2d
        self._branches: dict[str, list[str]] = {}

    def _add(self, branch: str, *layers: tuple[int, dict[str, Any]], numbered: bool = True) -> None:
        names = [f"{branch}_{n + 1}" for n in range(len(layers))] if numbered else [branch]
        self._branches[branch], inputs = names, self._inputs
        for name, (outputs, settings) in zip(names, layers, strict=True):
            self.add_module(name, self._unit(inputs, outputs, **settings))
            inputs = outputs

    def _through(self, branch: str, x: Var) -> Var:
        if branch == "branch_pool":
            x = nn.pool(x, 3, "mean", padding=1, stride=1)
        for name in self._branches[branch]:
            x = getattr(self, name)(x)
        return x

    def _outputs(self, x: Var) -> list[Var]:
        return [self._through(branch, x) for branch in self._branches]

    def execute(self, x: Var) -> Var:
        return concat(self._outputs(x), 1)


class _GridReduction(_Mixed):
    def _outputs(self, x: Var) -> list[Var]:
        return [*super()._outputs(x), nn.pool(x, 3, "maximum", stride=2)]


class InceptionA(_Mixed):
    """The block of the 35 by 35 grid."""

    def __init__(
        self, in_channels: int, pool_features: int, conv_block: Block | None = None
    ) -> None:
        super().__init__(in_channels, conv_block)
        self._add("branch1x1", (64, _1X1), numbered=False)
        self._add("branch5x5", (48, _1X1), (64, _5X5))
        self._add("branch3x3dbl", (64, _1X1), (96, _3X3), (96, _3X3))
        self._add("branch_pool", (pool_features, _1X1), numbered=False)


class InceptionB(_GridReduction):
    """From the 35 by 35 grid to the 17 by 17 one."""

    def __init__(self, in_channels: int, conv_block: Block | None = None) -> None:
        super().__init__(in_channels, conv_block)
        self._add("branch3x3", (384, _STRIDE_2), numbered=False)
        self._add("branch3x3dbl", (64, _1X1), (96, _3X3), (96, _STRIDE_2))


class InceptionC(_Mixed):
    """The block of the 17 by 17 grid, whose 7 by 7 convolutions are factored."""

    def __init__(
        self, in_channels: int, channels_7x7: int, conv_block: Block | None = None
    ) -> None:
        super().__init__(in_channels, conv_block)
        first, across, down = ((channels_7x7, kernel) for kernel in (_1X1, _1X7, _7X1))
        self._add("branch1x1", (192, _1X1), numbered=False)
        self._add("branch7x7", first, across, (192, _7X1))
        self._add("branch7x7dbl", first, down, across, down, (192, _1X7))
        self._add("branch_pool", (192, _1X1), numbered=False)


class InceptionD(_GridReduction):
    """From the 17 by 17 grid to the 8 by 8 one."""

    def __init__(self, in_channels: int, conv_block: Block | None = None) -> None:
        super().__init__(in_channels, conv_block)
        self._add("branch3x3", (192, _1X1), (320, _STRIDE_2))
        self._add("branch7x7x3", (192, _1X1), (192, _1X7), (192, _7X1), (192, _STRIDE_2))


class InceptionE(nn.Module):
    """The block of the 8 by 8 grid, two of whose branches fork."""

    def __init__(self, in_channels: int, conv_block: Block | None = None) -> None:
        unit = conv_block or BasicConv2d
        self.branch1x1 = unit(in_channels, 320, **_1X1)
        self.branch3x3_1 = unit(in_channels, 384, **_1X1)
        self.branch3x3_2a, self.branch3x3_2b = unit(384, 384, **_1X3), unit(384, 384, **_3X1)
        self.branch3x3dbl_1 = unit(in_channels, 448, **_1X1)
        self.branch3x3dbl_2 = unit(448, 384, **_3X3)
        self.branch3x3dbl_3a, self.branch3x3dbl_3b = unit(384, 384, **_1X3), unit(384, 384, **_3X1)
        self.branch_pool = unit(in_channels, 192, **_1X1)

    def execute(self, x: Var) -> Var:
        short, long = self.branch3x3_1(x), self.branch3x3dbl_2(self.branch3x3dbl_1(x))
        outputs = [self.branch1x1(x), self.branch3x3_2a(short), self.branch3x3_2b(short)]
        outputs += [self.branch3x3dbl_3a(long), self.branch3x3dbl_3b(long)]
        return concat([*outputs, self.branch_pool(nn.pool(x, 3, "mean", padding=1, stride=1))], 1)


class InceptionAux(nn.Module):
    """An auxiliary classifier, whose loss helps the early layers to learn."""

    def __init__(self, in_channels: int, num_classes: int, conv_block: Block | None = None) -> None:
        unit = conv_block or BasicConv2d
        self.conv0, self.conv1 = unit(in_channels, 128, **_1X1), unit(128, 768, kernel_size=5)
        self.fc = nn.Linear(768, num_classes)

    def execute(self, x: Var) -> Any:
        return self.fc(self.conv1(self.conv0(nn.pool(x, 5, "mean", stride=3))).mean((2, 3)))


class Inception3(nn.Module):
    """`inception_blocks` stand in for `BasicConv2d`, `InceptionA` to `E`, and `InceptionAux`.

    `init_weights` starts the convolutions as He et al. (2015) do.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        aux_logits: bool = True,
        inception_blocks: Sequence[Block] | None = None,
        init_weights: bool = True,
    ) -> None:
        if inception_blocks is not None and len(inception_blocks) != 7:
            raise ValueError(f"Inception3 takes seven blocks, but got {len(inception_blocks)}.")
        mixed = InceptionA, InceptionB, InceptionC, InceptionD, InceptionE
        blocks: Sequence[Block] = inception_blocks or (BasicConv2d, *mixed, InceptionAux)
        unit, a, b, c, d, e, auxiliary = blocks
        self.aux_logits = aux_logits
        self.Conv2d_1a_3x3 = unit(3, 32, **_STRIDE_2)
        self.Conv2d_2a_3x3 = unit(32, 32, kernel_size=3)
        self.Conv2d_2b_3x3 = unit(32, 64, **_3X3)
        self.Conv2d_3b_1x1 = unit(64, 80, **_1X1)
        self.Conv2d_4a_3x3 = unit(80, 192, kernel_size=3)
        self.Mixed_5b, self.Mixed_5c, self.Mixed_5d = a(192, 32), a(256, 64), a(288, 64)
        self.Mixed_6a, self.Mixed_6b, self.Mixed_6c = b(288), c(768, 128), c(768, 160)
        self.Mixed_6d, self.Mixed_6e = c(768, 160), c(768, 192)
        self.AuxLogits = auxiliary(768, num_classes) if aux_logits else None
        self.Mixed_7a, self.Mixed_7b, self.Mixed_7c = d(768), e(1280), e(2048)
        self.dropout = nn.Dropout()
        self.fc = nn.Linear(2048, num_classes)
        if init_weights:
            initialise_for_relu(self)

    def execute(self, x: Var, *, auxiliary: bool = False) -> Any:
        """The logits; with `auxiliary`, also those of `AuxLogits`."""
        x = self.Conv2d_2b_3x3(self.Conv2d_2a_3x3(self.Conv2d_1a_3x3(x)))
        x = self.Conv2d_4a_3x3(self.Conv2d_3b_1x1(nn.pool(x, 3, "maximum", stride=2)))
        x = self.Mixed_5d(self.Mixed_5c(self.Mixed_5b(nn.pool(x, 3, "maximum", stride=2))))
        middle = self.Mixed_6e(self.Mixed_6d(self.Mixed_6c(self.Mixed_6b(self.Mixed_6a(x)))))
        x = self.Mixed_7c(self.Mixed_7b(self.Mixed_7a(middle)))
        logits = self.fc(self.dropout(x.mean((2, 3))))
        if not auxiliary:
            return logits
        if self.AuxLogits is None:
            raise ValueError("This Inception3 was built with aux_logits=False.")
        return logits, self.AuxLogits(middle)


_WEIGHTS = Weights("inception_v3_google-0cc3c7bd.pth", ("fc", "AuxLogits.fc"))


def inception_v3(pretrained: bool = False, progress: bool = True, **kwargs: Any) -> Inception3:
    """With `pretrained`, it has ImageNet weights. The other arguments are `Inception3`'s."""
    model = Inception3(**kwargs)
    return _WEIGHTS.loaded_into(model, progress=progress) if pretrained else model
