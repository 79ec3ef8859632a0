"""Calls of memoised functions, and of those marked constant, which a replay makes among its guards.

A hit has no effect, so it may come at any point. A miss runs the function's body, which a guard
would do too early: before every effect, and on every path.
"""

from __future__ import annotations

import dis
import gc
from collections.abc import Sequence
from typing import Any

from jitloom._capture.directives import CONSTANT_MARK
from jitloom._capture.program.guards import listed
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import MISSING, FirstUse, attempt
from jitloom._engine.ir.capture import reporting_to
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import modes

_WRITES = frozenset(
    f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "SUBSCR", "GLOBAL")
)


def call_in_guards(trace: Trace, function: Any, args: Sequence[Any], keywords: Any) -> Any:
    """Gives `MISSING` if a guard cannot pass the arguments."""
    env, guards = trace.env, trace.env.guards
    found = [_in_guards(trace, each) for each in (*args, *keywords.values())]
    if any(code is None for _, code in found):
        return MISSING
    env.guard_object(function)
    values, codes, count = [value for value, _ in found], [code for _, code in found], len(args)
    given = tuple(values[:count]), dict(zip(keywords, values[count:], strict=True))
    pairs = [f"{key!r}: {code}" for key, code in zip(keywords, codes[count:], strict=True)]
    positional, named = f"({listed(codes[:count])})", f"{{{listed(pairs)}}}"
    name, constant = f"{function.__name__}()", guards.constant(function)
    if not vars(function).get(CONSTANT_MARK) and function.__module__ != "typing":
        if not attempt(is_cached, function, *given):
            is_late = env.has_effects() or modes() != trace.modes or trace.recorder.open_branches
            if (is_late or _writes(function.__wrapped__)) and not trace.recorder.is_for_saving:
                raise FirstUse(f"it calls {function.__qualname__}, which has a cache that misses")
            guards.cache_misses.append((function.__qualname__, len(guards.lines)))
        if function.cache_parameters()["maxsize"] == 0:
            return MISSING
        test = f"{guards.constant(is_cached)}({constant}, {positional}, {named})"
        guards.require(test, f"the cache of {name} has lost its result")
    with reporting_to(None):
        result = attempt(function, *given[0], **given[1])
    call = f"{constant}(*{positional}, **{named})"
    return env.wrap(result, guards.fetch(guards.root(function, name), call, call, name))


def is_cached(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether the call would hit. `lru_cache` shows its table only to the cycle collector."""
    parts, inner = gc.get_referents(function), function.__wrapped__
    position = max(n for n, part in enumerate(parts) if part is inner)
    table, _, mark = parts[position - 1 : position + 2]
    key: Any = (*args, mark, *[x for pair in keywords.items() for x in pair]) if keywords else args
    if function.cache_parameters()["typed"]:
        key += tuple(map(type, (*args, *keywords.values())))
    elif len(key) == 1 and type(key[0]) in (int, str):
        (key,) = key
    return key in table


def _writes(function: Any) -> bool:
    """Whether its own code assigns to an attribute, an item, a global or a closure's variable."""
    code = getattr(function, "__code__", None)
    return code is not None and any(
        each.opname in _WRITES or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )


def _in_guards(trace: Trace, value: Any) -> tuple[Any, Any]:
    """The real argument and the code for it, which is None if a guard cannot pass it."""
    if (source := trace.env.source_of(value)) is not None:
        trace.env.guard_object(value)  # so that a replay makes no call that a capture has not made
        return trace.env.real(value), None if isinstance(value, TensorBase) else source.name
    if type(value) is tuple:
        parts = [_in_guards(trace, each) for each in value]
        if all(code for _, code in parts):
            return tuple([part for part, _ in parts]), f"({listed(code for _, code in parts)})"
    value = trace.recorder.specialize(value)
    return value, trace.env.guards.constant(value) if trace.is_constant(value) else None
