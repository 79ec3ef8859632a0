import numpy as np
import pytest
import timm
import timm.optim
import torch
from huggingface_hub import hf_hub_download
from PIL import Image

SMALL = {
    "resnet50": (32, {"layers": [1] * 4, "channels": [4] * 4, "output_stride": 8}),
    "vit_tiny_patch16_224": (32, {"img_size": 32, "embed_dim": 24, "depth": 2}),
    "convnext_atto": (64, {"depths": [1] * 4, "dims": [8] * 4, "conv_mlp": False}),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_training_step(name, pytorch, rng):
    side, options = SMALL[name]
    model = timm.create_model(name, num_classes=10, **options)
    for parameter in model.parameters():  # a layer that starts at zero would hide others
        parameter.data += torch.randn_like(parameter) / 50
    images = torch.tensor(rng.standard_normal((2, 3, side, side), "float32"), requires_grad=True)
    logits = pytorch.copy_weights(model)(images)
    torch.nn.functional.cross_entropy(logits, torch.tensor([3, 7])).backward()
    tensors = [logits, images.grad, *(p.grad for p in model.parameters()), *model.buffers()]
    flat = torch.cat([x.detach().flatten().float() for x in tensors]).numpy()  # one flush
    for found in np.split(flat, np.cumsum([x.numel() for x in tensors[:-1]])):
        pytorch.check(found, 0, 1e-3 * pytorch.value(abs(found).max()) + 1e-6)


@pytest.mark.parametrize("name", ["adamw", "lamb", "lion", "sgdw", "adafactor"])
def test_an_optimiser(name, pytorch, rng):
    model = pytorch.copy_weights(torch.nn.Linear(4, 3))
    optimizer = timm.optim.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.1)
    for x in torch.tensor(rng.standard_normal((2, 5, 4), "float32")):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    pytorch.check(model.state_dict())


def test_resnet18_with_its_published_weights_and_preprocessing(pytorch, rng):
    name = "resnet18.a1_in1k"
    try:
        weights = hf_hub_download(f"timm/{name}", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    model = timm.create_model(
        name, pretrained=True, pretrained_cfg_overlay={"file": weights}
    ).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    image = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype="uint8")).resize((300, 260))
    with torch.no_grad():
        pytorch.check(model(transform(image)[None]), 1e-3, 1e-3)
