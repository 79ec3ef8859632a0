"""Finding a step that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

Vector: TypeAlias = NDArray[Any]

DECREASE, FLATNESS, SHORTEST = 1e-4, 0.9, 1e-9


class Point(NamedTuple):
    length: float
    loss: float
    slope: float
    grad: Vector


def _lowest(a: Point, b: Point, low: float, high: float) -> float:
    """The minimum of the cubic through two points, kept from `low` to `high`."""
    a, b = (a, b) if a.length <= b.length else (b, a)
    bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
    square = bend * bend - a.slope * b.slope
    if not square >= 0 or not (divisor := b.slope - a.slope + 2 * math.sqrt(square)):
        return (low + high) / 2
    found = b.length - (b.length - a.length) * (b.slope + math.sqrt(square) - bend) / divisor
    return min(max(found, low), high)


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, length: float, reach: float, budget: int
) -> Point:
    """Tries `length` and at most `budget` more. No element moves more than `reach` a unit."""

    def is_too_high(point: Point) -> bool:
        return point.loss > start.loss + DECREASE * point.length * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -FLATNESS * start.slope

    before, point, tries = start, probe(length), 0
    while tries < budget:  # lengthen, until a good step must lie between the last two
        if is_too_high(point) or (tries > 1 and point.loss >= before.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        nearest = point.length + (point.length - before.length) / 100
        before, point = point, probe(_lowest(before, point, nearest, point.length * 10))
        tries += 1
    else:
        before = start

    best, other = (before, point) if before.loss <= point.loss else (point, before)
    was_near_an_end = False
    for _ in range(tries, budget):
        low, high = sorted((best.length, other.length))
        if (high - low) * reach < SHORTEST:
            break
        length, margin = _lowest(best, other, low, high), (high - low) / 10
        is_near_an_end = min(high - length, length - low) < margin
        if is_near_an_end and (was_near_an_end or length in (low, high)):
            length, is_near_an_end = min(max(length, low + margin), high - margin), False
        was_near_an_end, point = is_near_an_end, probe(length)
        if is_too_high(point) or point.loss >= best.loss:
            best, other = (best, point) if best.loss <= point.loss else (point, best)
        elif is_flat(point):
            return point
        else:
            best, other = point, best if point.slope * (other.length - best.length) >= 0 else other
    return best
