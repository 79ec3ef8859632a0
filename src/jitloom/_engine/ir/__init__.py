"""Dtypes, sizes, index expressions, primitives with their gradients, and composites."""

# `node` and `elementwise` need each other, and the cycle resolves only when entered here.
from jitloom._engine.ir import node as node
