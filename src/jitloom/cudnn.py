"""Jittor's settings for cuDNN. They are accepted without a GPU too."""

import operator as _operator

from jitloom._engine.backends.settings import SETTINGS as _SETTINGS


def set_max_workspace_ratio(ratio: float) -> None:
    """Prefer convolution algorithms whose scratch memory is within this share of the GPU's."""
    if not 0 <= ratio <= 1:
        raise ValueError(f"set_max_workspace_ratio takes a share from 0 to 1, but got {ratio}.")
    _SETTINGS.cudnn_workspace_ratio = float(ratio)


def set_algorithm_cache_size(size: int) -> None:
    """Jittor times the algorithms for this many shapes. jitloom asks cuDNN's heuristics for all."""
    if _operator.index(size) < 0:
        raise ValueError(f"set_algorithm_cache_size takes a count, but got {size}.")
