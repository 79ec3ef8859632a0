"""A public path is the front end's own module, under the name `jitloom` and under `jittor`."""

import subprocess
import sys

import pytest

from jitloom import models, nn

PROGRAM = """
import importlib, jitloom
jitloom.alias("jittor")
for path in ("models.resnet", "dataset.mnist", "dataset.dataset", "einops.layers.jittor"):
    assert importlib.import_module(f"{first}.{path}") is importlib.import_module(f"{second}.{path}")
from jittor.models.alexnet import AlexNet
from jittor.dataset.mnist import MNIST
from jittor import dataset, models
assert isinstance(models.alexnet(), AlexNet)  # the function, not the module of its name
assert MNIST is dataset.MNIST is jitloom.dataset.MNIST
"""


@pytest.mark.parametrize("order", [("jittor", "jitloom"), ("jitloom", "jittor")])
def test_a_submodule_is_imported_once(order):
    subprocess.run([sys.executable, "-c", f"first, second = {order}{PROGRAM}"], check=True)


def test_the_front_end_sees_a_patched_name(monkeypatch):
    class Norm(nn.BatchNorm):
        pass

    monkeypatch.setattr(nn, "BatchNorm", Norm)
    assert type(models.resnet.BasicBlock(4, 4).bn1) is Norm


def test_a_star_import_gives_public_names_only():
    names = {}
    exec("from jitloom.nn import *; from jitloom.models import *", names)
    assert {"Conv", "init", "resnet", "resnet50"} <= names.keys()
    assert not {"parts", "module", "publish", "Any"} & names.keys()
