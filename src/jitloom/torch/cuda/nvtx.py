"""NVTX ranges, as no-ops."""

from jitloom.torch.profiler import record_function as range

__all__ = ["range", "range_pop", "range_push"]


def range_push(msg: str) -> None:
    return None


def range_pop() -> None:
    return None
