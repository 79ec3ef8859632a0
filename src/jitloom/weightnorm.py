"""Weight normalisation."""

from jitloom._alias import publish
from jitloom._jittor.weightnorm import *  # noqa: F403

publish(__name__)
