"""Libraries ask about the subclasses that `__torch_dispatch__` makes, of which there are none."""

from jitloom.torch._compat.absent import absent


def is_traceable_wrapper_subclass(t: object) -> bool:
    return False


__getattr__ = absent(__name__)
