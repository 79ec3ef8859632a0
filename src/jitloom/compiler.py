"""What programs read from Jittor's compiler module."""

import os as _os
import typing as _typing

from jitloom._engine.backends.host import find_compiler as _find_compiler
from jitloom._jittor.custom_ops import compile_custom_op as compile_custom_op
from jitloom._jittor.custom_ops import compile_custom_ops as compile_custom_ops
from jitloom._jittor.flags import flags as flags
from jitloom._jittor.flags import get_device_count as _get_device_count
from jitloom._jittor.log import LOG as LOG

has_acl = has_rocm = has_corex = False
dlopen_flags = _os.RTLD_NOW
jittor_path = _os.path.dirname(__file__)  # noqa: PTH120 - programs add strings to it


def __getattr__(name: str) -> _typing.Any:
    """Those that follow a flag, or take a search to find."""
    if name in ("has_cuda", "is_cuda"):
        return _get_device_count() > 0
    if name == "cc_path":
        return flags.cc_path or _find_compiler("C++")[0]
    if name in ("cache_path", "cc_flags", "cc_type", "nvcc_flags", "nvcc_path"):
        return getattr(flags, name)
    raise AttributeError(f"module 'jitloom.compiler' has no attribute {name!r}")
