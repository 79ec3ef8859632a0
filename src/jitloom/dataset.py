"""Data sets, each of which is its own loader."""

from jitloom._alias import publish
from jitloom._jittor.dataset import *  # noqa: F403

publish(__name__)
