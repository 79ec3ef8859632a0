"""The type of `torch.__version__`."""

from __future__ import annotations

import re
from typing import Any

__all__ = ["TorchVersion"]


def _numbers(version: Any) -> tuple[int, ...]:
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    release = re.match(r"\d+(\.\d+)*", text)
    if release is None:
        raise ValueError(f"{version!r} is not a version.")
    return (*map(int, release[0].split(".")), 0, 0)[:3]


class TorchVersion(str):
    """A string that is ordered as a version, against strings and tuples: 2.13 comes after 2.9."""

    def __lt__(self, other: Any) -> bool:
        return _numbers(self) < _numbers(other)

    def __le__(self, other: Any) -> bool:
        return _numbers(self) <= _numbers(other)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other
