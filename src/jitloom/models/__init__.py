"""Well-known networks, with torchvision's parameter names."""

from jitloom.models import resnet
from jitloom.models.resnet import ResNet, resnet18, resnet34, resnet50
