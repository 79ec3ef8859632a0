"""Access to the `tensorboard` package, which is optional and slow to import."""

from __future__ import annotations

import importlib
import importlib.util
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom.torch._tensor.tensor import Tensor


def tensorboard(module: str) -> Any:
    if importlib.util.find_spec("tensorboard") is None:
        message = "torch.utils.tensorboard needs TensorBoard. Run `pip install tensorboard`."
        raise ModuleNotFoundError(message, name="tensorboard")
    return importlib.import_module(f"tensorboard.{module}")


def write_file(folder: str, path: str, content: bytes) -> None:
    """Through TensorBoard's file systems, as the events are, so that a folder may be a URL."""
    files, target = tensorboard("compat").tf.io.gfile, f"{folder}/{path}"
    files.makedirs(os.path.dirname(target))  # noqa: PTH120 - a Path would drop a URL's slash
    with files.GFile(target, "wb") as file:
        file.write(content)


def as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, Tensor):
        value = value.detach().cpu().numpy()
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"TensorBoard takes numbers, arrays or tensors, but got {value!r}.")
    return array
