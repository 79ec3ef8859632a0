"""Converting functions and modules into compiled graphs, and saving those. See docs/static.md."""

from jitloom._alias import publish
from jitloom._jittor.jit import *  # noqa: F403

publish(__name__)
