"""Losses between point clouds, [batch, points, coordinates] or with `dims="BCN"` transposed."""

from jitloom._alias import publish
from jitloom._jittor.loss3d import *  # noqa: F403

publish(__name__)
