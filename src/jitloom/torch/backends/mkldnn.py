"""oneDNN, which jitloom does not use. Its settings can be made, and would only change speed."""

import sys
from contextlib import nullcontext
from typing import Any

from jitloom.torch._compat.absent import publish_module
from jitloom.torch.backends._settings import WithPrecision

enabled = deterministic = False
matmul, conv, rnn = (WithPrecision(f"{__name__}.{op}") for op in ("matmul", "conv", "rnn"))


def is_available() -> bool:
    return False


def flags(*args: Any, **settings: Any) -> nullcontext[None]:
    return nullcontext()


sys.modules[__name__].__class__ = WithPrecision
publish_module(globals())
