"""Which library calls a plan makes."""

from collections import Counter

import jitloom as jt


def library_calls(*results, device=None):
    """How often computing `results` would make each, by name."""
    kernels = jt.explain(*results, device=device).kernels
    return Counter(type(each.library_call).__name__ for each in kernels if each.library_call)
