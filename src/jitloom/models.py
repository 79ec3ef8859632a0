"""Well-known networks, with torchvision's parameter names."""

from jitloom._alias import publish
from jitloom._jittor.models import *  # noqa: F403

publish(__name__)
