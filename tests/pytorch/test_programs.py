"""Whole programs, run unchanged on PyTorch and on jitloom."""

import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

pytest.importorskip("torch")

HERE = Path(__file__).parent
needs_timm = pytest.mark.skipif(
    importlib.util.find_spec("timm") is None, reason="needs `pip install --no-deps timm`"
)


def python(*arguments):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=offline
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "char_gpt",
            "--steps 30 --batch 4 --length 16 --width 16 --layers 1 --sample 0 --rate 0.02",
        ),
        ("lstm_lm", "--epochs 2 --batch 8 --length 4 --width 16 --vocabulary 50 --rate 0.02"),
    ],
    ids=["gpt", "lstm"],
)
def test_an_example_follows_pytorchs_loss_curve(name, options, tmp_path, monkeypatch, capsys):
    def on_pytorch(*arguments):
        monkeypatch.setattr(sys, "argv", [*map(str, arguments)])
        runpy.run_path(sys.argv[0], run_name="__main__")
        return capsys.readouterr().out

    text, weights = tmp_path / "text", tmp_path / "weights.pt"
    text.write_text(topics["assignment"][:3000])
    script = HERE.parents[1] / "examples" / f"pytorch_{name}.py"
    arguments = script, *options.split(), "--text", text, "--dropout", 0, "--every", 1
    on_pytorch(*arguments, "--rate", 0, "--save", weights)
    expected, found = (
        np.float64(re.findall(r": \w+ (\d+\.\d+)", run(*arguments, "--load", weights)))
        for run in (on_pytorch, partial(python, "-m", "jitloom", "run", "--as", "torch"))
    )
    assert len(expected) >= 25
    assert expected[-4:-1].mean() < 0.9 * expected[0]
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def assert_timm_agrees(models, folder):
    for library in "pytorch", "jitloom":
        python(HERE / "timm_program.py", library, folder, json.dumps(models))
    for name in models:
        expected, found = (np.load(folder / f"{name}.{x}.npz") for x in ("pytorch", "jitloom"))
        assert list(found) == list(expected)
        for key, values in expected.items():
            limit = 1e-3 * abs(values).max() + 1e-6
            np.testing.assert_allclose(found[key], values, 0, limit, err_msg=f"{name}: {key}")


@needs_timm
def test_timm_models(tmp_path):
    small = {"num_classes": 10}
    models = {
        "resnet50": (32, small | {"layers": [1] * 4, "channels": [4] * 4, "output_stride": 8}),
        "vit_tiny_patch16_224": (32, small | {"img_size": 32, "embed_dim": 24, "depth": 2}),
        "convnext_atto": (64, small | {"depths": [1] * 4, "dims": [8] * 4, "conv_mlp": False}),
    }
    assert_timm_agrees(models, tmp_path)


@needs_timm
def test_timm_resnet18_with_its_published_weights(tmp_path):
    hub, name = pytest.importorskip("huggingface_hub"), "resnet18.a1_in1k"
    if not isinstance(hub.try_to_load_from_cache(f"timm/{name}", "model.safetensors"), str):
        pytest.skip(f"timm/{name} is not in the Hugging Face cache")
    assert_timm_agrees({name: (64, {"pretrained": True})}, tmp_path)
