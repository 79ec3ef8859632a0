"""The einops package, taught to work on Vars. It needs the `einops` extra."""

from jitloom._alias import publish
from jitloom._jittor.einops import *  # noqa: F403

publish(__name__)
