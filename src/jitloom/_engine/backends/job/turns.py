"""What a rank is about to do with the others, and what to say if they differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from jitloom._engine.backends.job.errors import DistributedError


class Turn(NamedTuple):
    action: str
    """It completes "Rank 1 is at ..."."""
    operands: tuple[str, ...] = ()
    where: Callable[[], str] = str


LAST_TURN = Turn("the end of its program")

Report = tuple[str, tuple[str, ...], str]
"""A turn as it is sent to other ranks."""


def disagreement(reports: Sequence[Report]) -> DistributedError:
    """`reports` has each rank's turn. Of many operands, the first that differs is named."""
    columns = zip_longest(*(operands for _, operands, _ in reports))
    first = next((n for n, column in enumerate(columns) if len(set(column)) > 1), 0)
    ranks: dict[str, list[int]] = {}
    for rank, (action, operands, where) in enumerate(reports):
        shown = "".join(f", with {each}" for each in operands[first : first + 1])
        among = f" among {len(operands)} arrays" if len(operands) > 1 else ""
        place = f", at {where}" if where else ""
        ranks.setdefault(f"{action}{shown}{among}{place}", []).append(rank)
    lines = [f"  rank {', '.join(map(str, each))}: {text}\n" for text, each in ranks.items()]
    return DistributedError(
        f"The ranks disagree about their next collective.\n{''.join(lines)}"
        "Every rank must record the same collectives, in one order, on arrays of the same types."
    )
