"""Settings of matrix products and attention on the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from jitloom.torch._compat.absent import publish_module
from jitloom.torch.backends import _setting


class _Matmul(ModuleType):
    allow_tf32 = _setting("allow_tf32")


matmul = _Matmul(f"{__name__}.matmul")


def is_built() -> bool:
    return True


def enable_flash_sdp(enabled: bool) -> None:
    """The kernels differ in speed only, and jitloom compiles its own."""


enable_math_sdp = enable_mem_efficient_sdp = enable_cudnn_sdp = enable_flash_sdp


@contextmanager
def sdp_kernel(
    enable_flash: bool = True,
    enable_math: bool = True,
    enable_mem_efficient: bool = True,
    enable_cudnn: bool = True,
) -> Iterator[None]:
    """The same choice, for a block."""
    yield


publish_module(globals())
