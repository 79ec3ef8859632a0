"""Built-in functions: models of those that look at their arguments, and a list of pure ones."""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import itertools
import math
import operator
import threading
import typing
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._engine.handles.handle import Cell, Handle
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.sites import describe, user_site
from jitloom._engine.runtime.value import Value, next_serial
from jitloom.static._program.numbers import MATHS, OPERATORS, Nature, Number, is_number
from jitloom.static._python import (
    attributes,
    calls,
    containers,
    methods,
    natives,
    operators,
    prelude,
)
from jitloom.static._tracing.values import MISSING, Counted, Growing, is_constant, stacked_in

if TYPE_CHECKING:
    from jitloom.static._tracing.trace import Trace

_PURE_MODULES = "math", "cmath", "_operator", "unicodedata"
_PURE_BUILTINS = (
    "ascii", "bin", "bytes", "chr", "complex", "format", "hash", "hex", "issubclass", "object",
    "oct", "ord", "repr", "str",
)  # fmt: skip
_PURE_NUMPY = (
    "arange", "argsort", "array", "asarray", "can_cast", "clip", "concatenate", "cumsum", "diag",
    "dtype", "eye", "finfo", "full", "iinfo", "isscalar", "linspace", "max", "mean", "meshgrid",
    "min", "ndim", "ones", "outer", "prod", "repeat", "reshape", "round", "shape", "stack", "sum",
    "tile", "transpose", "tril", "triu", "where", "zeros",
)  # fmt: skip

_MODELS: dict[Any, Callable[..., Any]] = {}
_each: Any


def model_of(function: Any) -> Callable[..., Any] | None:
    is_hashed_natively = isinstance(function, type | FunctionType | BuiltinFunctionType)
    return _MODELS.get(function) if is_hashed_natively else None


def _models(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(model: Callable[..., Any]) -> Callable[..., Any]:
        _MODELS.update(dict.fromkeys(functions, model))
        return model

    return register


def call(trace: Trace, function: Any, /, *args: Any, **keywords: Any) -> Any:
    """For what has neither a model nor source."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    module = natives.module_of(function)
    if name == "__new__" and args:
        return allocate(trace, function, *args, **keywords)
    if type(owner) is MemberDescriptorType and owner.__objclass__ is Cell and name == "__get__":
        return function(*args)
    if isinstance(function, weakref.ref) and trace.outside.source_of(function) is None:
        return function()
    if isinstance(function, operator.attrgetter | operator.itemgetter):
        return _getter(trace, function, *args)
    if isinstance(function, type) and issubclass(function, BaseException):
        return natives.call_pure(trace, function, *args, **keywords)
    if owner is None or isinstance(owner, ModuleType):
        is_numpy = module.partition(".")[0] == "numpy" and "random" not in module
        is_scalar = isinstance(function, type) and issubclass(function, np.generic)
        if (
            module in _PURE_MODULES
            or isinstance(function, enum.EnumType)
            or (module == "builtins" and name in _PURE_BUILTINS)
            or (is_numpy and (name in _PURE_NUMPY or is_scalar))
            or (isinstance(function, np.ufunc) and len(args) <= function.nin)
        ):
            return natives.call_pure(trace, function, *args, **keywords)
    elif is_constant(owner) or (type(owner) is frozenset):
        return natives.call_pure(trace, function, *args, **keywords)
    raise Uncapturable(f"it calls {getattr(function, '__qualname__', type(function).__name__)}")


def allocate(trace: Trace, new: Any, kind: type, /, *args: Any, **keywords: Any) -> Any:
    """A built-in `__new__`."""
    base = new.__self__
    if base is tuple:
        return tuple.__new__(kind, containers.items_of(trace, args[0]) if args else ())
    if base in (object, dict, list, collections.OrderedDict, SimpleNamespace):
        made = natives.attempt(new, kind)
        return made if issubclass(kind, Handle) else trace.born(made)
    if issubclass(base, BaseException | str | int | float):
        return natives.call_pure(trace, partial(new, kind), *args, **keywords)
    raise Uncapturable(f"it makes a {kind.__name__}")


def _getter(trace: Trace, getter: Any, owner: Any) -> Any:
    def attribute(owner: Any, path: str) -> Any:
        return functools.reduce(partial(attributes.get, trace), path.split("."), owner)

    is_item = isinstance(getter, operator.itemgetter)
    get = partial(containers.get_item, trace) if is_item else attribute
    if (source := trace.outside.source_of(getter)) is not None:
        trace.outside.require_identity(getter, source)
    found = tuple([get(owner, each) for each in getter.__reduce__()[1]])
    return found[0] if len(found) == 1 else found


def _as_it_is(function: Any) -> None:
    """For a function that looks no further than the identity or the class of its arguments."""
    _MODELS[function] = lambda trace, *args, **keywords: natives.attempt(
        function, *args, **keywords
    )


for _each in (
    callable, slice, partial, MethodType, weakref.ref, threading.get_ident, operator.attrgetter,
    operator.itemgetter, itertools.repeat, functools.update_wrapper, user_site, describe,
    next_serial,
):  # fmt: skip
    _as_it_is(_each)

for _each, _written in {
    any: prelude.any_, all: prelude.all_, sum: prelude.sum_, math.prod: prelude.product,
    functools.reduce: prelude.reduce, map: prelude.map_, filter: prelude.filter_,
    divmod: prelude.divmod_, functools.cached_property.__get__: prelude.cached_property,
}.items():  # fmt: skip
    _MODELS[_each] = partial(
        lambda own, trace, *a, **k: calls.call_own(trace, own, *a, **k), _written
    )


def _operator(name: str, in_place: bool, trace: Trace, a: Any, b: Any) -> Any:
    return operators.binary(trace, name, a, b, in_place=in_place)


for _name in (*OPERATORS, "matmul"):
    _MODELS[getattr(operator, f"__{_name}__")] = partial(_operator, _name, False)
    if hasattr(operator, f"__i{_name}__"):
        _MODELS[getattr(operator, f"__i{_name}__")] = partial(_operator, _name, True)

_MODELS |= {
    pow: partial(_operator, "pow", False),
    abs: lambda trace, x: operators.unary(trace, "abs", x),
    operator.neg: lambda trace, x: operators.unary(trace, "neg", x),
    operator.index: lambda trace, x: operators.index(trace, x),
    operator.getitem: lambda trace, *args: containers.get_item(trace, *args),
    operator.setitem: lambda trace, *args: containers.set_item(trace, *args),
    operator.delitem: lambda trace, x, key: containers.set_item(trace, x, key, MISSING),
    len: lambda trace, x: containers.length(trace, x),
    bool: lambda trace, x=False: operators.truth(trace, x),
    iter: lambda trace, x: containers.iterate(trace, x),
    tuple: lambda trace, x=(): tuple(containers.items_of(trace, x)),
    setattr: lambda trace, *args: attributes.set(trace, *args),
    delattr: lambda trace, x, name: attributes.set(trace, x, name, MISSING),
    hasattr: lambda trace, x, name: attributes.get_or(trace, x, name, MISSING) is not MISSING,
    vars: lambda trace, x: attributes.get(trace, x, "__dict__"),
    super: lambda trace, kind, instance: attributes.Super(kind, instance),
    type: lambda trace, x: x.__class__ if type(x) is not Counted else range,
    typing.cast: lambda trace, _, x: x,
    math.pow: lambda trace, a, b: operators.binary(trace, "pow", _converted(float, trace, a), b),
}


@_models(isinstance)
def _isinstance(trace: Trace, value: Any, kinds: Any) -> Any:
    if kinds is Growing:
        return stacked_in(value) is not None
    return natives.attempt(isinstance, range(0) if type(value) is Counted else value, kinds)


@_models(getattr)
def _getattr(trace: Trace, owner: Any, name: str, *default: Any) -> Any:
    return (attributes.get_or if default else attributes.get)(trace, owner, name, *default)


@_models(id)
def _id(trace: Trace, value: Any) -> int:
    real, source = trace.outside.real(value), trace.outside.source_of(value)
    if source is not None:
        trace.outside.require_identity(real, source)
    return id(real)


@_models(next)
def _next(trace: Trace, iterator: Any, *default: Any) -> Any:
    return natives.attempt(next, containers.iterate(trace, iterator), *default)


@_models(list)
def _list(trace: Trace, items: Any = ()) -> Any:
    is_stacked = stacked_in(items) is not None
    return trace.journal.born(items[:] if is_stacked else containers.items_of(trace, items))


def _set(kind: type, trace: Trace, items: Any = ()) -> Any:
    return trace.born(kind([containers.key(trace, x) for x in containers.iterate(trace, items)]))


def _dict(kind: type, trace: Trace, given: Any = (), /, **keywords: Any) -> Any:
    return trace.born(natives.attempt(kind, methods.entries(trace, given), **keywords))


_MODELS |= {kind: partial(_set, kind) for kind in (set, frozenset)}
_MODELS |= {kind: partial(_dict, kind) for kind in (dict, collections.OrderedDict)}


@_models(SimpleNamespace)
def _namespace(trace: Trace, **keywords: Any) -> Any:
    return trace.born(SimpleNamespace(**keywords))


@_models(collections.defaultdict)
def _defaultdict(trace: Trace, factory: Any) -> Any:
    return trace.born(collections.defaultdict(partial(calls.call, trace, factory)))


@_models(sorted)
def _sorted(trace: Trace, items: Any, *, key: Any = None, reverse: bool = False) -> Any:
    items = containers.items_of(trace, items)
    ranks = natives.concrete(trace, [calls.call(trace, key, x) for x in items] if key else items)
    order = natives.attempt(sorted, range(len(items)), key=ranks.__getitem__, reverse=bool(reverse))
    return trace.journal.born([items[n] for n in order])


def _converted(function: Any, trace: Trace, *args: Any) -> Any:
    """`int`, `float`, `round` and the functions of `math`, which may give a `Number`."""
    name = function.__name__
    for method in (f"__{name}__", "__float__") if args else ():
        if (bound := attributes.special(trace, args[0], method)) is not None:
            found = calls.call(trace, bound, *args[1:] if method != "__float__" else ())
            if method == f"__{name}__":
                return found
            args = found, *args[1:]
            break
    if args and all(map(is_number, args)):
        return natives.attempt(trace.recorder.calculate, name, *args)
    return natives.call_pure(trace, function, *args)


for _each in (int, float, round, *[getattr(math, name) for name in MATHS]):
    _MODELS[_each] = partial(_converted, _each)


def _extreme(function: Any, trace: Trace, *args: Any, **keywords: Any) -> Any:
    items = args
    if len(args) == 1 and isinstance(args[0], tuple | list):
        items = tuple(containers.settled(trace, args[0]))
    if len(items) > 1 and not keywords and all(map(is_number, items)):
        return trace.recorder.calculate(function.__name__, *items)
    return calls.call_own(trace, prelude.extreme, function is builtins.max, *args, **keywords)


_MODELS |= {each: partial(_extreme, each) for each in (min, max)}


@_models(range)
def _range(trace: Trace, *args: Any) -> Any:
    bounds = [operators.index(trace, each) for each in args]
    if all(type(each) is not Number for each in bounds):
        return natives.attempt(range, *bounds)
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    count = natives.attempt(trace.recorder.calculate, "range_length", start, stop, step)
    return containers.progression(trace, start, step, count)


def _open_ended(trace: Trace, sequences: Any) -> list[Counted] | None:
    """Them as `Counted`, if all can be and a loop over them might be captured as a loop."""
    found = [containers.counted(trace, each) for each in sequences]
    lengths = [each.length for each in found if each is not None]
    is_open = any(type(n) is Number and n.nature is not Nature.GUARDED for n in lengths)
    return found if is_open and len(lengths) == len(found) else None  # type: ignore[return-value]


@_models(enumerate)
def _enumerate(trace: Trace, iterable: Any, start: Any = 0) -> Any:
    if (found := _open_ended(trace, [iterable])) is None:
        return trace.born(enumerate(containers.iterate(trace, iterable), trace.recorder.pin(start)))
    (items,) = found
    return Counted(
        items.length, lambda n: (trace.recorder.calculate("add", n, start), items.item(n))
    )


@_models(zip)
def _zip(trace: Trace, *iterables: Any, strict: bool = False) -> Any:
    if (found := _open_ended(trace, iterables)) is None:
        return trace.born(zip(*[containers.iterate(trace, x) for x in iterables], strict=strict))
    lengths = [each.length for each in found]
    for length in lengths[1:] if strict else ():
        trace.recorder.assume_as_hinted(trace.recorder.calculate("eq", length, lengths[0]))
    length = trace.recorder.calculate("min", lengths[0], *lengths)
    return Counted(length, lambda n: tuple([each.item(n) for each in found]))


@_models(reversed)
def _reversed(trace: Trace, sequence: Any) -> Any:
    if (found := _open_ended(trace, [sequence])) is not None:
        (items,), calculate = found, trace.recorder.calculate
        last = calculate("sub", items.length, 1)
        return Counted(items.length, lambda n: items.item(calculate("sub", last, n)))
    if (bound := attributes.special(trace, sequence, "__reversed__")) is not None:
        return calls.call(trace, bound)
    if attributes.special(trace, sequence, "__getitem__") is not None:
        return calls.call_own(trace, prelude.backward, sequence)
    return trace.born(iter(containers.items_of(trace, sequence)[::-1]))


def _iterating(function: Any, count: int | None, trace: Trace, *args: Any, **keywords: Any) -> Any:
    """For a function that only passes on the items of its first `count` arguments."""
    iterators = [containers.iterate(trace, each) for each in args[:count]]
    others, keywords = natives.concrete(
        trace, (args[len(iterators) :], keywords), keeps_opaque=True
    )
    return trace.born(natives.attempt(function, *iterators, *others, **keywords))


for _each, _count in {
    itertools.chain: None, itertools.product: None, itertools.zip_longest: None,
    itertools.islice: 1, itertools.pairwise: 1, itertools.combinations: 1, itertools.cycle: 1,
    itertools.permutations: 1, itertools.count: 0, dict.fromkeys: 1,
}.items():  # fmt: skip
    _MODELS[_each] = partial(_iterating, _each, _count)


@_models(itertools.accumulate)
def _accumulate(trace: Trace, items: Any, func: Any = operator.add, *, initial: Any = None) -> Any:
    step = partial(calls.call, trace, func)
    return trace.born(itertools.accumulate(containers.iterate(trace, items), step, initial=initial))


@_models(itertools.chain.from_iterable)
def _chain(trace: Trace, iterables: Any) -> Any:
    inner = map(partial(containers.iterate, trace), containers.iterate(trace, iterables))
    return trace.born(itertools.chain.from_iterable(inner))


@dataclass
class Unfetched:
    """The elements of an array, of which a capture can give only a single one, as a number."""

    trace: Trace
    value: Value

    def __getattr__(self, name: str) -> Any:
        raise Uncapturable("it reads the elements of an array")

    def item(self) -> Number:
        if self.value.type.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        return self.trace.recorder.read(self.value)


@_models(Handle._read)
def _read(trace: Trace, handle: Handle) -> Unfetched:
    return Unfetched(trace, handle._cell.value)
