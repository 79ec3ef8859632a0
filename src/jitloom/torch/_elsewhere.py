"""Top-level functions and methods that live in a subpackage, which is imported when needed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from jitloom.torch._publishing import named
from jitloom.torch._tensor import Tensor

_METHODS = (
    "inverse det logdet slogdet pinverse matrix_power matrix_exp svd cholesky_solve kron histc "
    "lgamma digamma igamma igammac mvlgamma stft istft cholesky cholesky_inverse qr"
)
"""The names below that are also methods."""
FOREACH = (
    "abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp maximum minimum mul neg norm "
    "pow reciprocal rsqrt sign sqrt sub zero log log1p expm1 sigmoid tanh atan max round"
)
_ELSEWHERE = {
    "_scientific": f"{_METHODS} polygamma tensordot vander",
    "nn.functional": (
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d layer_norm "
        "group_norm rms_norm max_pool1d max_pool2d avg_pool1d cosine_similarity "
        "pairwise_distance pixel_shuffle pixel_unshuffle prelu selu celu bilinear hardshrink "
        "pdist channel_shuffle threshold rrelu max_pool3d adaptive_avg_pool1d"
    ),
    "_reordered": "dropout embedding",
    "func": "vmap",
    "cuda": "Event Stream",
    "sparse": "sparse_coo_tensor spmm to_sparse",
    "autograd": "is_anomaly_enabled",
    "serialization": "save load",
    "_compiling": "compile",
    "_foreach": " ".join(f"_foreach_{op} _foreach_{op}_" for op in FOREACH.split()),
    "storage": "UntypedStorage untyped_storage",
    "amp": (
        "autocast GradScaler is_autocast_enabled is_autocast_cpu_enabled get_autocast_dtype "
        "get_autocast_gpu_dtype get_autocast_cpu_dtype"
    ),
}
"""The names that each module has on the top level's behalf."""

HOMES = {name: module for module, names in _ELSEWHERE.items() for name in names.split()}


def find(name: str) -> Any:
    return getattr(importlib.import_module(f"jitloom.torch.{HOMES[name]}"), name)


def _method(name: str) -> Callable[..., Any]:
    return named(name, lambda *args, **keywords: find(name)(*args, **keywords))


for _name in (*_METHODS.split(), "untyped_storage", "to_sparse"):
    setattr(Tensor, _name, _method(_name))
