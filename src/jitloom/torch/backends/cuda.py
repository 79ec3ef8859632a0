"""Settings of matrix products and attention on the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from jitloom.torch._compat.absent import publish_module
from jitloom.torch.backends._settings import WithPrecision, setting


class _Matmul(WithPrecision):
    allow_tf32 = setting("allow_tf32")
    # They permit roundings that jitloom never makes.
    allow_fp16_reduced_precision_reduction = allow_bf16_reduced_precision_reduction = True
    allow_fp16_accumulation = False


matmul = _Matmul(f"{__name__}.matmul")


def is_built() -> bool:
    return True


def enable_flash_sdp(enabled: bool) -> None:
    """The kernels differ in speed only, and jitloom compiles its own."""


def flash_sdp_enabled() -> bool:
    """Attention works, whichever kernels a program has chosen."""
    return True


enable_math_sdp = enable_mem_efficient_sdp = enable_cudnn_sdp = enable_flash_sdp
math_sdp_enabled = mem_efficient_sdp_enabled = cudnn_sdp_enabled = flash_sdp_enabled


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
