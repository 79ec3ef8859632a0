"""`pretrained=True` on Jittor's side, against torchvision's own models with random weights."""

import numpy as np
import pytest
import torch
import torchvision

import jitloom as jt
from jitloom._jittor.models import weights

SIDES = {
    **dict.fromkeys(["mobilenet_v2", "squeezenet1_0", "squeezenet1_1", "googlenet"], 40),
    **dict.fromkeys([f"mnasnet{size}" for size in ("0_5", "0_75", "1_0", "1_3")], 33),
    **dict.fromkeys([f"shufflenet_v2_x{size}" for size in ("0_5", "1_0", "1_5", "2_0")], 33),
    "alexnet": 63,
    "inception_v3": 75,
}


@pytest.mark.parametrize("name", SIDES)
def test_the_file_its_keys_and_the_logits(name, pytorch, rng, tmp_path, monkeypatch):
    has_side_heads = name in ("googlenet", "inception_v3")
    theirs = torchvision.models.get_model(name, **{"init_weights": False} if has_side_heads else {})
    state = {}
    for key, x in theirs.state_dict().items():
        array = rng.random(tuple(x.shape), np.float32) * 2 - 1
        array *= np.sqrt(6 / array[0].size) if x.ndim > 1 else 0.2
        is_scale = x.ndim == 1 and key.endswith(("weight", "running_var"))
        state[key] = torch.tensor(array + np.float32(is_scale)) if x.ndim else x
    image = rng.standard_normal((1, 3, SIDES[name], SIDES[name]), np.float32)
    if torch.__spec__.name == "torch":
        theirs.load_state_dict(state)
        logits = theirs.eval()(torch.tensor(image)).detach().numpy()
    else:
        url = torchvision.models.get_model_weights(name).IMAGENET1K_V1.url
        torch.save(state, path := tmp_path / "weights.pth")
        files = {url.removeprefix(f"{weights.TORCHVISION}/"): path}
        monkeypatch.setattr(weights, "_downloaded", lambda file, _: files[file])
        build = getattr(jt.models, name)
        with jt.flag_scope(device="reference"):
            logits = build(pretrained=True).eval()(jt.array(image)).numpy()
        assert build(pretrained=True, num_classes=3).eval()(jt.array(image)).shape == [1, 3]
        if has_side_heads:
            build(pretrained=True, aux_logits=False)
    pytorch(logits / np.abs(logits).max())
