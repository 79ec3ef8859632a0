"""Decorators that declare how a capture treats one of jitloom's own functions or classes.

They only set an attribute, so a call costs nothing more. Most functions need none: an op that a
front end publishes is pure, a helper is pure where a pure function calls it, and all other code is
interpreted, which is always safe. A mark on a class or a function covers the functions inside it.
"""

from __future__ import annotations

import enum
from typing import Any, TypeVar

T = TypeVar("T")


class Purity(enum.Enum):
    IMPURE = enum.auto()
    PURE = enum.auto()
    INTRINSIC = enum.auto()


def impure(target: T) -> T:
    """It reads or changes global state, or has a side effect: interpret it, and guard its reads."""
    return _marked(target, "_purity", Purity.IMPURE)


def pure(target: T) -> T:
    """It only records ops: run it natively if it gets tensors of static shapes and constants."""
    return _marked(target, "_purity", Purity.PURE)


def intrinsic(target: T) -> T:
    """It reports to the capture itself and passes symbolic numbers on: always run it natively."""
    return _marked(target, "_purity", Purity.INTRINSIC)


def size_oblivious(target: T) -> T:
    """Its tests of sizes only choose strides, or repeat an op's own checks.

    A capture for saving answers them as for its examples, and neither branches nor guards.
    """
    return _marked(target, "_is_size_oblivious", True)


def opaque(kind: T) -> T:
    """For a class and its subclasses: instances are made natively and read without guards.

    They count as constants, and their methods are pure unless marked otherwise.
    """
    return _marked(kind, "_is_opaque", True)


def _marked(target: T, name: str, mark: object) -> T:
    setattr(target, name, mark)
    return target


def declared_purity(target: Any) -> Purity | None:
    """The mark on this very function or class, not on a base."""
    return getattr(target, "__dict__", {}).get("_purity")


def is_opaque(kind: type) -> bool:
    """A user's subclass is not, and neither is one that is marked impure."""
    is_ours = is_jitloom_module(kind.__module__)
    return is_ours and hasattr(kind, "_is_opaque") and declared_purity(kind) is not Purity.IMPURE


def is_jitloom_module(name: str | None) -> bool:
    return f"{name}.".startswith("jitloom.")
