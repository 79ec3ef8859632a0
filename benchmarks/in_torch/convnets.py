"""ResNets and MobileNetV2, with the parameter names of `jitloom.models`."""

import torch
from torch import nn
from torch.nn import functional


def _conv(inputs, outputs, kernel, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


class ResidualBlock(nn.Module):
    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        outputs = width * (4 if bottleneck else 1)
        layers = [(inputs, width, 3, stride), (width, width, 3)]
        if bottleneck:
            layers = [(inputs, width, 1), (width, width, 3, stride), (width, outputs, 1)]
        self.pairs = [(_conv(*layer), nn.BatchNorm2d(layer[1])) for layer in layers]
        for number, (conv, norm) in enumerate(self.pairs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm)
        self.downsample = nn.Identity()
        if stride != 1 or inputs != outputs:
            self.downsample = nn.Sequential(
                _conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        y = x
        for conv, norm in self.pairs[:-1]:
            y = norm(conv(y)).relu_()
        conv, norm = self.pairs[-1]
        return norm(conv(y)).add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, depths, bottleneck):
        super().__init__()
        self.conv1, self.bn1 = _conv(3, 64, 7, 2), nn.BatchNorm2d(64)
        channels = 64
        for stage, depth in enumerate(depths):
            blocks = []
            for number in range(depth):
                stride = 2 if stage and not number else 1
                blocks.append(ResidualBlock(channels, 64 << stage, stride, bottleneck))
                channels = (64 << stage) * (4 if bottleneck else 1)
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.mean(x, (2, 3)))


def resnet18():
    return ResNet((2, 2, 2, 2), bottleneck=False)


def resnet50():
    return ResNet((3, 4, 6, 3), bottleneck=True)


def _unit(inputs, outputs, kernel, stride=1, groups=1):
    conv = _conv(inputs, outputs, kernel, stride, groups)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        hidden, self.is_residual = inputs * expansion, stride == 1 and inputs == outputs
        layers = [] if expansion == 1 else [_unit(inputs, hidden, 1)]
        layers.append(_unit(hidden, hidden, 3, stride, groups=hidden))
        self.conv = nn.Sequential(*layers, _conv(hidden, outputs, 1), nn.BatchNorm2d(outputs))

    def forward(self, x):
        return x + self.conv(x) if self.is_residual else self.conv(x)


class MobileNetV2(nn.Module):
    """A stage is its expansion, channels, blocks and stride."""

    def __init__(self, stages):
        super().__init__()
        inputs, layers = 32, [_unit(3, 32, 3, stride=2)]
        for expansion, outputs, count, stride in stages:
            for step in [stride] + [1] * (count - 1):
                layers.append(InvertedResidual(inputs, outputs, step, expansion))
                inputs = outputs
        self.features = nn.Sequential(*layers, _unit(inputs, 1280, 1))
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, 1000))

    def forward(self, x):
        return self.classifier(self.features(x).mean((2, 3)))


def mobilenet_v2():
    return MobileNetV2(
        [
            (1, 16, 1, 1),
            (6, 24, 2, 2),
            (6, 32, 3, 2),
            (6, 64, 4, 2),
            (6, 96, 3, 1),
            (6, 160, 3, 2),
            (6, 320, 1, 1),
        ]
    )
