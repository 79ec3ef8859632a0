"""Intel's GPUs, which jitloom does not use."""

from jitloom.torch._compat.absent import publish_module


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


def manual_seed(seed: int) -> None:
    """Programs seed every kind of device, present or not."""


def empty_cache() -> None:
    """It holds no memory."""


manual_seed_all = manual_seed
publish_module(globals())
