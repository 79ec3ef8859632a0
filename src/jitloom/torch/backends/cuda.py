"""Settings of matrix products on the GPU."""

from jitloom.torch._absent import absent
from jitloom.torch.backends._tf32 import WithTf32

__all__ = ["is_built", "matmul"]

matmul = WithTf32(f"{__name__}.matmul")


def is_built() -> bool:
    return True


__getattr__ = absent(__name__)
