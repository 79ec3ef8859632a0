"""Jittor 1.1's way to own parameters: named scopes, in which later calls find the same Vars."""

from __future__ import annotations

import gc as collector
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.capture import refuse_capture
from jitloom._jittor.arguments import DTypeLike, ints
from jitloom._jittor.creation import array
from jitloom._jittor.flags import flag_scope
from jitloom._jittor.memory import clean_graph, gc
from jitloom._jittor.var import Var

_VARS: dict[str, Var] = {}
"""By full name, oldest first."""


class _Scope(threading.local):
    def __init__(self) -> None:
        self.path = ""
        self.uses: Counter[str] = Counter()

    def full_name(self, name: str, unique: bool) -> str:
        """Unless it is `unique`, a name is numbered by its uses since the scope was entered."""
        if unique:
            return self.path + name
        self.uses[name] += 1
        return f"{self.path}{name}_{self.uses[name] - 1}"


_SCOPE = _Scope()


@contextmanager
def var_scope(name: str = "scope", unique: bool = False, **jt_flags: Any) -> Iterator[None]:
    """A block or a decorated function whose `make_var`s are named below `name`.

    Entering a `unique` scope again reaches the same Vars. It also sets flags, as `flag_scope` does.
    """
    with flag_scope(**jt_flags):
        outer = _SCOPE.path, _SCOPE.uses
        _SCOPE.path, _SCOPE.uses = _SCOPE.full_name(name, unique) + "/", Counter()
        try:
            yield
        finally:
            _SCOPE.path, _SCOPE.uses = outer


def make_var(
    shape: Sequence[int] | None = None,
    dtype: DTypeLike = "float32",
    init: Any = None,
    name: str = "var",
    unique: bool = False,
) -> Var:
    """The Var of this name in the current scope.

    The first time it is made from `init`: a Var, data, or a function of `(shape, dtype)`.
    """
    refuse_capture("it finds a Var by its name in a scope")
    full_name = _SCOPE.full_name(name, unique)
    found = _VARS.get(full_name)
    if found is None:
        if init is None:
            raise ValueError(f"make_var needs an init to create {full_name!r}.")
        made = init(shape, dtype) if callable(init) else init
        found = made if isinstance(made, Var) else array(made, dtype)
        if found is not init:
            found.start_grad()  # a parameter, even if the first call is under `no_grad`
    elif found.dtype != dtype and not isinstance(init, Var):
        raise DTypeError(f"make_var was asked for {dtype}, but {full_name!r} is {found.dtype}.")
    if shape is not None and found.shape != ints("make_var", shape):
        raise ShapeError(
            f"make_var was asked for shape {shape}, but {full_name!r} is {found.shape}."
        )
    _VARS[full_name] = found.name(full_name)
    return found


def find_vars(path: str | None = None) -> list[Var]:
    """The Vars of `make_var` at or below `path`, which starts at the current scope, or at "/"."""
    refuse_capture("it finds Vars by their names in a scope")
    path = path or ""
    prefix = (path if path.startswith("/") else _SCOPE.path + path).strip("/")
    return [v for name, v in _VARS.items() if not prefix or f"{name}/".startswith(f"{prefix}/")]


def clean() -> None:
    """Forget the Vars of `make_var`, and run Python's collector, `clean_graph` and `gc`."""
    _VARS.clear()
    _SCOPE.uses.clear()
    collector.collect()
    clean_graph()
    gc()
