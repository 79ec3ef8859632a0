import io
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoint_tools import exactly

import jitloom as jt
from jitloom import nn, optim

PROGRAM = Path(__file__).with_name("training_run.py")


@pytest.mark.parametrize(
    ("network", "extension"),
    [("perceptron", "pkl"), ("perceptron", "pth"), ("convolutional", "safetensors")],
)
def test_resumed_training_gives_the_bits_of_training_that_ran_through(
    network, extension, device, tmp_path
):
    def train(first, last, start, end):
        paths = (tmp_path / f"{name}.{extension}" for name in (start, end))
        command = [sys.executable, PROGRAM, device, network, str(first), str(last), *paths]
        subprocess.run(command, check=True)
        return jt.load(command[-1])

    through = train(0, 6, "none", "through")
    train(0, 3, "none", "resumed")
    resumed = train(3, 6, "resumed", "resumed")
    assert len(set(through["losses"])) == 6
    assert resumed["losses"] == through["losses"]
    assert exactly(resumed) == exactly(through)


def test_a_weight_that_is_summed_over_resumes_with_the_same_bits(device):
    """A sum follows the layout, so an update must not leave one that a file cannot record."""

    def step(weight):
        normalised = weight / (weight * weight).sum((1, 2, 3), keepdims=True).sqrt()
        optim.SGD([weight], 0.01).step(nn.conv2d(images, normalised).sqr().mean())
        return weight.numpy()

    images, weight = jt.randn(4, 32, 8, 8), jt.randn(48, 32, 3, 3) * 0.05
    step(weight)
    step(weight)
    jt.save(weight, file := io.BytesIO())
    resumed = jt.load(io.BytesIO(file.getvalue()))
    np.testing.assert_array_equal(step(resumed), step(weight))


def draws():
    normal = np.random.normal()  # noqa: NPY002 - its state is under test
    return jt.rand(3).numpy().tolist(), random.gauss(), normal


@pytest.mark.parametrize("extension", ["safetensors", "pth", "pkl"])
def test_random_state_survives_a_file(extension, device, tmp_path):
    draws()  # leaves a spare Gaussian in two of the generators
    jt.save(jt.get_rng_state(), tmp_path / f"state.{extension}")
    expected = draws()
    jt.set_global_seed(99)
    assert draws() != expected
    jt.set_rng_state(jt.load(tmp_path / f"state.{extension}"))
    assert draws() == expected


@pytest.mark.parametrize("broken", [{"numpy": {}}, {"python": (3, (1,), None)}, {"jitloom": 5}])
def test_an_unusable_random_state_changes_nothing(broken):
    other = jt.get_rng_state()
    jt.set_global_seed(7)
    before = jt.get_rng_state()
    with pytest.raises(ValueError, match="what get_rng_state returned"):
        jt.set_rng_state(other | broken)
    assert jt.get_rng_state() == before
