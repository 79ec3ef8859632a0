"""Well-known networks, with torchvision's parameter names."""
# ruff: noqa: F403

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
