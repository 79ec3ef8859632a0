"""`pretrained=True` on Jittor's side, against torchvision's own models with random weights."""

import numpy as np
import pytest
import torch
import torchvision

import jitloom as jt
from jitloom._jittor.models import weights

SIDES = {
    "alexnet": 63,
    "googlenet": 36,
    "inception_v3": 75,
    "mnasnet0_5": 33,
    "mobilenet_v2": 33,
    "shufflenet_v2_x0_5": 33,
    "squeezenet1_1": 40,
}
OTHER_SIZES = ["squeezenet1_0", "mnasnet0_75", "mnasnet1_0", "mnasnet1_3"]
OTHER_SIZES += ["shufflenet_v2_x1_0", "shufflenet_v2_x1_5", "shufflenet_v2_x2_0"]
WITH_SIDE_HEADS = "googlenet", "inception_v3"


def random_model(name, rng):
    settings = {"init_weights": False} if name in WITH_SIDE_HEADS else {}
    model = torchvision.models.get_model(name, **settings)
    state = model.state_dict()
    for key, x in state.items():
        array = rng.random(tuple(x.shape), np.float32) * 2 - 1
        array *= np.sqrt(6 / array[0].size) if x.ndim > 1 else 0.2
        is_scale = x.ndim == 1 and key.endswith(("weight", "running_var"))
        state[key] = torch.tensor(array + np.float32(is_scale)) if x.ndim else x
    return model, state


def publish(name, state, monkeypatch):
    """As the file at torchvision's own address for it, and at no other."""
    url = torchvision.models.get_model_weights(name).IMAGENET1K_V1.url
    torch.save(state, "weights.pth")
    files = {url.removeprefix(f"{weights.TORCHVISION}/"): "weights.pth"}
    monkeypatch.setattr(weights, "_downloaded", lambda file, _: files[file])
    return getattr(jt.models, name)


@pytest.mark.parametrize("name", SIDES)
def test_logits(name, pytorch, rng, monkeypatch):
    theirs, state = random_model(name, rng)
    image = rng.standard_normal((1, 3, SIDES[name], SIDES[name]), np.float32)
    if torch.__spec__.name == "torch":
        theirs.load_state_dict(state)
        logits = theirs.eval()(torch.tensor(image)).detach().numpy()
    else:
        build = publish(name, state, monkeypatch)
        with jt.flag_scope(device="cpu" if name in ("alexnet", *WITH_SIDE_HEADS) else "reference"):
            logits = build(pretrained=True).eval()(jt.array(image)).numpy()
        build(pretrained=True, num_classes=3)
        if name in WITH_SIDE_HEADS:
            build(pretrained=True, aux_logits=False)
    pytorch.check(logits / np.abs(logits).max(), atol=1e-4)


@pytest.mark.jitloom_only
@pytest.mark.parametrize("name", OTHER_SIZES)
def test_the_keys_of_the_other_sizes(name, rng, monkeypatch):
    _, state = random_model(name, rng)
    loaded = publish(name, state, monkeypatch)(pretrained=True).state_dict()
    assert loaded.keys() == {key for key in state if not key.endswith("num_batches_tracked")}
