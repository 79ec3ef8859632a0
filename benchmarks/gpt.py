"""The benchmark's GPT, for tests."""

from benchmarks.in_jitloom.transformers import GPT
from benchmarks.workload import Size

__all__ = ["GPT", "Size"]
