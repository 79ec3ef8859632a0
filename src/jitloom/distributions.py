"""Probability distributions, whose densities are differentiable in their parameters."""

from jitloom._alias import publish
from jitloom._jittor.distributions import *  # noqa: F403

publish(__name__)
