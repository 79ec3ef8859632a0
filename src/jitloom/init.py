"""Initial values for parameters."""

from jitloom._alias import publish
from jitloom._jittor.init import *  # noqa: F403

publish(__name__)
