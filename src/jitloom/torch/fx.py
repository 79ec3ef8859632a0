"""What model code mentions in order to be traceable by `torch.fx`. Nothing traces it here."""

from __future__ import annotations

from typing import Any, TypeVar

from jitloom.torch._absent import absent, lacks

__all__ = ["Proxy", "Tracer", "wrap"]

T = TypeVar("T")


class Proxy:
    """For `isinstance`, which is always false."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        raise lacks("tracing by torch.fx")


class Tracer:
    """A base that libraries extend when they are imported."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        raise lacks("tracing by torch.fx")


def wrap(fn_or_name: T) -> T:
    return fn_or_name


__getattr__ = absent(__name__)
