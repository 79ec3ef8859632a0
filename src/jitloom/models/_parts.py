"""What the networks share: their kind of convolution, and published weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

from jitloom import init, nn
from jitloom._var import files


def convolution(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, dilation: int = 1,
    *, bias: bool = False,
) -> nn.Conv:  # fmt: skip
    """Padded to keep the size, and initialised for ReLU as by He et al. (2015)."""
    conv = nn.Conv(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, groups, bias)
    conv.weight = init.relu_invariant_gauss(conv.weight.shape, mode="fan_out")
    if bias:
        conv.bias = init.constant([outputs])
    return conv


def narrow_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    layer.weight, layer.bias = init.gauss(layer.weight.shape, std=0.01), init.constant([outputs])
    return layer


def load_pretrained(
    model: nn.Module, repository: str, head: str, dense: Mapping[str, str] | None = None
) -> None:
    """ImageNet weights from timm's `repository`. A `head` for other classes stays as it is.

    `dense` gives our name for each linear layer that timm names, or shapes, in its own way.
    """
    state = {}
    for key, tensor in files.load(f"hf://timm/{repository}/model.safetensors").items():
        layer, _, part = key.rpartition(".")
        if dense and layer in dense:
            key, tensor = f"{dense[layer]}.{part}", tensor.flatten(1) if tensor.ndim > 2 else tensor
        state[key] = tensor
    own = {key: each for key, each in model.named_parameters() if key.startswith(f"{head}.")}
    if f"{head}.bias" in state and own[f"{head}.bias"].shape != state[f"{head}.bias"].shape:
        state |= own
    model.load_parameters(state, strict=True)


def refuse_pretrained(name: str) -> NoReturn:
    raise ValueError(
        f"jitloom knows no published weights for {name}. Build it without pretrained=True, "
        "and call its load(path) on a checkpoint that has torchvision's names."
    )
