"""The names of `typing`, as TorchScript code imports them."""

from typing import Any, Dict, List, Optional, Tuple, TypeAlias, TypeVar, Union  # noqa: UP035

__all__ = ["Any", "Dict", "List", "Optional", "Tuple", "Union"]

_T = TypeVar("_T")
BroadcastingList1: TypeAlias = _T | list[_T]
"""One value for all axes, or one for each."""
BroadcastingList2 = BroadcastingList3 = BroadcastingList1
