"""Layers, activations and losses."""

from jitloom._alias import publish
from jitloom._jittor.nn import *  # noqa: F403

publish(__name__)
