"""Imports every family of ops, which registers it."""

# ruff: noqa: F401
from jitloom.torch import autograd
from jitloom.torch._ops import (
    complex_ops,
    complex_rules,
    conversion,
    creation,
    indexing,
    manipulation,
    operators,
    pointwise,
    printing,
    products,
    queries,
    random,
    reductions,
    registry,
    settings,
    sorting,
)
from jitloom.torch._tensor import copying, dtypes, exchange, storages, subclasses, views

NAMESPACE = dtypes.NAMED | dtypes.LISTED | conversion.ON_CPU | registry.FUNCTIONS
"""The dtypes, tensor types and functions at the top level of `torch`."""
for _short, _name in conversion.SHORT_NAMES.items():
    if _short not in ("byte", "char"):  # only methods have these names
        NAMESPACE[_short] = dtypes.NAMED[_name]
