"""Top-level names that come from `nn`."""

from jitloom._var.scopes import find_vars, make_var, var_scope
from jitloom.nn._module import make_module

__all__ = ["find_vars", "make_module", "make_var", "var_scope"]
