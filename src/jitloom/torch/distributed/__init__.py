"""What a program asks in order to learn that it runs alone."""

from jitloom.torch._absent import absent as _absent

__all__ = ["is_available", "is_initialized"]


def is_available() -> bool:
    return False


def is_initialized() -> bool:
    return False


__getattr__ = _absent(__name__)
