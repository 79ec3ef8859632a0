"""Top-level names: files."""

from jitloom._var.files import load, save  # noqa: F401
