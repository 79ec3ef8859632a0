"""Choices among boxes. Each depends on the ones before it, so they are made on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def suppress_overlaps(boxes: NDArray[Any], scores: NDArray[Any], limit: float) -> NDArray[Any]:
    """Best first, the boxes whose intersection over union with each better one kept is in `limit`.

    A box is `[left, top, right, bottom]`.
    """
    starts, ends = boxes[:, :2], boxes[:, 2:]
    areas = (ends - starts).prod(axis=1)
    waiting, kept = np.argsort(-scores, kind="stable"), []
    while waiting.size:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        sides = np.minimum(ends[waiting], ends[best]) - np.maximum(starts[waiting], starts[best])
        shared = sides.clip(min=0).prod(axis=1)
        waiting = waiting[~(shared > limit * (areas[waiting] + areas[best] - shared))]
    return np.array(kept, np.int64)
