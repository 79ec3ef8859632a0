"""Well-known networks, with torchvision's parameter names."""
# ruff: noqa: F403

from jitloom._jittor.models import (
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
from jitloom._jittor.models.alexnet import AlexNet, alexnet
from jitloom._jittor.models.densenet import *
from jitloom._jittor.models.googlenet import GoogLeNet, googlenet
from jitloom._jittor.models.inception import Inception3, inception_v3
from jitloom._jittor.models.mnasnet import *
from jitloom._jittor.models.mobilenet import MobileNetV2, mobilenet_v2
from jitloom._jittor.models.res2net import res2net50, res2net101
from jitloom._jittor.models.resnet import *
from jitloom._jittor.models.shufflenetv2 import (
    ShuffleNetV2,
    shufflenet_v2_x0_5,
    shufflenet_v2_x1_0,
    shufflenet_v2_x1_5,
    shufflenet_v2_x2_0,
)
from jitloom._jittor.models.squeezenet import SqueezeNet, squeezenet1_0, squeezenet1_1
from jitloom._jittor.models.vgg import *
