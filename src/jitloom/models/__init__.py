"""Well-known networks, with torchvision's parameter names."""
# ruff: noqa: F403, F405

from jitloom.models import (
    densenet,
    inception,
    mnasnet,
    mobilenet,
    res2net,
    resnet,
    shufflenetv2,
    squeezenet,
    vgg,
)
from jitloom.models.alexnet import AlexNet, alexnet
from jitloom.models.densenet import *
from jitloom.models.googlenet import GoogLeNet, googlenet
from jitloom.models.inception import Inception3, inception_v3
from jitloom.models.mnasnet import *
from jitloom.models.mobilenet import MobileNetV2, mobilenet_v2
from jitloom.models.res2net import res2net50, res2net101
from jitloom.models.resnet import *
from jitloom.models.shufflenetv2 import (
    ShuffleNetV2,
    shufflenet_v2_x0_5,
    shufflenet_v2_x1_0,
    shufflenet_v2_x1_5,
    shufflenet_v2_x2_0,
)
from jitloom.models.squeezenet import SqueezeNet, squeezenet1_0, squeezenet1_1
from jitloom.models.vgg import *

__all__ = [
    "VGG", "AlexNet", "BasicBlock", "Bottleneck", "DenseNet", "GoogLeNet", "Inception3", "MNASNet",
    "MobileNetV2", "ResNet", "Resnet18", "Resnet26", "Resnet34", "Resnet38", "Resnet50",
    "Resnet101", "Resnet152", "Resnext50_32x4d", "Resnext101_32x8d", "ShuffleNetV2", "SqueezeNet",
    "Wide_resnet50_2", "Wide_resnet101_2", "alexnet", "conv1x1", "conv3x3", "densenet",
    "densenet121", "densenet161", "densenet169", "densenet201", "googlenet", "inception",
    "inception_v3", "mnasnet", "mnasnet0_5", "mnasnet0_75", "mnasnet1_0", "mnasnet1_3", "mobilenet",
    "mobilenet_v2", "res2net", "res2net50", "res2net101", "resnet", "resnet18", "resnet26",
    "resnet34", "resnet38", "resnet50", "resnet101", "resnet152", "resnext50_32x4d",
    "resnext101_32x8d", "shufflenet_v2_x0_5", "shufflenet_v2_x1_0", "shufflenet_v2_x1_5",
    "shufflenet_v2_x2_0", "shufflenetv2", "squeezenet", "squeezenet1_0", "squeezenet1_1", "vgg",
    "vgg11", "vgg11_bn", "vgg13", "vgg13_bn", "vgg16", "vgg16_bn", "vgg19", "vgg19_bn",
    "wide_resnet50_2", "wide_resnet101_2",
]  # fmt: skip
