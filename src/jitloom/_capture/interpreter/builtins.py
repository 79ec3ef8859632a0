"""Handlers for the built-in functions that inspect their arguments. Each takes the trace first."""

from __future__ import annotations

import builtins
import collections
import functools
import itertools
import math
import operator
import sys
import threading
import typing
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    SimpleNamespace,
)
from typing import Any, TypeAlias

from jitloom._capture.interpreter import attributes, native, operators, polyfills, standard_library
from jitloom._capture.interpreter.formatting import text_of
from jitloom._capture.program.numbers import MATHS, OPERATORS, BindingTime, Host, Number, is_number
from jitloom._capture.tracer.guarded_dict import GuardedDict
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    MISSING,
    DynamicSequence,
    Internal,
    Raised,
    TensorList,
    Union,
    attempt,
    stacked_in,
)
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.runtime.call_sites import describe, user_site
from jitloom._engine.runtime.value import Value, next_serial
from jitloom._engine.tensor.base import TensorBase


def _next(trace: Trace, iterator: Any, *default: Any) -> Any:
    is_iterator = type(iterator) is DynamicSequence and iterator.is_iterator
    if not is_iterator and not hasattr(type(iterator), "__next__"):
        raise Raised(TypeError(f"{iterator.__class__.__name__!r} object is not an iterator"))
    return attempt(next, operators.iterate(trace, iterator), *default)


def _iter(trace: Trace, value: Any, *sentinel: Any) -> Any:
    if sentinel:
        return trace.inline(polyfills.until, value, *sentinel)
    if not hasattr(type(value), "__next__"):
        return operators.iterate(trace, value)
    bound = attributes.special_method(trace, value, "__iter__")
    return operators.iterator_of(trace, value) if bound is None else trace.call(bound)


def _groupby(trace: Trace, iterable: Any, key: Any = None) -> Any:
    def key_of(item: Any) -> Any:
        return native.concrete(trace, item if key is None else trace.call(key, item))

    return trace.track_new(itertools.groupby(operators.iterate(trace, iterable), key_of))


def _range(trace: Trace, *args: Any) -> Any:
    bounds = [operators.index(trace, each) for each in args]
    if all(type(each) is not Number for each in bounds):
        return attempt(range, *bounds)
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    count = attempt(trace.recorder.calculate, "range_length", start, stop, step)
    return operators.progression(trace, start, step, count)


def _open_ended(trace: Trace, iterables: Sequence[Any]) -> list[DynamicSequence]:
    """The iterables as dynamic sequences, if a loop over them may become a captured loop."""
    found = [x for each in iterables if (x := operators.as_sequence(trace, each)) is not None]
    lengths = [each.length for each in found]
    is_open = any(type(n) is Number and n.binding_time is not BindingTime.GUARDED for n in lengths)
    if not is_open or len(found) < len(iterables):
        return []
    for each in iterables:
        operators.mark_consumed(trace, each)
    return found


def _enumerate(trace: Trace, iterable: Any, start: Any = 0) -> Any:
    if not (found := _open_ended(trace, [iterable])):
        items = operators.iterate(trace, iterable)
        return trace.track_new(enumerate(items, trace.recorder.specialize(start)))

    def item(position: Host) -> tuple[Host, Any]:
        return trace.recorder.calculate("add", position, start), found[0].item(position)

    return DynamicSequence(found[0].length, item, is_iterator=True)


def _zip(trace: Trace, *iterables: Any, strict: bool = False) -> Any:
    if not (found := _open_ended(trace, iterables)):
        return _passing_on(zip, None, trace, *iterables, strict=strict)
    recorder, lengths = trace.recorder, [each.length for each in found]
    if strict:
        for length in lengths[1:]:
            recorder.guard_bool(recorder.calculate("eq", length, lengths[0]))
    length = recorder.calculate("min", lengths[0], *lengths)
    return DynamicSequence(
        length, lambda n: tuple([each.item(n) for each in found]), is_iterator=True
    )


def _reversed(trace: Trace, sequence: Any) -> Any:
    if found := _open_ended(trace, [sequence]):
        (items,), calculate = found, trace.recorder.calculate
        last = calculate("sub", items.length, 1)
        return DynamicSequence(items.length, lambda n: items.item(calculate("sub", last, n)), True)
    if (bound := attributes.special_method(trace, sequence, "__reversed__")) is not None:
        return trace.call(bound)
    if attributes.special_method(trace, sequence, "__getitem__") is not None:
        return trace.inline(polyfills.backward, sequence)
    return trace.track_new(iter(operators.items_of(trace, sequence)[::-1]))


def _accumulate(trace: Trace, items: Any, func: Any = operator.add, *, initial: Any = None) -> Any:
    step = partial(trace.call, func)
    items = operators.iterate(trace, items)
    return trace.track_new(itertools.accumulate(items, step, initial=initial))


def _chained(trace: Trace, iterables: Any) -> Any:
    inner = map(partial(operators.iterate, trace), operators.iterate(trace, iterables))
    return trace.track_new(itertools.chain.from_iterable(inner))


def _passing_on(function: Any, count: int | None, trace: Trace, *args: Any, **keywords: Any) -> Any:
    """For a function that only forwards the items of its first `count` arguments, or of all."""
    iterators = [operators.iterate(trace, each) for each in args[:count]]
    others = args[len(iterators) :]
    others, keywords = native.concrete(trace, (others, keywords), keeps_opaque=True)
    return trace.track_new(attempt(function, *iterators, *others, **keywords))


def _read(trace: Trace, tensor: TensorBase, convert: Any = None) -> Any:
    """`convert` is a method of NumPy's arrays."""
    elements = SymbolicElements(trace, tensor._storage.value)
    return elements if convert is None else attempt(getattr(elements, convert.__name__))


_OF_MANY = itertools.chain, itertools.product, itertools.zip_longest
_OF_ONE = (
    itertools.combinations,
    itertools.combinations_with_replacement,
    itertools.cycle,
    itertools.islice,
    itertools.pairwise,
    itertools.permutations,
    itertools.tee,
)

Handler: TypeAlias = Callable[..., Any]

_SHALLOW = (
    callable,
    slice,
    partial,
    MethodType,
    weakref.ref,
    threading.get_ident,
    operator.attrgetter,
    operator.itemgetter,
    operator.methodcaller,
    itertools.repeat,
    functools.update_wrapper,
    user_site,
    describe,
    next_serial,
)
"""These use only the identity or the class of their arguments, and so run natively."""

_HASHED_NATIVELY = type, FunctionType, BuiltinFunctionType, MethodWrapperType, MethodDescriptorType
_POLYFILLS = {
    any: polyfills.any_,
    all: polyfills.all_,
    filter: polyfills.filter_,
    divmod: polyfills.divmod_,
    math.prod: polyfills.product,
    itertools.compress: polyfills.compress,
    itertools.dropwhile: polyfills.dropwhile,
    itertools.filterfalse: polyfills.filterfalse,
    itertools.starmap: polyfills.starmap,
    itertools.takewhile: polyfills.takewhile,
    vars(collections)["_count_elements"]: polyfills.count_elements,
    functools.cached_property.__get__: polyfills.cached_property,
}


def handler_for(function: Any) -> Handler | None:
    return _HANDLERS.get(function) if isinstance(function, _HASHED_NATIVELY) else None


def _operators() -> Iterator[tuple[Any, Handler]]:
    for name in (*OPERATORS, "matmul"):
        yield getattr(operator, f"__{name}__"), partial(_binary, name, False)
        if hasattr(operator, f"__i{name}__"):
            yield getattr(operator, f"__i{name}__"), partial(_binary, name, True)


def _binary(name: str, in_place: bool, trace: Trace, a: Any, b: Any) -> Any:
    return operators.binary(trace, name, a, b, in_place=in_place)


def _unary(name: str, trace: Trace, value: Any) -> Any:
    return operators.unary(trace, name, value)


def _not(trace: Trace, value: Any) -> Any:
    return trace.recorder.calculate("not", operators.truth(trace, value))


def _natively(function: Any, trace: Trace, /, *args: Any, **keywords: Any) -> Any:
    return attempt(function, *args, **keywords)


def _interpreted(builtin: Any, written: Any, trace: Trace, /, *args: Any, **keywords: Any) -> Any:
    result = trace.inline(written, *args, **keywords)
    if isinstance(builtin, type):
        result.kind = builtin
    return result


def _with_newer_keywords(
    builtin: Any, written: Any, trace: Trace, /, *args: Any, **keywords: Any
) -> Any:
    attempt(builtin, max, (0,), **dict.fromkeys(keywords, 0))  # this Python may lack them
    return _interpreted(builtin, written, trace, *args, **keywords)


def _sum(trace: Trace, items: Any, /, start: Any = 0) -> Any:
    """From Python 3.12 on, the numbers that come before anything else are summed more exactly."""
    attempt(sum, (), start)  # which refuses text
    stacked = stacked_in(items)
    are_arrays = isinstance(items, TensorBase) or (stacked is not None and not stacked.are_numbers)
    if sys.version_info < (3, 12) or are_arrays or not _is_summed_exactly(start):
        return trace.inline(polyfills.sum_, items, start)
    if stacked is not None or type(items) is DynamicSequence:
        return trace.inline(polyfills.compensated_sum, items, start)
    numbers, rest = [], operators.iterate(trace, items)
    while _is_summed_exactly(item := attempt(next, rest, MISSING)):
        numbers.append(item)
    kinds = set(map(type, (start, *numbers)))
    if complex in kinds or kinds.isdisjoint((Number, Union)):
        total = native.call_pure(trace, sum, numbers, start)
    else:
        total = trace.inline(polyfills.compensated_sum, tuple(numbers), start)
    if item is MISSING:
        return total
    return trace.inline(polyfills.sum_, rest, operators.binary(trace, "add", total, item))


def _is_summed_exactly(value: Any) -> bool:
    if type(value) is Union:
        return all(map(is_number, value.options.values()))
    return is_number(value) or type(value) is complex


def _float_power(trace: Trace, base: Any, exponent: Any) -> Any:
    base, exponent = _numeric(float, trace, base), _numeric(float, trace, exponent)
    if Number in (type(base), type(exponent)):
        return operators.binary(trace, "pow", base, exponent)
    return attempt(math.pow, base, exponent)


def _isinstance(trace: Trace, value: Any, kinds: Any) -> Any:
    if kinds is TensorList:
        return stacked_in(value) is not None
    for kind in kinds if isinstance(kinds, tuple) else typing.get_args(kinds) or [kinds]:
        if getattr(kind, "_is_protocol", False) and kind.__module__ != "typing":
            raise GraphBreak(f"it checks the attributes of an object against {kind.__name__}")
    return attempt(isinstance, range(0) if type(value) is DynamicSequence else value, kinds)


def _getattr(trace: Trace, owner: Any, name: str, *default: Any) -> Any:
    return (attributes.get_or if default else attributes.get)(trace, owner, name, *default)


def _id(trace: Trace, value: Any) -> int:
    operators.check_identity(trace, value)
    if trace.frames and trace.frames[-1].function.__module__ == "copy":  # only a key of its memo
        trace.env.compared.add(value.__class__)
        return id(trace.env.real(value))
    return trace.env.identity_of(value)


def _list(trace: Trace, items: Any = ()) -> Any:
    if stacked_in(items) is not None:
        return trace.effects.register(trace.poison.check(items)[:])
    return trace.effects.register(operators.items_of(trace, items))


def _set(kind: type, trace: Trace, items: Any = ()) -> Any:
    return trace.track_new(kind(operators.keys(trace, items)))


def _dict(kind: type, trace: Trace, given: Any = (), /, **keywords: Any) -> Any:
    return trace.track_new(attempt(kind, native.entries(trace, given), **keywords))


def _from_keys(kind: Any, trace: Trace, keys: Any, value: Any = None) -> Any:
    return trace.track_new(kind.fromkeys(operators.keys(trace, keys), value))


def _defaultdict(trace: Trace, factory: Any = None, given: Any = (), /, **keywords: Any) -> Any:
    factory = factory if factory is None else partial(trace.call, factory)
    return trace.track_new(defaultdict(factory, native.entries(trace, given), **keywords))


def _read_only(trace: Trace, mapping: Any) -> Any:
    if type(mapping) is not GuardedDict:  # or it would hide that the mapping is poisoned
        raise GraphBreak(f"it makes a read-only view of a {mapping.__class__.__name__}")
    return trace.track_new(MappingProxyType(mapping))


def _text(convert: Any, trace: Trace, /, *args: Any, **keywords: Any) -> Any:
    if not keywords and (len(args) == 1 or (convert is format and args)):
        return text_of(trace, convert, args[0], *native.concrete(trace, args[1:]))
    return native.call_pure(trace, convert, *args, **keywords)


def _pow(trace: Trace, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return operators.binary(trace, "pow", base, exp)
    return native.call_pure(trace, pow, base, exp, mod)


def _numeric(function: Any, trace: Trace, first: Any = 0, /, *others: Any) -> Any:
    """`int`, `float`, `round` and the functions of `math`, which may give a `Number`."""
    name = function.__name__
    if (own := attributes.special_method(trace, first, f"__{name}__")) is not None:
        return trace.call(own, *others)
    takes_floats = function not in (int, round, math.trunc)
    if takes_floats and (as_float := attributes.special_method(trace, first, "__float__")):
        first = trace.call(as_float)
    if all(map(is_number, (first, *others))):
        return operators.calculated(trace, name, first, *others)
    return native.call_pure(trace, function, first, *others)


def _extreme(function: Any, trace: Trace, *args: Any, **keywords: Any) -> Any:
    is_listed = len(args) == 1 and isinstance(args[0], tuple | list)
    items = tuple(operators.realized(trace, args[0])) if is_listed else args
    # Among ints and floats, the class of the result depends on which one wins.
    are_alike = all(map(is_number, items)) and len({each.__class__ for each in items}) == 1
    if len(items) > 1 and are_alike and not keywords:
        return trace.recorder.calculate(function.__name__, *items)
    return trace.inline(polyfills.extreme, function is builtins.max, *args, **keywords)


@dataclass
class SymbolicElements(Internal):
    """What reading a tensor gives in a capture. Only `item()` works, and is symbolic."""

    trace: Trace
    value: Value

    def __getattr__(self, name: str) -> Any:
        raise GraphBreak("it reads the elements of a tensor")

    def item(self) -> Number:
        if self.value.type.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        return self.trace.recorder.read(self.value)


_NUMERIC = int, float, round, *[getattr(math, name) for name in MATHS]
_HANDLERS: dict[Any, Handler] = {
    **{each: partial(_natively, each) for each in _SHALLOW},
    **{each: partial(_interpreted, each, written) for each, written in _POLYFILLS.items()},
    **dict(_operators()),
    **{each: partial(_numeric, each) for each in _NUMERIC},
    **{each: partial(_extreme, each) for each in (min, max)},
    **{each: partial(_set, each) for each in (set, frozenset)},
    **{each: partial(_dict, each) for each in (dict, OrderedDict)},
    enumerate: _enumerate,
    next: _next,
    range: _range,
    reversed: _reversed,
    zip: _zip,
    itertools.accumulate: _accumulate,
    itertools.chain.from_iterable: _chained,
    itertools.count: partial(_passing_on, itertools.count, 0),
    **{each: partial(_passing_on, each, 1) for each in _OF_ONE},
    **{each: partial(_passing_on, each, None) for each in _OF_MANY},
    abs: partial(_unary, "abs"),
    bool: lambda trace, x=False: operators.truth(trace, x),
    delattr: lambda trace, x, name: attributes.set(trace, x, name, MISSING),
    getattr: _getattr,
    hasattr: lambda trace, x, name: attributes.get_or(trace, x, name, MISSING) is not MISSING,
    id: _id,
    isinstance: _isinstance,
    iter: _iter,
    len: operators.length,
    list: _list,
    map: partial(_with_newer_keywords, map, polyfills.map_),
    pow: _pow,
    setattr: attributes.set,
    sorted: native.sort,
    sum: _sum,
    super: lambda trace, kind, instance: attributes.Super(kind, instance),
    tuple: lambda trace, x=(): tuple(operators.items_of(trace, x)),
    type: lambda trace, x: range if type(x) is DynamicSequence else x.__class__,
    vars: lambda trace, x: attributes.get(trace, x, "__dict__"),
    defaultdict: _defaultdict,
    **{each.fromkeys: partial(_from_keys, each) for each in (dict, OrderedDict)},
    **{each: partial(_text, each) for each in (format, str, repr)},
    **standard_library.HANDLERS,
    itertools.groupby: _groupby,
    MappingProxyType: _read_only,
    functools.reduce: partial(_with_newer_keywords, functools.reduce, polyfills.reduce),
    math.pow: _float_power,
    operator.delitem: lambda trace, x, key: operators.set_item(trace, x, key, MISSING),
    operator.getitem: operators.get_item,
    operator.index: operators.index,
    **{getattr(operator, name): partial(_unary, name) for name in ("abs", "invert", "neg", "pos")},
    operator.contains: operators.contains,
    operator.is_: operators.identical,
    operator.is_not: lambda trace, a, b: _not(trace, operators.identical(trace, a, b)),
    operator.not_: _not,
    operator.truth: operators.truth,
    operator.setitem: operators.set_item,
    typing.cast: lambda trace, _, x: x,
    SimpleNamespace: lambda trace, **parts: trace.track_new(SimpleNamespace(**parts)),
    TensorBase._read: _read,
}
