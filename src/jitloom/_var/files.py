"""Loading and saving Vars."""

from __future__ import annotations

import hashlib
import os
import pickle
from pathlib import Path
from typing import Any

from jitloom._var.tensor import Var


def load(path: str | os.PathLike[str]) -> Any:
    """What a safetensors file or a trusted pickle holds, with a Var for each tensor."""
    data = Path(path).read_bytes()
    if data[8:9] != b"{":
        return pickle.loads(data)
    import safetensors.numpy  # noqa: PLC0415

    return {name: Var(x, x.dtype) for name, x in safetensors.numpy.load(data).items()}


def save(params_dict: Any, path: str | os.PathLike[str]) -> None:
    """Write a safetensors file or a pickle, as the extension says."""
    if Path(path).suffix == ".safetensors":
        import safetensors.numpy  # noqa: PLC0415

        data = safetensors.numpy.save({name: x.numpy() for name, x in params_dict.items()})
    else:
        data = pickle.dumps(params_dict, 4)
        data += hashlib.sha1(data).digest() + b"HCAJSLHD"
    Path(path).write_bytes(data)
