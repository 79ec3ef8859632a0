"""An older home of joining, subscripts and pooling."""

from jitloom._alias import publish
from jitloom._jittor.contrib import *  # noqa: F403

publish(__name__)
