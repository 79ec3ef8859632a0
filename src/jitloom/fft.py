"""Discrete Fourier transforms of Vars and `nn.ComplexNumber`s, with NumPy's conventions."""

from jitloom._alias import publish
from jitloom._jittor.fft import *  # noqa: F403

publish(__name__)
