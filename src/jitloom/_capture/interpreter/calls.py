"""Calls of functions and classes: each is interpreted, runs natively, or is a graph break.

For jitloom's own functions, the purity that they declare decides.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

from jitloom._capture.directives import CONSTANT_MARK, Converted, is_ignored, is_left_as_python
from jitloom._capture.front_end import FrontEnd
from jitloom._capture.interpreter import (
    attributes,
    builtins,
    expressions,
    memoised,
    native,
    polyfills,
    statements,
)
from jitloom._capture.interpreter.frames import Closure, Frame, Runner, exhaust, resumable
from jitloom._capture.interpreter.source import (
    FunctionNode,
    definition_of,
    enclosing_definition,
    full_name,
    is_ours,
)
from jitloom._capture.program.guards import Source
from jitloom._capture.program.numbers import numbers_in
from jitloom._capture.tracer.control_flow import split
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    MISSING,
    RESULT,
    STATUS,
    AlwaysRaises,
    Internal,
    Raised,
    Status,
    Union,
    attempt,
    is_engine_class,
)
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.purity import Purity, declared_purity, is_opaque
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT, scope_modes, set_mode

_PLACEHOLDER = getattr(functools, "Placeholder", object())


class Interpreter(Trace):
    """A trace that can make calls. The object model re-enters the interpreter through it."""

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        kind = type(function)
        if kind is types.MethodType:
            return self.call(function.__func__, function.__self__, *args, **keywords)
        if kind is Union:
            return split(self, function, lambda option: self.call(option, *args, **keywords))
        if kind is Closure:
            return interpret(self, function, args, keywords)
        if kind is types.GenericAlias:
            return self.call(function.__origin__, *args, **keywords)
        if kind is partial:
            keywords = function.keywords | keywords
            return self.call(function.func, *_filled(function, args), **keywords)
        if isinstance(function, Converted):
            source = _source_of(self, function)
            self.env.guard_object(function)
            attempt(function._check_arguments, args, keywords)
            inner = self.env.attribute(function, source, "__wrapped__")
            return self.call(inner, *args, **keywords)
        takes_unions = kind is FunctionType and not is_ours(function)
        position = next((n for n, arg in enumerate(args) if type(arg) is Union), None)
        if position is None or takes_unions:
            return _dispatch(self, function, args, keywords)
        before, union, after = args[:position], args[position], args[position + 1 :]
        return split(self, union, lambda x: self.call(function, *before, x, *after, **keywords))

    def inline(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        root = self.env.wrap_root(function, function.__name__)
        return interpret(self, root, args, keywords)


def _filled(function: partial[Any], args: Sequence[Any]) -> list[Any]:
    """From Python 3.14 on, the first arguments take the places that a partial has left open."""
    given = iter(args)
    bound = [next(given, each) if each is _PLACEHOLDER else each for each in function.args]
    if any(each is _PLACEHOLDER for each in bound):
        raise Raised(TypeError("missing positional arguments in 'partial' call"))
    return [*bound, *given]


def _dispatch(trace: Trace, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    kind = type(function)
    if (handler := builtins.handler_for(function)) is not None:
        trace.env.guard_object(function)
        return handler(trace, *args, **keywords)
    if kind is FunctionType or kind is attributes.CACHED:
        return _call_function(trace, function, args, keywords)
    if isinstance(function, type):
        return construct(trace, function, args, keywords)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        trace.env.guard_object(function)
        return native.call_method(trace, function, *args, **keywords)
    is_c_function = kind in (types.BuiltinFunctionType, types.MethodWrapperType)
    if not is_c_function and not native.is_builtin(kind):
        _check_not_left_as_python(function)
        if (bound := attributes.special_method(trace, function, "__call__")) is not None:
            return trace.call(bound, *args, **keywords)
    return native.call_function(trace, function, *args, **keywords)


def _call_function(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    name = full_name(function)
    if is_ours(function) and _is_internal(function):
        return attempt(function, *args, **keywords)
    _check_not_left_as_python(function)
    if name.startswith("numpy."):
        return native.call_function(trace, function, *args, **keywords)
    if is_ignored(function):
        trace.env.guard_object(function)
        args, keywords = native.concrete(trace, (args, keywords), keeps_opaque=True)
        return native.call_recording(trace, function, *args, **keywords)
    made = call_shortcut(trace, function, args, keywords) if is_ours(function) else MISSING
    if made is not MISSING:
        trace.env.guard_object(function)
        return made
    is_cached = type(function) is attributes.CACHED
    if is_cached and trace.recorder.is_for_saving and numbers_in((*args, *keywords.values())):
        return trace.call(trace.env.wrap_root(function.__wrapped__, name), *args, **keywords)
    if is_cached or vars(function).get(CONSTANT_MARK):
        made = memoised.call_in_guards(trace, function, args, keywords)
        if made is not MISSING:
            return made
    if is_cached:
        raise GraphBreak(f"it calls {function.__qualname__}, which has a cache")
    if (made := call_generated(trace, function, args, keywords)) is not MISSING:
        return made
    _guard_code(trace, function)
    return interpret(trace, function, args, keywords)


def _is_internal(function: Any) -> bool:
    owner = enclosing_definition(function)
    return owner is native.call_back or (isinstance(owner, type) and issubclass(owner, Internal))


def _check_not_left_as_python(function: Any) -> None:
    if is_left_as_python(function):
        name = getattr(function, "__qualname__", type(function).__name__)
        raise GraphBreak(f"it calls {name}, which is marked not_to_static")


def _source_of(trace: Trace, function: Any) -> Source:
    if trace.env.source_of(function) is None:
        trace.env.wrap_root(function, function.__qualname__)
    source = trace.env.source_of(function)
    assert source is not None
    return source


def _guard_code(trace: Trace, function: FunctionType) -> None:
    """Guard on the code object, not the function, so that each call may pass a new closure."""
    source, guards = _source_of(trace, function), trace.env.guards
    test = f"{source.name}.__code__ is {guards.constant(function.__code__)}"
    if not source.is_root:
        test += f" and {source.name}.__globals__ is {guards.constant(function.__globals__)}"
    elif is_ours(function):
        return
    guards.require(test, f"{source.description} is another function")


MAX_FRAMES = 200


def interpret(
    trace: Trace, function: FunctionType | Closure, args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    if len(trace.frames) > MAX_FRAMES:
        raise GraphBreak(f"its calls are nested more than {MAX_FRAMES} deep")
    if isinstance(function, Closure):
        definition, parent = function.definition, function.frame
        frame = Frame(trace, parent.function, definition.locals, definition, parent)
        frame.qualname = function.__qualname__
    else:
        definition = definition_of(function)
        frame = Frame(trace, function, definition.locals, definition, None)
    frame.scope.update(_parameters(trace, definition.node.args, function, args, keywords))
    runner = _runner(frame, definition.node)
    if definition.is_generator:
        frame.scope.is_of_generator = True
        return resumable(trace, runner, frame)
    trace.frames.append(frame)
    try:
        return exhaust(runner)
    except (GraphBreak, Raised, AlwaysRaises) as error:
        error.where = error.where or trace.recorder.where()
        raise
    finally:
        trace.frames.pop()


def _runner(frame: Frame, node: FunctionNode) -> Runner:
    if isinstance(node, ast.Lambda):
        return expressions.evaluate(frame, node.body)
    yield from statements.run_block(frame, node.body)
    result = frame.scope[RESULT]
    return split(frame.trace, frame.scope[STATUS], lambda s: result if s is Status.RETURN else None)


def _parameters(
    trace: Trace, own: ast.arguments, function: Any, args: Sequence[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    """Bind arguments to parameters. Errors are terse, since the function itself then raises."""

    def error(problem: str) -> Raised:
        return Raised(TypeError(f"{function.__qualname__}() {problem}"))

    positional = [each.arg for each in (*own.posonlyargs, *own.args)]
    nameable = {each.arg for each in (*own.args, *own.kwonlyargs)}
    values = dict(zip(positional, args, strict=False))
    if own.vararg is not None:
        values[own.vararg.arg] = tuple(args[len(positional) :])
    elif len(args) > len(positional):
        raise error("got too many positional arguments")
    extra: dict[str, Any] = {}
    for name, value in keywords.items():
        if name in nameable and name not in values:
            values[name] = value
        elif name not in nameable and own.kwarg is not None:
            extra[name] = value
        else:
            raise error(f"cannot take the keyword {name!r}")
    if own.kwarg is not None:
        values[own.kwarg.arg] = trace.effects.register(extra)
    for name in (*positional, *[each.arg for each in own.kwonlyargs]):
        if name not in values:
            values[name] = _default(trace, function, positional, name)
            if values[name] is MISSING:
                raise error(f"lacks the argument {name!r}")
    return values


def _default(trace: Trace, function: Any, positional: list[str], name: str) -> Any:
    is_fixed = type(function) is Closure or is_ours(function)
    get: Callable[[Any, str], Any] = getattr if is_fixed else partial(attributes.get, trace)
    if name not in positional:
        named = get(function, "__kwdefaults__")
        return MISSING if named is None else named.get(name, MISSING)
    defaults = get(function, "__defaults__") or ()
    from_end = len(positional) - positional.index(name)
    return defaults[-from_end] if from_end <= len(defaults) else MISSING


def construct(trace: Trace, kind: type, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if issubclass(kind, enum.Enum) or native.is_builtin(kind):
        return native.call_function(trace, kind, *args, **keywords)
    if issubclass(kind, TensorBase) or is_engine_class(kind):
        return _construct_natively(trace, kind, args, keywords)
    if (of_metaclass := attributes.special_method(trace, kind, "__call__")) is not None:
        return trace.call(of_metaclass, *args, **keywords)
    if attributes.definition(trace, kind, "__del__") is not MISSING:
        raise GraphBreak(f"it makes a {kind.__name__}, which has a __del__")
    new = attributes.get(trace, kind, "__new__")
    make = trace.call if isinstance(new, FunctionType) else partial(native.allocate, trace)
    made = make(new, kind, *args, **keywords)
    has_init = attributes.definition(trace, kind, "__init__") is not object.__init__
    if isinstance(made, kind) and has_init:
        trace.call(attributes.get(trace, kind, "__init__"), made, *args, **keywords)
    return made


def _construct_natively(
    trace: Trace, kind: type, args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    if issubclass(kind, TensorBase):
        if not is_ours(kind):
            raise GraphBreak(f"it makes a {kind.__name__}, which is a subclass of a tensor")
        if (made := native.uploaded(trace, kind, args, keywords)) is not None:
            return made
        native.check_convertible(trace, [*args, *keywords.values()])
    elif issubclass(kind, tuple):  # which only holds its numbers
        return native.call_recording(trace, kind, *args, **keywords)
    args, keywords = native.concrete(trace, (args, keywords), keeps_opaque=True)
    return native.call_recording(trace, kind, *args, **keywords)


def call_generated(
    trace: Trace, function: FunctionType, args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Run a sourceless method of a named tuple or a dataclass. Else gives `MISSING`."""
    if not args or not function.__code__.co_filename.startswith("<"):
        return MISSING
    if function.__name__ == "__new__" and hasattr(args[0], "_fields"):
        return attempt(function, *args, **keywords)
    if function.__code__.co_qualname == "__create_fn__.<locals>.__init__":
        trace.env.guard_object(function)
        return _initialise_dataclass(trace, function, args, keywords)
    if function.__code__.co_qualname == "__create_fn__.<locals>.__eq__":
        trace.env.guard_object(function)
        fields = dataclasses.fields(_dataclass_of(function, args[0]))
        names = tuple([each.name for each in fields if each.compare])
        return trace.inline(polyfills.are_equal_records, names, *args, **keywords)
    return MISSING


def _dataclass_of(method: FunctionType, instance: Any) -> Any:
    """The class that it was generated for, which may hold a wrapper in its place."""
    for kind in type(instance).__mro__:
        own = vars(kind).get(method.__name__)
        if "__dataclass_fields__" in vars(kind) and own and inspect.unwrap(own) is method:
            return kind
    raise GraphBreak(f"the source of {method.__qualname__} is not available")


def _initialise_dataclass(
    trace: Trace, init: FunctionType, args: Sequence[Any], keywords: dict[str, Any]
) -> None:
    instance, signature = args[0], inspect.signature(init)
    kind = _dataclass_of(init, instance)
    given = attempt(signature.bind, *args, **keywords).arguments
    store = attributes.set_plainly if kind.__dataclass_params__.frozen else attributes.set
    stored = {each.name for each in dataclasses.fields(kind)}
    init_only = []
    for name, field in kind.__dataclass_fields__.items():
        if name not in stored and name not in signature.parameters:  # a class variable
            continue
        value = given[name] if name in given else _field_default(trace, field)
        if name not in stored:
            init_only.append(value)
        elif value is not MISSING:
            store(trace, instance, name, value)
    if hasattr(kind, "__post_init__"):
        trace.call(attributes.get(trace, instance, "__post_init__"), *init_only)


def _field_default(trace: Trace, field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return trace.call(trace.env.wrap_root(field.default_factory, field.name))
    if field.default is not dataclasses.MISSING:
        return trace.env.wrap_root(field.default, field.name)
    return MISSING


def purity_of(trace: Trace, function: Any) -> Purity:
    """An undeclared helper is as pure as its caller, which would have run it natively anyway."""
    if (purity := _own_purity(trace.front_end, function)) is not None:
        return purity
    for frame in reversed(trace.frames):
        if not frame.is_library:
            break
        if (purity := _own_purity(trace.front_end, frame.function)) is not None:
            return purity
    return Purity.IMPURE


def _own_purity(front_end: FrontEnd, function: Any) -> Purity | None:
    if (purity := declared_purity(function)) is not None:
        return purity
    if _is_op(front_end, function):
        return Purity.PURE
    enclosing = enclosing_definition(function)
    if (purity := declared_purity(enclosing)) is not None or not isinstance(enclosing, type):
        return purity
    return Purity.PURE if is_opaque(enclosing) else Purity.IMPURE


def _is_op(front_end: FrontEnd, function: Any) -> bool:
    name = function.__name__
    bases = front_end.tensor_class.__mro__
    owners: list[object] = [each for each in bases if not declared_purity(each)]
    if not name.startswith("_"):
        owners += filter(None, map(sys.modules.get, front_end.op_modules))
    return any(
        getattr(member, part, member) is function
        for member in [vars(owner).get(name) for owner in owners]
        for part in ("__func__", "fget", "fset")  # of a static method or a property
    )


def call_shortcut(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """Call it natively or through a substitute. Gives `MISSING` if it must be interpreted."""
    front_end, name = trace.front_end, full_name(function)
    check_answerable(trace, function.__name__, [*args, *keywords.values()])
    purity = purity_of(trace, function)
    if purity is Purity.INTRINSIC:
        if function in (set_mode, scope_modes):
            trace.effects.will_mutate(CONTEXT)
        return native.call_recording(trace, function, *args, **keywords)
    is_pure = purity is Purity.PURE
    if is_pure and (result := _try_natively(trace, function, args, keywords)) is not MISSING:
        return result
    if type(function) is attributes.CACHED:
        return trace.call(trace.env.wrap_root(function.__wrapped__, name), *args, **keywords)
    is_uploader = function in front_end.uploaders
    if is_uploader and (result := native.uploaded(trace, function, args, keywords)) is not None:
        return result
    if function in front_end.substitutes:
        result = trace.inline(front_end.substitutes[function], *args, **keywords)
        return MISSING if result is NotImplemented else result
    return MISSING


def _try_natively(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """Gives `MISSING` if it must be interpreted after all, as when it uses symbolic numbers."""
    if not native.are_plain(trace, (*args, *keywords.values())):
        return MISSING
    with trace.effects.transaction() as transaction:
        try:
            result = native.call_recording(trace, function, *args, **keywords)
        except GraphBreak:
            return MISSING
        trace.effects.commit(transaction)
    return result


def check_answerable(trace: Trace, name: str, args: list[Any]) -> None:
    """Break the graph if user code asks a tensor what its proxy cannot know."""
    front_end = trace.front_end
    if trace.is_in_library:
        return
    for tensor in (each for each in args if isinstance(each, TensorBase)):
        is_asked = name in front_end.grad_queries
        if is_asked and trace.recorder.is_partly_stopped(tensor._tracked()[1]):
            raise GraphBreak("it asks whether a tensor has a gradient, which depends on data")
        if name in front_end.storage_queries or name in front_end.state_queries:
            for each in front_end.aliases_of(tensor):
                _check_storage(trace, name, each)


def _check_storage(trace: Trace, name: str, tensor: TensorBase) -> None:
    if trace.origins.of_phi(tensor) is not None:
        raise GraphBreak(f"it uses {name} on a tensor whose storage depends on data")
    if (source := trace.env.source_of(tensor)) is None:
        return
    if name in trace.front_end.state_queries:
        raise GraphBreak(f"it uses {name} on {source.description}")
    reason = f"it uses {name} on {source.description}, which is a view"
    trace.env.guards.require(trace.front_end.has_no_parent(source.name), reason)
