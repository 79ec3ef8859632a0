"""Published ImageNet weights: timm's on the Hugging Face Hub, and torchvision's files."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from jitloom._engine.backends.kernel_cache import cache_root
from jitloom._jittor import files, nn
from jitloom.checkpoint import CheckpointError

M = TypeVar("M", bound=nn.Module)

TORCHVISION = "https://download.pytorch.org/models"


@dataclass(frozen=True)
class Weights:
    name: str
    """A repository of timm's, or a .pth file of torchvision's, named after its SHA-256."""
    heads: tuple[str, ...] = ("fc",)
    """The last layers. One for other classes stays as it is, and a model may lack a side one."""
    dense: Mapping[str, str] = field(default_factory=dict)
    """Our name for each linear layer that timm names, or shapes, in its own way."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The network's arguments that they were trained with."""

    def loaded_into(self, model: M, *, progress: bool = True) -> M:
        if self.name.endswith(".pth"):
            published = files.load(_downloaded(self.name, progress))
        else:
            published = files.load(f"hf://timm/{self.name}/model.safetensors")
        state, own = {}, dict(model.named_parameters())
        absent = {x.partition(".")[0] for x in self.heads if f"{x}.bias" not in own}
        for key, tensor in published.items():
            layer, _, part = key.rpartition(".")
            if layer in self.dense:
                key = f"{self.dense[layer]}.{part}"
                tensor = tensor.flatten(1) if tensor.ndim > 2 else tensor
            if key.partition(".")[0] not in absent:
                state[key] = tensor
        for head in self.heads:
            if (bias := f"{head}.bias") in state and own[bias].shape != state[bias].shape:
                state |= {key: each for key, each in own.items() if key.startswith(f"{head}.")}
        model.load_parameters(state, strict=True)
        return model


def _downloaded(name: str, progress: bool) -> Path:
    """A file that is already there is checked too, since users may bring it themselves."""
    from jitloom._data.download import download  # noqa: PLC0415 - slow to import

    path = cache_root() / "checkpoints" / name
    due = path.stem.rpartition("-")[2]
    if not path.exists():
        download(f"{TORCHVISION}/{name}", path, due, "sha256", progress)
        return path
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if not found.startswith(due):
        raise CheckpointError(
            f"{path} is not the published file: its SHA-256 is {found}, where {due} was due.",
            hint="Delete it, and it is downloaded again.",
        )
    return path
