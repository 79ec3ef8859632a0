"""Products of a function's Jacobian with a vector."""

from jitloom._alias import publish
from jitloom._jittor.gradfunctional import *  # noqa: F403

publish(__name__)
