"""Runs timm's models: `timm_program.py pytorch|jitloom FOLDER MODELS`, where MODELS is JSON.

The run on PyTorch comes first, and leaves its weights for the other.
"""

import importlib.abc
import importlib.machinery
import json
import sys
from pathlib import Path

import numpy as np


class AbsentTorchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """timm imports it for its data pipeline. Each of its names here is an empty class."""

    class Anything(type):
        def __getattr__(cls, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return name

    def find_spec(self, name, path, target=None):
        is_ours = name.partition(".")[0] == "torchvision"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module):
        def stand_in(name):
            if name.startswith("_"):
                raise AttributeError(name)
            if name in ("transforms", "functional"):
                return importlib.import_module(f"{module.__name__}.{name}")
            return self.Anything(name, (), {})

        module.__getattr__ = stand_in


def results_of(torch, model, side, is_training):
    rng = np.random.default_rng(0)
    images = torch.tensor(rng.standard_normal((2, 3, side, side), np.float32), requires_grad=True)
    logits = model.train(is_training)(images)
    torch.nn.functional.cross_entropy(logits, torch.tensor([3, 7])).backward()
    grads = {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    tensors = {"logits": logits, "images.grad": images.grad, **grads, **dict(model.named_buffers())}
    flat = torch.cat([x.detach().flatten().float() for x in tensors.values()]).numpy()  # one flush
    ends = np.cumsum([x.numel() for x in tensors.values()])
    return dict(zip(tensors, np.split(flat, ends), strict=False))


def main(library, folder, models):
    if library == "jitloom":
        importlib.import_module("jitloom").alias("torch")
    sys.meta_path.insert(0, AbsentTorchvision())
    torch, timm, _ = map(importlib.import_module, ("torch", "timm", "timm.optim"))
    assert ("jitloom" in torch.Tensor.__module__) == (library == "jitloom")
    for name, (side, options) in json.loads(models).items():
        torch.manual_seed(0)
        model, weights = timm.create_model(name, **options), Path(folder, f"{name}.pth")
        is_published = options.get("pretrained", False)
        if library == "pytorch" and not is_published:
            for parameter in model.parameters():  # a layer that starts at zero would hide others
                parameter.data += torch.randn_like(parameter) / 50
            torch.save(model.state_dict(), weights)
        elif not is_published:
            model.load_state_dict(torch.load(weights))
        np.savez(
            Path(folder, f"{name}.{library}"), **results_of(torch, model, side, not is_published)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
