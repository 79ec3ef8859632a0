"""Published models against PyTorch. They are read from the Hugging Face cache, never fetched.

Running the two examples once fills the cache.
"""

import functools
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.nn import functional

import jitloom as jt
from jitloom import models

EXAMPLES = Path(__file__).parents[2] / "examples"
RESNET, GPT2 = "timm/resnet18.a1_in1k", "distilbert/distilgpt2"


@pytest.fixture
def cached(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    offline = functools.partial(hub.hf_hub_download, local_files_only=True)
    monkeypatch.setattr(hub, "hf_hub_download", offline)

    def path(repository, file):
        found = hub.try_to_load_from_cache(repository, file)
        if not isinstance(found, str):
            pytest.skip(f"{repository}/{file} is not in the Hugging Face cache")
        return Path(found)

    return path


def run_example(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def torch_resnet18(weights, x):
    def layer(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        parts = ("running_mean", "running_var", "weight", "bias")
        x = functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{n}" for stage in (1, 2, 3, 4) for n in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1).relu()
        y = layer(y, f"{block}.conv2", f"{block}.bn2", 1)
        if shrinks:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def test_resnet18_logits(cached, device, rng):
    weights = safetensors.torch.load_file(cached(RESNET, "model.safetensors"))
    images = rng.standard_normal((1, 3, 224, 224), np.float32)
    logits = models.resnet18(pretrained=True).eval()(jt.array(images))
    expected = torch_resnet18(weights, torch.from_numpy(images))
    np.testing.assert_allclose(logits.numpy(), expected, rtol=0, atol=1e-3)


def test_the_example_classifies_an_image(cached, device, tmp_path, monkeypatch, capsys):
    weights = safetensors.torch.load_file(cached(RESNET, "model.safetensors"))
    names = json.loads(cached("microsoft/resnet-50", "config.json").read_bytes())["id2label"]
    picture = Image.effect_mandelbrot((320, 240), (-2, -1.2, 1, 1.2), 50)
    picture.save(tmp_path / "picture.png")
    run_example("classify_image.py", tmp_path / "picture.png", monkeypatch=monkeypatch)
    prepared = runpy.run_path(str(EXAMPLES / "classify_image.py"))["prepared"](picture)
    best = torch_resnet18(weights, torch.from_numpy(prepared.numpy())).argmax().item()
    assert capsys.readouterr().out.splitlines()[0].endswith(f"%  {names[str(best)]}")


def torch_greedy(weights, config, tokens, count):
    """With no cache: each step computes the whole text again."""
    weights = {name.removeprefix("transformer."): x for name, x in weights.items()}

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        scale, shift = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.layer_norm(x, x.shape[-1:], scale, shift, config["layer_norm_epsilon"])

    tokens = list(tokens)
    for _ in range(count):
        x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
        for block in (f"h.{n}" for n in range(config["n_layer"])):
            parts = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
            parts = parts.reshape(len(tokens), 3, config["n_head"], -1).permute(1, 2, 0, 3)
            mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
            x = x + linear(mixed.transpose(0, 1).flatten(1), f"{block}.attn.c_proj")
            hidden = linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
            x = x + linear(functional.gelu(hidden, approximate="tanh"), f"{block}.mlp.c_proj")
        tokens.append((weights["wte.weight"] @ norm(x[-1], "ln_f")).argmax().item())
    return tokens


def test_the_example_generates_the_tokens_of_pytorch(cached, device, monkeypatch, capsys):
    tokenizers = pytest.importorskip("tokenizers", "1.0")
    tokenizer = tokenizers.Tokenizer.from_file(str(cached(GPT2, "tokenizer.json"))).compile()
    config = json.loads(cached(GPT2, "config.json").read_bytes())
    weights = safetensors.torch.load_file(cached(GPT2, "model.safetensors"))
    prompt = "The best way to learn a language is"
    run_example("generate_text.py", prompt, "--tokens", 12, monkeypatch=monkeypatch)
    expected = torch_greedy(weights, config, tokenizer.encode(prompt).ids, 12)
    assert capsys.readouterr().out == tokenizer.decode(expected) + "\n"
