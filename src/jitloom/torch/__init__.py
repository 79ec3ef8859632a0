"""PyTorch's API on jitloom's compiler: `import jitloom.torch as torch`.

The ops come from `_ops/registry.py`. Type checkers read the generated `__init__.pyi`.
"""

import math as _math
import sys as _sys
import typing as _typing

from jitloom._engine.runtime.collector import young_collections_only as _young_collections_only
from jitloom._pickle_paths import set_public_module as _set_public_module

with _young_collections_only():  # what importing makes is never garbage
    from jitloom.torch._ops.catalog import NAMESPACE as _NAMESPACE

from jitloom._engine.errors import OutOfMemoryError
from jitloom.torch import autograd
from jitloom.torch._compat import lazy as _lazy
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch._ops.random import Generator, default_generator
from jitloom.torch._tensor.devices import device, get_default_device, set_default_device
from jitloom.torch._tensor.dtypes import (
    can_cast,
    channels_last,
    channels_last_3d,
    contiguous_format,
    dtype,
    finfo,
    get_default_dtype,
    iinfo,
    layout,
    legacy_contiguous_format,
    memory_format,
    preserve_format,
    promote_types,
    set_default_dtype,
    sparse_bsc,
    sparse_bsr,
    sparse_coo,
    sparse_csc,
    sparse_csr,
    strided,
)
from jitloom.torch._tensor.grad_mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.version import __version__

e, pi, inf, nan, newaxis = _math.e, _math.pi, _math.inf, _math.nan, None

globals().update(_NAMESPACE)
__all__ = sorted({name for name in (*globals(), *_lazy.LAZY_NAMES) if name[0] != "_"})
_set_public_module(globals())
_find_submodule = _absent(__name__)


def __getattr__(name: str) -> _typing.Any:
    if name == "torch":  # PyTorch imports itself, and programs come to write `torch.torch`
        return _sys.modules[__package__]
    return _lazy.find(name) if name in _lazy.LAZY_NAMES else _find_submodule(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_lazy.LAZY_NAMES})
