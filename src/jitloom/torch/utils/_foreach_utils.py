"""Private in PyTorch too, but optimisers import it to prepare their lists for `_foreach_add`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def _group_tensors_by_device_and_dtype(
    tensorlistlist: Sequence[Sequence[Any]], with_indices: bool = False
) -> dict[Any, tuple[list[list[Any]], list[int]]]:
    """Split each list as the first one splits. An empty list stays empty."""
    places: dict[Any, list[int]] = {}
    for place, x in enumerate(tensorlistlist[0]):
        places.setdefault((x.device, x.dtype), []).append(place)
    return {
        key: ([[each[n] for n in chosen if each] for each in tensorlistlist], chosen * with_indices)
        for key, chosen in places.items()
    }
