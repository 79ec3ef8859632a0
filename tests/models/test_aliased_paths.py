import subprocess
import sys

PROGRAM = """
import jitloom
jitloom.alias("jittor")
from jittor.models.alexnet import AlexNet
from jittor import models
assert isinstance(models.alexnet(), AlexNet)
"""


def test_importing_a_networks_module_keeps_its_function():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
