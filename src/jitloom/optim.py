"""Optimisers, and the base of learning-rate schedules."""

from jitloom._alias import publish
from jitloom._jittor.optim import *  # noqa: F403

publish(__name__)
