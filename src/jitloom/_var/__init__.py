"""Jittor's `Var` and the functions on it: signatures, defaults and state, but no maths.

Each family of functions is a module, and `tensor` binds them to the class as methods.
"""

# The families and the class need each other, and the cycle resolves only when entered here.
from jitloom._var import tensor as tensor
