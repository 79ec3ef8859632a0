"""Settings of the libraries behind the devices."""

import contextlib as _contextlib
import sys as _sys

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.backends._settings import WithPrecision as _WithPrecision

__all__ = ["cuda", "cudnn", "mkldnn", "mps"]

fp32_precision: str
__allow_nonbracketed_mutation = _contextlib.nullcontext  # no setting is ever frozen
_sys.modules[__name__].__class__ = _WithPrecision
__getattr__ = _absent(__name__)
