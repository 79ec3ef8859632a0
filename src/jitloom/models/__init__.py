"""Well-known networks, with torchvision's parameter names."""

from jitloom.models import mobilenet, resnet, vgg
from jitloom.models.mobilenet import MobileNetV2, mobilenet_v2
from jitloom.models.resnet import *  # noqa: F403
from jitloom.models.vgg import *  # noqa: F403
