"""Call sites: where in the user's program an op was called."""

from __future__ import annotations

import contextlib
import os
import sys
from types import CodeType
from typing import TypeAlias

from jitloom._engine.purity import intrinsic

Site: TypeAlias = tuple[CodeType, int]
"""A code object and an offset in it; the line is worked out only if someone asks."""

_PACKAGE = __file__.rsplit(os.sep, 3)[0] + os.sep
_NOT_THE_USERS = _PACKAGE, contextlib.__file__


class _IsOurs(dict[str, bool]):
    """By the name of a file. Looking it up is quicker than comparing prefixes."""

    def __missing__(self, name: str) -> bool:
        return self.setdefault(name, name.startswith(_NOT_THE_USERS))


_IS_OURS = _IsOurs()


@intrinsic
def user_site(ours: int = 1) -> Site:
    """So many frames, from the caller's on, are known to be `ours`. Looking at one is slow."""
    frame = sys._getframe(ours + 1)
    while _IS_OURS[frame.f_code.co_filename] and (caller := frame.f_back) is not None:
        frame = caller
    return frame.f_code, frame.f_lasti


@intrinsic
def describe(site: Site | None) -> str:
    if site is None:
        return "an unknown line"
    code, offset = site
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line}"
