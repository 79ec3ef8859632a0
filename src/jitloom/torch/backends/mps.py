"""Apple's GPUs, which jitloom does not use."""

from jitloom.torch._absent import absent

__all__ = ["is_available", "is_built"]


def is_available() -> bool:
    return False


is_built = is_available

__getattr__ = absent(__name__)
