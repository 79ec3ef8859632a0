"""Sharded tensors, which libraries test for."""

from jitloom.torch._compat.absent import absent, placeholder_class

__all__ = ["DTensor", "Partial", "Replicate", "Shard"]

DTensor, Partial, Replicate, Shard = (
    placeholder_class(f"distributed.tensor.{name}") for name in __all__
)

__getattr__ = absent(__name__)
