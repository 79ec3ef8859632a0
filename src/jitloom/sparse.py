"""Sparse arrays in coordinate form. Gradients reach their values."""

from jitloom._alias import publish
from jitloom._jittor.sparse import *  # noqa: F403

publish(__name__)
