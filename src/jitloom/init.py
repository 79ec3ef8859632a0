"""Initial values for parameters.

Functions of `(shape, dtype, ...)` make a Var. Those that end in an underscore refill the Var that
they are given, as a leaf of its own dtype, and return it.
"""

from jitloom._engine.maths.gains import calculate_gain
from jitloom._var.initialisers import (
    calculate_std,
    constant,
    constant_,
    eye,
    eye_,
    fill,
    gauss,
    gauss_,
    invariant_uniform,
    invariant_uniform_,
    kaiming_normal_,
    kaiming_uniform_,
    one,
    one_,
    random_,
    relu_invariant_gauss,
    relu_invariant_gauss_,
    trunc_normal_,
    uniform,
    uniform_,
    xavier_gauss,
    xavier_gauss_,
    xavier_uniform,
    xavier_uniform_,
    zero,
    zero_,
)

__all__ = [
    "calculate_gain", "calculate_std", "constant", "constant_", "eye", "eye_", "fill", "gauss",
    "gauss_", "invariant_uniform", "invariant_uniform_", "kaiming_normal_", "kaiming_uniform_",
    "one", "one_", "random_", "relu_invariant_gauss", "relu_invariant_gauss_", "trunc_normal_",
    "uniform", "uniform_", "xavier_gauss", "xavier_gauss_", "xavier_uniform", "xavier_uniform_",
    "zero", "zero_",
]  # fmt: skip
