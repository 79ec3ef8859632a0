"""Each oracle is a PyTorch function of the weights under torchvision's names."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import jitloom as jt
from jitloom import models, nn
from jitloom._jittor import files
from jitloom.models.resnet import BasicBlock, Bottleneck

# As torchvision publishes them.
SIZES = {
    "resnet18": 11_689_512,
    "Resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnet152": 60_192_808,
    "resnext50_32x4d": 25_028_904,
    "Resnext101_32x8d": 88_791_336,
    "wide_resnet50_2": 68_883_240,
    "wide_resnet101_2": 126_886_696,
    "vgg11": 132_863_336,
    "vgg13_bn": 133_053_736,
    "vgg16": 138_357_544,
    "vgg19": 143_667_240,
    "vgg19_bn": 143_678_248,
    "mobilenet_v2": 3_504_872,
}


@pytest.mark.parametrize(("name", "size"), SIZES.items())
def test_the_number_of_weights(name, size):
    parameters = getattr(models, name)().parameters()
    assert sum(each.numel() for each in parameters if not each.is_stop_grad()) == size


class Oracle:
    """Gives `model` random weights, and takes each of them exactly once."""

    def __init__(self, model, rng):
        self.weights = {}
        for name, parameter in model.named_parameters():
            array = rng.uniform(-1, 1, list(parameter.shape)).astype(np.float32)
            array *= np.sqrt(6 / array[0].size) if array.ndim > 1 else 0.4
            array += array.ndim == 1 and name.endswith(("weight", "running_var"))
            self.weights[name] = torch.tensor(array)
        model.load_parameters(self.weights, strict=True)

    def conv(self, x, name, norm, stride=1, dilation=1):
        weight, bias = self.weights.pop(f"{name}.weight"), self.weights.pop(f"{name}.bias", None)
        padding, groups = weight.shape[2] // 2 * dilation, x.shape[1] // weight.shape[1]
        x = functional.conv2d(x, weight, bias, stride, padding, dilation, groups)
        parts = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *[self.weights.pop(f"{norm}.{part}") for part in parts])

    def linear(self, x, name):
        return x @ self.weights.pop(f"{name}.weight").T + self.weights.pop(f"{name}.bias")

    def check(self, got, want):
        assert not self.weights
        assert_allclose(got.numpy(), want, atol=1e-4 * want.abs().max().item())


def residual_network(oracle, x, blocks):
    x = functional.max_pool2d(oracle.conv(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name, stride, dilation in blocks:
        y, steps = x, [(stride, dilation), (1, 1)]
        steps = [(1, 1), *steps] if f"{name}.conv3.weight" in oracle.weights else steps
        for n, step in enumerate(steps, 1):
            y = oracle.conv(y.relu(), f"{name}.conv{n}", f"{name}.bn{n}", *step)
        if f"{name}.downsample.0.weight" in oracle.weights:
            x = oracle.conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (x + y).relu()
    return oracle.linear(x.mean((2, 3)), "fc")


@pytest.mark.parametrize(
    ("block", "settings", "last"),
    [
        (BasicBlock, {}, [(2, 1), (1, 1)]),
        (
            Bottleneck,
            {"groups": 4, "width_per_group": 2, "replace_stride_with_dilation": [0, 0, 1]},
            [(1, 1), (1, 2)],
        ),
    ],
)
def test_resnets(block, settings, last, rng, device):
    model = models.ResNet(block, [1, 1, 1, 2], 5, **settings).eval()
    oracle, x = Oracle(model, rng), rng.standard_normal((1, 3, 40, 40), np.float32)
    blocks = [("layer1.0", 1, 1), ("layer2.0", 2, 1), ("layer3.0", 2, 1)]
    blocks += [(f"layer4.{n}", *each) for n, each in enumerate(last)]
    oracle.check(model(jt.array(x)), residual_network(oracle, torch.tensor(x), blocks))


def test_mobilenet(rng, device):
    model = models.MobileNetV2(5, 0.5, [(1, 16, 1, 1), (6, 36, 2, 2)]).eval()
    oracle, x = Oracle(model, rng), 4 * rng.standard_normal((2, 3, 12, 12), np.float32)

    def unit(y, name, stride=1):
        return oracle.conv(y, f"features.{name}.0", f"features.{name}.1", stride).clamp(0, 6)

    def projected(y, block, n):
        return oracle.conv(y, f"features.{block}.conv.{n}", f"features.{block}.conv.{n + 1}")

    y = projected(unit(unit(torch.tensor(x), "0", 2), "1.conv.0"), 1, 1)
    y = projected(unit(unit(y, "2.conv.0"), "2.conv.1", 2), 2, 2)
    assert y.shape[1] == 24  # 16 would lose more than a tenth of 18
    y = y + projected(unit(unit(y, "3.conv.0"), "3.conv.1"), 3, 2)
    oracle.check(model(jt.array(x)), oracle.linear(unit(y, "4").mean((2, 3)), "classifier.1"))


def test_vgg_has_torchvisions_layers_in_order():
    model = models.vgg11_bn(num_classes=3)
    letters = {nn.Conv: "C", nn.BatchNorm: "B", nn.ReLU: "R", nn.Linear: "L", nn.Dropout: "D"}
    layers = [*model.features, *model.classifier]
    spelt = "".join(letters.get(type(layer), "|") for layer in layers)
    assert spelt == "CBR|CBR|CBRCBR|CBRCBR|CBRCBR|LRDLRDL"
    assert model.features(jt.ones(2, 3, 64, 96)).shape == [2, 512, 2, 3]
    assert model(jt.ones(2, 3, 64, 96)).shape == [2, 3]


def test_vgg_pools_other_sizes_as_torchvision_does(rng, device):
    x = rng.standard_normal((1, 2, 3, 10), np.float32)
    wanted = functional.adaptive_avg_pool2d(torch.tensor(x), 7)
    assert_allclose(models.vgg11().avgpool(jt.array(x)).numpy(), wanted, atol=1e-6)


def test_a_zero_residual_and_another_norm():
    model = models.resnet26(zero_init_residual=True, norm_layer=lambda n: nn.GroupNorm(2, n))
    assert isinstance(model.layer2[0].downsample[1], nn.GroupNorm)
    assert_array_equal(model.layer2[1].bn3.weight.numpy(), 0)
    assert_array_equal(model.layer2[1].bn2.weight.numpy(), 1)


@pytest.fixture
def hub(monkeypatch):
    """Files by their address, in place of the hub."""
    published = {}
    monkeypatch.setattr(files, "load", published.__getitem__)
    return published


def test_pretrained_weights_load_and_another_head_stays_fresh(hub):
    state = {key: jt.full_like(x, 7) for key, x in models.resnet18().state_dict().items()}
    state["bn1.num_batches_tracked"] = jt.array([5], "int64")
    hub["hf://timm/resnet18.a1_in1k/model.safetensors"] = state
    assert_array_equal(models.resnet18(pretrained=True).fc.bias.numpy(), 7)
    tuned = models.Resnet18(True, num_classes=3)
    assert_array_equal(tuned.bn1.running_var.numpy(), 7)
    assert np.abs(tuned.fc.bias.numpy()).max() < 1
    del state["bn1.bias"]
    with pytest.raises(Exception, match=r"bn1\.bias"):
        models.resnet18(pretrained=True)


def test_timms_names_for_vggs_classifier_are_translated(hub):
    state = {f"features.{k}": x for k, x in models.vgg11().features.state_dict().items()}
    shapes = {"pre_logits.fc1": (4096, 512, 7, 7), "pre_logits.fc2": (4096, 4096, 1, 1)}
    for number, (name, shape) in enumerate({**shapes, "head.fc": (1000, 4096)}.items()):
        state |= {f"{name}.weight": jt.zeros(shape), f"{name}.bias": jt.full(shape[:1], number)}
    hub["hf://timm/vgg11.tv_in1k/model.safetensors"] = state
    classifier = models.vgg11(pretrained=True).classifier
    assert [classifier[n].bias.numpy()[0] for n in (0, 3, 6)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: models.resnet38(pretrained=True), "no published weights for resnet38"),
        (lambda: models.resnet18(groups=2), "Only Bottleneck"),
        (lambda: models.ResNet(BasicBlock, [1, 1, 1]), "four positive counts"),
        (lambda: models.MobileNetV2(inverted_residual_setting=[[1, 2]]), "rows of four"),
    ],
)
def test_bad_arguments(call, message, hub):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_residual_cannot_start_at_zero_without_a_weight():
    with pytest.raises(ValueError, match="zero_init_residual"):
        models.resnet18(zero_init_residual=True, norm_layer=lambda n: nn.BatchNorm(n, affine=False))
