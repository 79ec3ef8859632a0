"""PyTorch's API on jitloom's compiler: `import jitloom.torch as torch`."""

# `_tensor` comes first, since it and `_aliasing` refer to each other.
from jitloom.torch._tensor import Tensor

# isort: split
import math as _math
import typing as _typing

from jitloom._engine.errors import OutOfMemoryError
from jitloom.torch import (
    _absent,
    _complex,
    _complex_rules,
    _conversion,
    _copying,
    _creation,
    _dtypes,
    _elsewhere,
    _exchange,
    _gathering,
    _indexing,
    _joining,
    _operators,
    _ordering,
    _pointwise,
    _printing,
    _products,
    _publishing,
    _queries,
    _random,
    _ranges,
    _rearranging,
    _reductions,
    _searching,
    _settings,
    _sharing,
    _statistics,
    _storages,
    _subclasses,
    _typed,
    _views,
    autograd,
)
from jitloom.torch._device import device, get_default_device, set_default_device
from jitloom.torch._dtypes import (
    can_cast,
    channels_last,
    channels_last_3d,
    contiguous_format,
    dtype,
    finfo,
    get_default_dtype,
    iinfo,
    layout,
    memory_format,
    preserve_format,
    promote_types,
    set_default_dtype,
    sparse_coo,
    strided,
)
from jitloom.torch._generator import Generator, default_generator
from jitloom.torch._grad_modes import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from jitloom.torch._size import Size
from jitloom.torch.version import __version__

e, pi, inf, nan, newaxis = _math.e, _math.pi, _math.inf, _math.nan, None

globals().update(
    {short: _dtypes.NAMED[name] for short, name in _conversion.SHORT_NAMES.items()}
    | _dtypes.NAMED
    | _dtypes.FLOAT8
    | _typed.ON_CPU
    | _publishing.FUNCTIONS
)
del globals()["byte"], globals()["char"]

__all__ = sorted({name for name in (*globals(), *_elsewhere.HOMES) if name[0] != "_"})
_look_further = _absent.absent(__name__)


def __getattr__(name: str) -> _typing.Any:
    return _elsewhere.find(name) if name in _elsewhere.HOMES else _look_further(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_elsewhere.HOMES})
