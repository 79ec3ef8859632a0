"""Connectionist temporal classification (Graves et al., 2006).

The device picks out the scores that the targets use. The sums over alignments then run on the host,
so that a new length costs no compile.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64, DType
from jitloom._engine.ir.elementwise import where
from jitloom._engine.ir.expr import Lookup
from jitloom._engine.ir.node import Node, Shape
from jitloom._engine.ir.reindex import axes_over, reindex
from jitloom._engine.ops.checks import check_float
from jitloom._engine.ops.losses import reduced
from jitloom._engine.ops.planar import Planar
from jitloom._engine.ops.routine import Routine
from jitloom._engine.ops.shapes import unsqueeze


@dataclass(frozen=True)
class Lattice:
    """Each sample's states: its labels, with a blank before, between and after them."""

    classes: NDArray[Any]
    skips: NDArray[Any]
    """For each state, 0 if it may follow the last but one, else -inf."""
    ends: NDArray[Any]
    """0 for the states in which an alignment may end, else -inf."""
    steps: NDArray[Any]


def lattice(
    shape: Shape, targets: NDArray[Any], steps: NDArray[Any], counts: NDArray[Any], blank: int
) -> Lattice:
    """`targets` has a padded row for each sample, or is all of their labels end to end."""
    if len(shape) != 3 or not steps.shape == counts.shape == shape[1:2]:
        raise ShapeError(
            "ctc_loss needs log_probs of [time, batch, classes] and two lengths for each sample, "
            f"but got shapes {list(shape)}, {list(steps.shape)} and {list(counts.shape)}."
        )
    time, batch, classes = shape
    if any(((x < 0) | (x % 1 != 0)).any() for x in (steps, counts)) or (steps > time).any():
        raise ValueError(f"ctc_loss needs whole lengths from 0, and input lengths up to {time}.")
    longest = int(counts.max(initial=0))
    is_label = np.arange(longest) < counts[:, None]
    if targets.ndim == 2 and len(targets) == batch and targets.shape[1] >= longest:
        targets = targets[:, :longest][is_label]
    if targets.shape != (counts.sum(),):
        raise ShapeError(
            f"ctc_loss cannot find labels of lengths {counts.tolist()} in {list(targets.shape)}."
        )
    is_bad = (targets < 0) | (targets >= classes) | (targets == blank) | (targets % 1 != 0)
    if is_bad.any() or not 0 <= blank < classes:
        raise IndexError(
            f"ctc_loss needs a blank and other labels among its {classes} classes, but got the "
            f"blank {blank} and the labels {np.unique(targets[is_bad]).tolist()}."
        )
    states = np.full((batch, 2 * longest + 1), blank)
    states[:, 1::2][is_label] = targets
    skips = np.where(states == np.roll(states, 2, 1), -math.inf, 0)
    remaining = 2 * counts[:, None] - np.arange(states.shape[1])
    ends = np.where((remaining == 0) | (remaining == 1), 0, -math.inf)
    return Lattice(states, skips, ends, steps.astype(np.int64))


@composite
def emissions(log_probs: Node, classes: Node) -> Node:
    """Each state's score at each time, [time, batch, states]."""
    check_float("ctc_loss", log_probs)
    t, n, s = space = axes_over(log_probs.shape[0], *classes.shape)
    return reindex(log_probs, space, (t, n, Lookup(0, n, s)), lookups=[classes]).cast(FLOAT64)


def _advance(scores: NDArray[Any], skips: NDArray[Any]) -> Any:
    """Each state is reached from itself, the one before, and perhaps the one before that."""
    sources = np.full((3, *scores.shape), -math.inf)
    sources[0], sources[1, :, 1:] = scores, scores[:, :-1]
    sources[2, :, 2:] = scores[:, :-2] + skips
    peak = np.maximum(sources.max(0), -1e300)
    return np.log(np.exp(sources - peak).sum(0)) + peak


def _losses(emitted: NDArray[Any], *, lattice: Lattice) -> tuple[Any, Any]:
    """Also the table of the prefixes' scores, whose row 0 is before the first step."""
    time, batch, count = emitted.shape
    prefixes = np.full((time + 1, batch, count), -math.inf)
    prefixes[0, :, 0] = 0
    for t in range(lattice.steps.max(initial=0)):
        prefixes[t + 1] = _advance(prefixes[t], lattice.skips[:, 2:]) + emitted[t]
    whole = prefixes[lattice.steps, np.arange(batch)] + lattice.ends
    return -np.logaddexp.reduce(whole, axis=1), prefixes


def _occupancy(
    emitted: NDArray[Any], losses: NDArray[Any], prefixes: NDArray[Any], *, lattice: Lattice
) -> Any:
    """How likely each state is at each time; zero for a target that has no alignment."""
    shares, suffixes = np.zeros(emitted.shape), np.full(emitted.shape[1:], -math.inf)
    scale = np.where(losses == math.inf, -math.inf, losses)[:, None]
    for t in reversed(range(lattice.steps.max(initial=0))):
        suffixes = np.where((lattice.steps == t + 1)[:, None], lattice.ends, suffixes)
        shares[t] = np.exp(prefixes[t + 1] + suffixes + scale)
        suffixes = _advance((suffixes + emitted[t])[:, ::-1], lattice.skips[:, :1:-1])[:, ::-1]
    return np.where((np.arange(len(shares))[:, None] < lattice.steps)[..., None], shares, 0)


_OCCUPANCY = Routine("ctc_loss", _occupancy)


def _losses_rule(grad: Planar, *known: Planar) -> Planar:
    return -known[-1] * unsqueeze(grad.real, axis=1)


LOSSES = Routine(
    "ctc_loss",
    _losses,
    _losses_rule,
    lambda run, *known, **settings: run(_OCCUPANCY, *known, **settings),
)


@composite
def total(
    losses: Node, divisors: Node | None, *, reduction: str, zero_infinity: bool, dtype: DType
) -> Node:
    losses = where(losses.eq(math.inf), 0, losses) if zero_infinity else losses
    losses = losses if divisors is None else losses / divisors
    return reduced("ctc_loss", losses, reduction).cast(dtype)
