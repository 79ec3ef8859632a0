"""The older path to `torch.profiler`."""

from jitloom.torch.profiler import profile, record_function

__all__ = ["profile", "record_function"]
