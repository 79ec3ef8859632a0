"""The figures come from torchvision 0.29, and for Res2Net from timm, with the same weights."""

import math
import zlib
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitloom as jt
from jitloom import models, nn
from jitloom._jittor import files
from jitloom.models import inception
from jitloom.models.googlenet import Inception
from jitloom.models.res2net import Bottle2neck, Res2Net

SIZES = {
    "alexnet": 61_100_840,
    "densenet121": 7_978_856,
    "densenet161": 28_681_000,
    "densenet169": 14_149_480,
    "densenet201": 20_013_928,
    "googlenet": 13_004_888,
    "inception_v3": 27_161_264,
    "mnasnet1_0": 4_383_312,
    "shufflenet_v2_x0_5": 1_366_792,
    "shufflenet_v2_x1_0": 2_278_604,
    "shufflenet_v2_x1_5": 3_503_624,
    "shufflenet_v2_x2_0": 7_393_996,
    "squeezenet1_0": 1_248_424,
    "squeezenet1_1": 1_235_496,
    "res2net50": 25_699_120,
    "res2net101": 45_206_688,
}


def short_alexnet(num_classes):
    model = models.alexnet()
    model.classifier = nn.Linear(9216, num_classes)
    return model


def thin(inputs, outputs, **settings):
    """In groups, so that the wide networks cost less."""
    return inception.BasicConv2d(inputs, outputs, groups=math.gcd(inputs, outputs, 16), **settings)


def thin_googlenet(num_classes):
    blocks = [thin, partial(Inception, conv_block=thin), None]
    return models.GoogLeNet(num_classes, aux_logits=False, blocks=blocks)


def thin_inception(num_classes):
    mixed = [partial(getattr(inception, f"Inception{kind}"), conv_block=thin) for kind in "ABCDE"]
    return models.Inception3(num_classes, aux_logits=False, inception_blocks=[thin, *mixed, None])


# A network for four classes, the side of its image, and its logits.
LOGITS = {
    "alexnet": (short_alexnet, 63, [-9.93574, -58.5094, -57.36, -56.3979]),
    "densenet": (
        lambda num_classes: models.DenseNet(4, (2, 3), 8, 2, 0, num_classes),
        32,
        [2.94065, 31.6085, -26.1746, -10.2424],
    ),
    "googlenet": (thin_googlenet, 36, [-0.280769, 7.36678, 5.93936, 0.537476]),
    "inception": (thin_inception, 75, [0.376122, 0.520062, -1.09899, -5.05262]),
    "mnasnet": (models.mnasnet1_0, 33, [-420.074, -462.649, -377.335, 42.1858]),
    "shufflenet": (models.shufflenet_v2_x0_5, 40, [21.7536, 45.2051, -6.41666, 76.358]),
    "squeezenet1_0": (models.squeezenet1_0, 40, [0, 3.50897, 0, 1.08467]),
    "squeezenet1_1": (models.squeezenet1_1, 40, [0, 0, 1.46876, 0.574268]),
    "res2net": (
        lambda num_classes: Res2Net(Bottle2neck, (2, 1, 1, 1), 4, 3, num_classes),
        33,
        [32.2038, -4.56827, -16.4003, -27.4184],
    ),
}


DEAR_TO_COMPILE = "googlenet", "inception", "mnasnet", "shufflenet", "res2net"


def named_values(key, shape):
    """Seeded by the name, so that a wrong name gives wrong logits."""
    array = np.random.default_rng(zlib.crc32(key.encode())).random(shape, np.float32) * 2 - 1
    array *= np.sqrt(6 / array[0].size) if array.ndim > 1 else 0.2
    return array + np.float32(array.ndim == 1 and key.endswith(("weight", "running_var")))


@pytest.mark.parametrize(("name", "size"), SIZES.items())
def test_the_number_of_weights(name, size):
    parameters = getattr(models, name)().parameters()
    assert sum(each.numel() for each in parameters if not each.is_stop_grad()) == size


@pytest.mark.parametrize("name", LOGITS)
def test_logits(name, device):
    build, side, logits = LOGITS[name]
    model = build(num_classes=4).eval()
    state = {key: named_values(key, tuple(x.shape)) for key, x in model.state_dict().items()}
    model.load_parameters(state, strict=True)
    image = jt.array(named_values("image", (1, 3, side, side)) * side * 8)
    with jt.flag_scope(device="reference" if name in DEAR_TO_COMPILE else device):
        assert_allclose(model(image).numpy()[0], logits, atol=1e-4 * np.abs(logits).max())


def test_mnasnet_scales_its_stages_but_not_its_stem():
    layers = models.mnasnet0_5().layers
    assert [layers[n].weight.shape[:2] for n in (0, 6, 14)] == [[32, 3], [16, 32], [1280, 160]]


@pytest.mark.parametrize(
    ("build", "side", "count"), [(models.googlenet, 224, 3), (models.inception_v3, 299, 2)]
)
def test_the_auxiliary_classifiers(build, side, count):
    image = jt.ones(2, 3, side, side)
    assert [y.shape for y in build(num_classes=5)(image, auxiliary=True)] == [[2, 5]] * count
    with pytest.raises(ValueError, match="aux_logits=False"):
        build(aux_logits=False)(image, auxiliary=True)


@pytest.mark.parametrize(
    ("build", "repository"),
    [(models.densenet121, "densenet121.tv_in1k"), (models.res2net50, "res2net50_26w_4s.in1k")],
)
def test_pretrained_weights_come_from_timm(build, repository, monkeypatch):
    monkeypatch.setattr(files, "load", lambda address: {address: jt.ones(1)})
    with pytest.raises(Exception, match=f"hf://timm/{repository}/model.safetensors"):
        build(pretrained=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: models.GoogLeNet(blocks=[nn.Conv]), "three blocks"),
        (lambda: models.Inception3(inception_blocks=[nn.Conv]), "seven blocks"),
        (lambda: models.MNASNet(0), "positive alpha"),
        (lambda: models.ShuffleNetV2([1], [2]), "three counts"),
        (lambda: models.shufflenetv2.InvertedResidual(4, 8, 1), "No block"),
        (lambda: models.SqueezeNet("2"), "version"),
        (lambda: Bottle2neck(4, 4, stype="last"), "stype"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
