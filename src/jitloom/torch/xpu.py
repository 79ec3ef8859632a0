"""Intel's GPUs, which jitloom does not use."""

from jitloom.torch._compat.absent import absent

__all__ = ["device_count", "is_available"]


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


__getattr__ = absent(__name__)
