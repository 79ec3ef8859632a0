"""Intel's GPUs, which jitloom does not use."""

from jitloom.torch._compat.absent import publish_module


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


publish_module(globals())
