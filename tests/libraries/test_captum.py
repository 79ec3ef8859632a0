import pytest
import torch
from captum import attr
from torch import nn

METHODS = {
    "IntegratedGradients": lambda net, x: attr.IntegratedGradients(net).attribute(
        x, target=1, n_steps=5, return_convergence_delta=True
    ),
    "DeepLift": lambda net, x: attr.DeepLift(net).attribute(x, x * 0, target=1),
    "GuidedGradCam": lambda net, x: attr.GuidedGradCam(net, net[0]).attribute(x, target=1),
    "LayerConductance": lambda net, x: attr.LayerConductance(net, net[1]).attribute(
        x, target=1, n_steps=5
    ),
    "LRP": lambda net, x: attr.LRP(net[:3].append(nn.AdaptiveAvgPool2d(1))).attribute(x, (1, 0, 0)),
    "Occlusion": lambda net, x: attr.Occlusion(net).attribute(x, (1, 3, 3), (1, 3, 3), target=1),
}


@pytest.mark.parametrize("name", METHODS)
def test_attributions(pytorch, rng, name):
    net = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    )
    x = torch.tensor(rng.normal(size=(2, 1, 6, 6)), dtype=torch.float32, requires_grad=True)
    pytorch.check(METHODS[name](pytorch.copy_weights(net).eval(), x))
