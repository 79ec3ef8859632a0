"""Private in PyTorch too, but programs import `default_collate` from here."""

from jitloom.torch._compat.absent import absent

__getattr__ = absent(__name__)
