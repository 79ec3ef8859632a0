"""Downloading weights, into the folder where PyTorch keeps them."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from jitloom import torch
from jitloom._data.download import download
from jitloom._engine.backends.host import home_folder
from jitloom.torch._compat.absent import publish_module

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")
"""Finds the start of the SHA-256 digest in a name like "resnet18-f37072fd.pth"."""

_CHOSEN: dict[str, str] = {}


def _get_torch_home() -> str:
    home = os.environ.get("TORCH_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME") or home_folder() / ".cache", "torch"
    )
    return str(Path(home).expanduser())


def get_dir() -> str:
    return _CHOSEN.get("folder") or str(Path(_get_torch_home(), "hub"))


def set_dir(d: str | os.PathLike[str]) -> None:
    _CHOSEN["folder"] = str(Path(d).expanduser())


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    download(url, Path(dst).expanduser(), hash_prefix or "", "sha256", progress)


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = True,
) -> Any:
    """Downloads once. Unlike PyTorch's, it runs none of the file's code unless it is told to."""
    name = file_name or Path(urlparse(url).path).name
    path = Path(model_dir or Path(get_dir(), "checkpoints"), name)
    if not path.exists():
        digest = HASH_REGEX.search(name) if check_hash else None
        download_url_to_file(url, path, digest[1] if digest else None, progress)
    return torch.load(path, map_location=map_location, weights_only=weights_only)


publish_module(globals(), "HASH_REGEX")
