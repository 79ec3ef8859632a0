"""Learning-rate schedules."""

from jitloom._alias import publish
from jitloom._jittor.lr_scheduler import *  # noqa: F403

publish(__name__)
