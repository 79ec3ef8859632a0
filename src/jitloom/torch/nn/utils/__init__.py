"""Gradient clipping, packed sequences, and other ways to hold a module's weights."""

# ruff: noqa: F403, F405
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.nn.utils.clip_grad import *
from jitloom.torch.nn.utils.convert_parameters import *
from jitloom.torch.nn.utils.fusion import *
from jitloom.torch.nn.utils.init import skip_init
from jitloom.torch.nn.utils.spectral_norm import remove_spectral_norm, spectral_norm
from jitloom.torch.nn.utils.weight_norm import remove_weight_norm, weight_norm

__all__ = [
    "clip_grad_norm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "fuse_conv_bn_eval",
    "fuse_conv_bn_weights",
    "fuse_linear_bn_eval",
    "fuse_linear_bn_weights",
    "get_total_norm",
    "parameters_to_vector",
    "remove_spectral_norm",
    "remove_weight_norm",
    "skip_init",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]

__getattr__ = _absent(__name__)
