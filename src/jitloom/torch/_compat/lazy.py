"""Top-level functions and methods whose modules are imported on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from jitloom._pickle_paths import set_public_module
from jitloom.torch._ops.dispatch import overridable
from jitloom.torch._ops.registry import add_member

_METHODS = (
    "inverse det logdet slogdet pinverse matrix_power matrix_exp svd cholesky_solve "
    "lgamma digamma igamma igammac mvlgamma cholesky cholesky_inverse qr "
    "i0 geqrf orgqr ormqr lu lu_solve triangular_solve"
)
"""The names below that are also methods."""
_TO_SPARSE = "to_sparse to_sparse_coo to_sparse_csr to_sparse_csc"
FOREACH = (
    "abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp maximum minimum mul neg norm "
    "pow reciprocal rsqrt sign sqrt sub zero log log1p expm1 sigmoid tanh atan max round"
)
_NAMES_BY_MODULE = {
    "jitloom.torch._ops.top_level_forms": (
        f"{_METHODS} polygamma vander dropout embedding lu_unpack svd_lowrank pca_lowrank "
        "chain_matmul bartlett_window kaiser_window constant_pad_nd grid_sampler grid_sampler_2d "
        "grid_sampler_3d batch_norm native_batch_norm native_layer_norm native_group_norm "
        "_softmax_backward_data _log_softmax_backward_data _shape_as_tensor selu_ celu_ threshold_"
    ),
    "jitloom.torch._ops.spectral": "stft istft",
    "jitloom.torch.nn.functional": (
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d layer_norm "
        "group_norm rms_norm max_pool1d max_pool2d avg_pool1d cosine_similarity "
        "pairwise_distance pixel_shuffle pixel_unshuffle prelu selu celu bilinear hardshrink "
        "pdist channel_shuffle threshold rrelu max_pool3d adaptive_avg_pool1d"
    ),
    "jitloom.torch._ops.segments": (
        "segment_reduce _segment_reduce _convert_indices_from_coo_to_csr"
    ),
    "jitloom.torch.distributions._reals": "_sample_dirichlet",
    "jitloom.torch._ops.symbolic": (
        "sym_int sym_float sym_not sym_ite sym_max sym_min sym_sum sym_sqrt sym_fresh_size"
    ),
    "jitloom.torch.func": "vmap",
    "jitloom.torch.accelerator": "get_device_module",
    "jitloom.torch.cuda": "Event Stream",
    "jitloom.torch.sparse": (
        f"sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor spmm {_TO_SPARSE}"
    ),
    "jitloom.torch.autograd": "is_anomaly_enabled",
    "jitloom.torch.serialization": "save load",
    "jitloom.torch._compat.compile": "compile",
    "jitloom.torch._ops.foreach": " ".join(
        f"_foreach_{op} _foreach_{op}_" for op in FOREACH.split()
    ),
    "jitloom.torch.storage": "UntypedStorage is_storage untyped_storage",
    "jitloom.torch.amp": (
        "autocast GradScaler is_autocast_enabled is_autocast_cpu_enabled get_autocast_dtype "
        "get_autocast_gpu_dtype get_autocast_cpu_dtype set_autocast_enabled set_autocast_dtype "
        "is_autocast_cache_enabled clear_autocast_cache"
    ),
}
"""The top-level names that each module defines."""

LAZY_NAMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_FOUND: dict[str, Callable[..., Any]] = {}
"""Kept, since `__torch_function__` tells functions apart by their identity."""

_NEED_DISPATCH = (
    "jitloom.torch._ops.top_level_forms",
    "jitloom.torch._ops.spectral",
    "jitloom.torch._ops.foreach",
)
"""The modules whose functions are not yet overridable under their names at the top level."""
_UNLIKE_FUNCTIONAL = (
    "layer_norm group_norm rms_norm max_pool1d max_pool2d max_pool3d selu celu threshold rrelu"
)
"""In PyTorch the other names from `nn.functional` are the very same functions."""


def _public(plain: Callable[..., Any], qualified_name: str) -> Callable[..., Any]:
    public = overridable(plain, "jitloom.torch")
    public.__name__, public.__qualname__ = qualified_name.rpartition(".")[2], qualified_name
    return public


def find(name: str) -> Any:
    found = _FOUND.get(name)
    if found is None:
        found = getattr(importlib.import_module(LAZY_NAMES[name]), name)
        if LAZY_NAMES[name] in _NEED_DISPATCH or name in _UNLIKE_FUNCTIONAL.split():
            found = _public(found, name)
        set_public_module({name: found}, "jitloom.torch")
        found = _FOUND.setdefault(name, found)
    return found


def _method(name: str) -> Callable[..., Any]:
    return _public(lambda *args, **keywords: find(name)(*args, **keywords), f"Tensor.{name}")


for _name in (*_METHODS.split(), *_TO_SPARSE.split(), "stft", "istft", "untyped_storage"):
    add_member(_name, _method(_name))
