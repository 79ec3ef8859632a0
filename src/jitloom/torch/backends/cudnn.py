"""Settings of convolutions on the GPU. `enabled` and `benchmark` would only change speed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from jitloom.torch import cuda
from jitloom.torch._compat.absent import absent
from jitloom.torch.backends._settings import WithPrecision, setting

__all__ = ["benchmark", "deterministic", "enabled", "flags", "is_available", "version"]

enabled, benchmark = True, False
allow_tf32: bool
deterministic: bool
conv, rnn = WithPrecision(f"{__name__}.conv"), WithPrecision(f"{__name__}.rnn")
is_available = cuda.is_available
__getattr__ = absent(__name__)


def version() -> int | None:
    """None, since no release of cuDNN is built in."""
    return None


@contextmanager
def flags(
    enabled: bool = False,
    benchmark: bool = False,
    benchmark_limit: int = 10,
    deterministic: bool = False,
    allow_tf32: bool = True,
) -> Iterator[None]:
    """The settings for a block. `benchmark_limit` would only change speed, too."""
    module = sys.modules[__name__]
    inner = {
        "enabled": enabled,
        "benchmark": benchmark,
        "deterministic": deterministic,
        "allow_tf32": allow_tf32,
    }
    outer = {name: getattr(module, name) for name in inner}
    try:
        for name, value in inner.items():
            setattr(module, name, value)
        yield
    finally:
        for name, value in outer.items():
            setattr(module, name, value)


class _Cudnn(WithPrecision):
    """Takes this module's place, since only a class can have properties."""

    allow_tf32 = setting("cudnn_allow_tf32")
    deterministic = setting("cudnn_deterministic")


sys.modules[__name__] = _Cudnn(__name__)
vars(sys.modules[__name__]).update(globals())
