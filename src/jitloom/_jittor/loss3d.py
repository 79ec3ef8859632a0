"""Losses between point clouds, [batch, points, coordinates] or with `dims="BCN"` transposed."""

from __future__ import annotations

from typing import Any

from jitloom._engine.ops import vision
from jitloom._engine.ops.checks import check_choice
from jitloom._jittor.nn import Module
from jitloom._jittor.var import Var, record

__all__ = ["ChamferLoss", "EarthMoverDistance", "chamfer_loss", "earth_mover_distance"]


def _points_first(who: str, dims: str, *clouds: Var) -> list[Var]:
    check_choice(who, "dims", dims, ("BNC", "BCN"))
    return [cloud.transpose(-2, -1) if dims == "BCN" else cloud for cloud in clouds]


def _reduced(who: str, losses: Var, reduction: str | None) -> Var:
    check_choice(who, "reduction", reduction or "none", ("mean", "sum", "none"))
    return losses if reduction in (None, "none") else losses.reduce(str(reduction))


def chamfer_loss(
    pc1: Var,
    pc2: Var,
    reduction: str | None = "mean",
    dims: str = "BNC",
    bidirectional: bool = False,
) -> Var:
    """The distance from each point of `pc1` to the nearest of `pc2`; perhaps plus the reverse."""
    if bidirectional:
        return chamfer_loss(pc1, pc2, reduction, dims) + chamfer_loss(pc2, pc1, reduction, dims)
    clouds = _points_first("chamfer_loss", dims, pc1, pc2)
    return _reduced("chamfer_loss", record(vision.chamfer_distances, *clouds), reduction)


def earth_mover_distance(
    pc1: Var, pc2: Var, reduction: str | None = "mean", dims: str = "BNC"
) -> Var:
    """For each pair of clouds, the sum of squared distances under an approximate best matching."""
    who = "earth_mover_distance"
    costs = record(vision.earth_movers_cost, *_points_first(who, dims, pc1, pc2))
    return _reduced(who, costs, reduction)


class ChamferLoss(Module):
    """`chamfer_loss` as a layer."""

    def __init__(
        self, reduction: str | None = "mean", dims: str = "BNC", bidirectional: bool = False
    ) -> None:
        self.reduction, self.dims, self.bidirectional = reduction, dims, bidirectional

    def execute(self, pc1: Var, pc2: Var) -> Var:
        return chamfer_loss(pc1, pc2, self.reduction, self.dims, self.bidirectional)


class EarthMoverDistance(Module):
    """`earth_mover_distance` as a layer. As in Jittor, a call may give the settings too."""

    def __init__(self, reduction: str | None = "mean", dims: str = "BNC") -> None:
        self.reduction, self.dims = reduction, dims

    def execute(self, pc1: Var, pc2: Var, *args: Any, **keywords: Any) -> Var:
        own = [("reduction", self.reduction), ("dims", self.dims)][len(args) :]
        return earth_mover_distance(pc1, pc2, *args, **{**dict(own), **keywords})
