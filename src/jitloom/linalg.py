"""Linear algebra on the last two axes, of Vars or of `nn.ComplexNumber`s."""

from jitloom._alias import publish
from jitloom._jittor.linalg import *  # noqa: F403

publish(__name__)
