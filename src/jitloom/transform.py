"""Image transforms. They take and give Pillow images or NumPy arrays, and make no new Vars."""

from jitloom._alias import publish
from jitloom._jittor.transform import *  # noqa: F403

publish(__name__)
