"""Python's attribute protocol, with a guard on each lookup that reads external state."""

from __future__ import annotations

import enum
import functools
import types
from collections import defaultdict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from jitloom._capture.directives import Converted
from jitloom._capture.interpreter.frames import Closure
from jitloom._capture.program.numbers import Number
from jitloom._capture.tracer import control_flow
from jitloom._capture.tracer.control_flow import split
from jitloom._capture.tracer.guarded_dict import GuardedDict
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import (
    BY_VALUE,
    MISSING,
    DynamicSequence,
    Internal,
    Raised,
    TensorList,
    Union,
    attempt,
    is_constant,
    is_engine_class,
    is_engine_object,
    is_internal,
    is_written_in_python,
    lookup,
    stacked_in,
)
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.ir.capture import GraphBreak, reporting_to
from jitloom._engine.tensor.aliasing import dict_attribute, instance_dict
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.storage import Storage
from jitloom._engine.tensor.tape import GradNode

CACHED = type(functools.cache(len))
_FIELD = type(vars(namedtuple("Pair", "first"))["first"])
_C_METHODS = types.MethodDescriptorType, types.WrapperDescriptorType
_METHODS: Any = FunctionType, *_C_METHODS, CACHED, Converted
_SLOTS = types.GetSetDescriptorType, types.MemberDescriptorType, _FIELD
_OF_ERRORS = "__cause__", "__context__", "__traceback__"


@dataclass(eq=False)
class Super(Internal):
    kind: type
    instance: Any


def of_class(trace: Trace, kind: type, name: str, after: type | None = None) -> Any:
    """`lookup`, guarded."""
    key = kind, name, after
    if key not in trace.class_attributes:
        trace.class_attributes[key] = _guarded_lookup(trace, kind, name, after)
    return trace.class_attributes[key]


def _guarded_lookup(trace: Trace, kind: type, name: str, after: type | None) -> Any:
    env, guards = trace.env, trace.env.guards
    found, what = lookup(kind, name, after), f"{kind.__name__}.{name}"
    is_direct = after is None and found is not MISSING and getattr(kind, name, MISSING) is found
    if is_direct and name.isidentifier() and _may_change(kind):
        code = f"{guards.constant(kind)}.{name}"
    elif (owner := _guarded_owner(trace, kind, name, after)) is not None:
        code = f"{trace.class_dict(owner)}[{guards.constant(name)}]"
    else:
        return found if _is_descriptor(found) else env.wrap_root(found, what)
    source = guards.fetch(guards.root(kind, what), (name, after), code, what)
    if _is_descriptor(found):
        env.require_identity(found, source)
        return found
    return env.wrap(found, source)


def _may_change(kind: type) -> bool:
    return is_written_in_python(kind) and not is_engine_class(kind)


def _guarded_owner(trace: Trace, kind: type, name: str, after: type | None = None) -> type | None:
    """The base that defines `name`, if it may change. No base before it may gain the name."""
    bases = kind.__mro__
    for base in bases if after is None else bases[bases.index(after) + 1 :]:
        if name in vars(base):
            return base if _may_change(base) else None
        if _may_change(base):
            trace.absent_names[base].add(name)
    return None


def definition(trace: Trace, kind: type, name: str) -> Any:
    """`lookup`, with a guard on only the class of what it finds."""
    found, guards = lookup(kind, name), trace.env.guards
    if (owner := _guarded_owner(trace, kind, name)) is not None:
        code = f"{trace.class_dict(owner)}[{guards.constant(name)}]"
        test = f"type({code}) is {guards.constant(type(found))}"
        guards.require(test, f"{owner.__name__}.{name} has changed")
    return found


def _is_descriptor(value: Any) -> bool:
    return isinstance(value, (property, staticmethod, classmethod, *_SLOTS, *_C_METHODS))


def special_method(trace: Trace, obj: Any, name: str) -> Any:
    """The bound special method, or None if it is a built-in class's own."""
    kind = type(obj)
    if not is_written_in_python(kind) or is_internal(kind):
        return None
    found = lookup(kind, name)
    if isinstance(found, FunctionType | Converted):
        return MethodType(of_class(trace, kind, name), obj)
    # One of another name is borrowed, as in `__getattr__ = dict.__getitem__`.
    is_builtin = isinstance(found, _C_METHODS) and found.__name__ == name
    if is_builtin or found is MISSING or found is None:
        definition(trace, kind, name)
        return None
    return _bound(trace, of_class(trace, kind, name), obj, kind, name)


def namespace(trace: Trace, obj: Any, name: str = "") -> MutableMapping[str, Any] | None:
    """Its `__dict__`, if it has one."""
    if lookup(type(obj), "__dict__") is MISSING and not hasattr(obj, "__dict__"):
        return None
    is_view_info = isinstance(obj, TensorBase) and name in trace.front_end.view_info
    if trace.env.source_of(obj) is not None and not is_view_info:
        return trace.env.namespace(obj)
    return trace.poison.check(instance_dict(obj))


def get(trace: Trace, obj: Any, name: str) -> Any:
    kind = type(obj)
    if kind is Union:
        return split(trace, obj, lambda option: get(trace, option, name))
    if kind is ModuleType:
        return _of_module(trace, obj, name)
    if kind is Super:
        return _of_super(trace, obj, name)
    if name == "__class__":
        return obj.__class__
    if name in TensorList.__annotations__ and (stacked := stacked_in(obj)) is not None:
        trace.poison.check(obj)
        return stacked.tensor if name == "stacked" else stacked.are_numbers
    if kind is GuardedDict:
        return _bound(trace, lookup(dict, name), obj, kind, name)
    if kind is Number:
        return get(trace, trace.recorder.specialize(obj), name)
    if kind is DynamicSequence:
        raise GraphBreak(f"it asks for .{name} of a sequence whose length depends on data")
    if isinstance(obj, type):
        return _of_type(trace, obj, name)
    if kind is MethodType:
        return _of_method(trace, obj, name)
    if kind is defaultdict and name == "default_factory":  # which was made to call back
        return obj.default_factory and obj.default_factory.args[0]
    is_absent = kind is Closure and hasattr(FunctionType, name) and not hasattr(obj, name)
    if is_absent or (kind is Closure and name == "__dict__"):
        raise GraphBreak(f"it asks for the {name} of a function that it has defined")
    if obj is SETTINGS:
        return trace.env.attribute(obj, trace.env.guards.root(obj, "flags"), name)
    if obj is CONTEXT:
        guards, at_start = trace.env.guards, trace.modes[name]
        test = f"{guards.constant(CONTEXT)}.{name} == {guards.constant(at_start)}"
        guards.require(test, f"the mode {name} has changed")
    if is_engine_object(obj) or issubclass(kind, Internal):
        trace.poison.check(getattr(obj, "__dict__", None))
        return attempt(getattr, obj, name)
    return _of_instance(trace, obj, name)


def _of_method(trace: Trace, method: MethodType, name: str) -> Any:
    if name in ("__func__", "__self__"):
        return getattr(method, name)
    if name == "__call__":
        return method
    if name != "__doc__" and (found := lookup(MethodType, name)) is not MISSING:
        return _bound(trace, found, method, MethodType, name)
    return get(trace, method.__func__, name)


def _of_super(trace: Trace, proxy: Super, name: str) -> Any:
    is_class = isinstance(proxy.instance, type)
    owner = proxy.instance if is_class else type(proxy.instance)
    found = of_class(trace, owner, name, proxy.kind)
    return _bound(trace, found, None if is_class else proxy.instance, owner, name)


def _of_type(trace: Trace, kind: type, name: str) -> Any:
    if name == "__dict__" and is_written_in_python(kind) and not trace.is_in_library:
        raise GraphBreak(f"it reads the __dict__ of the class {kind.__name__}")
    if name in ("__name__", "__qualname__"):  # which it may also define for its instances
        return getattr(kind, name)
    found = of_class(trace, kind, name)
    if found is MISSING or name in ("__dict__", "__doc__", "__module__"):
        return _of_instance(trace, kind, name)  # of its metaclass
    return _bound(trace, found, None, kind, name)


def _of_instance(trace: Trace, obj: Any, name: str) -> Any:
    hook = special_method(trace, obj, "__getattribute__")
    try:
        return get_plainly(trace, obj, name) if hook is None else trace.call(hook, name)
    except Raised as raised:
        fallback = special_method(trace, obj, "__getattr__")
        if fallback is None or not isinstance(raised.error, AttributeError):
            raise
    return trace.call(fallback, name)


def get_or(trace: Trace, obj: Any, name: str, default: Any) -> Any:
    try:
        return get(trace, obj, name)
    except Raised as raised:
        if not isinstance(raised.error, AttributeError):
            raise
        return default


def get_plainly(trace: Trace, obj: Any, name: str) -> Any:
    """`object.__getattribute__`."""
    kind = type(obj)
    if name == dict_attribute(obj) and (own := namespace(trace, obj)) is not None:
        return own
    defined = lookup(kind, name)
    is_data = hasattr(type(defined), "__set__") or hasattr(type(defined), "__delete__")
    is_tensor_method = isinstance(obj, TensorBase) and type(defined) is FunctionType
    if trace.is_constant(obj) and name in getattr(obj, "__dict__", ()):
        return _of_constant(trace, obj, name)
    if not (is_data or is_tensor_method or is_constant(obj)):
        own = namespace(trace, obj, name)
        if own is not None and (value := own.get(name, MISSING)) is not MISSING:
            definition(trace, kind, name)  # or a property might come to hide it
            return value
    return _bound(trace, of_class(trace, kind, name), obj, kind, name)


def _of_constant(trace: Trace, obj: Any, name: str) -> Any:
    """Enums, and the subclasses of strings and numbers, may have attributes that do change."""
    if not isinstance(obj, (enum.Enum, *BY_VALUE)):
        return vars(obj)[name]
    return trace.env.attribute(obj, trace.env.guards.root(obj, repr(obj)), name)


def _bound(trace: Trace, found: Any, obj: Any, kind: type, name: str) -> Any:
    """Apply the descriptor protocol to `found`, for an instance or, if that is None, the class."""
    root = trace.env.wrap_root
    if found is MISSING:
        raise Raised(AttributeError(f"{kind.__name__!r} object has no attribute {name!r}"))
    if isinstance(found, staticmethod):
        return root(found.__func__, name)
    if isinstance(found, classmethod):
        if not isinstance(found.__func__, _METHODS):  # each Python treats these in its own way
            raise GraphBreak(f"{kind.__name__}.{name} is a class method that is no function")
        return MethodType(root(found.__func__, name), kind)
    if type(found).__name__ == "classmethod_descriptor":
        return found.__get__(None, kind)
    if obj is None and kind is not type(None) and (_is_descriptor(found) or callable(found)):
        return found
    if isinstance(found, _METHODS):
        return MethodType(found, obj)
    if isinstance(found, property):
        return trace.call(root(found.fget, name), obj)
    if isinstance(found, _SLOTS):
        return _stored(trace, found, obj, name)
    if (getter := special_method(trace, found, "__get__")) is not None:
        return trace.call(getter, obj, kind)
    if type(found) is functools.partial:  # which binds from Python 3.14 on
        return attempt(found.__get__, obj, kind) if hasattr(found, "__get__") else found
    if type(found) is not MethodType and hasattr(type(found), "__get__"):
        raise GraphBreak(f"{kind.__name__}.{name} is a descriptor that cannot be looked into")
    return found


def _stored(trace: Trace, descriptor: Any, obj: Any, name: str) -> Any:
    env = trace.env
    if isinstance(obj, BaseException) and name in _OF_ERRORS and env.source_of(obj) is None:
        return descriptor.__get__(obj)  # which does not show its message
    if isinstance(obj, TensorBase) or (source := env.source_of(obj)) is None:
        return attempt(descriptor.__get__, trace.poison.check(obj))
    if isinstance(obj, np.ndarray) and name not in ("shape", "ndim", "size", "dtype"):
        raise GraphBreak(f"it reads the NumPy array {source.description}")
    value = env.slots(obj).get(name, MISSING)
    if value is MISSING:
        raise Raised(AttributeError(name))
    return value


def _of_module(trace: Trace, module: ModuleType, name: str) -> Any:
    is_lazy = module.__name__.partition(".")[0] in ("jitloom", "numpy", "torch")
    if name not in vars(module) and is_lazy:
        with reporting_to(None):  # these import what is asked for
            value = attempt(getattr, module, name)
        if name not in vars(module):
            return trace.env.wrap_root(value, f"{module.__name__}.{name}")
    elif name not in vars(module) and "__getattr__" in vars(module):
        raise GraphBreak(f"{module.__name__}.{name} is made by the module's __getattr__")
    trace.env.wrap_root(module, module.__name__)
    value = trace.env.namespace(module).get(name, MISSING)
    return attempt(getattr, module, name) if value is MISSING else value


def set(trace: Trace, obj: Any, name: str, value: Any) -> None:
    """`MISSING` deletes."""
    if type(obj) is Union:
        return split(trace, obj, lambda option: set(trace, option, name, value))
    if obj is CONTEXT or isinstance(obj, Storage | GradNode):
        trace.effects.will_mutate(obj)
        return setattr(obj, name, trace.recorder.specialize(value))
    settings = *trace.front_end.settings, *trace.front_end.setters
    is_read_natively = any(obj is x and name == own for x, own in settings)
    if is_read_natively or is_engine_object(obj) or isinstance(obj, type):
        raise GraphBreak(f"it sets the global setting or class attribute {name}")
    if type(obj) is Closure:
        trace.will_mutate(vars(obj))
        return setattr(obj, name, value)
    hook = special_method(trace, obj, "__delattr__" if value is MISSING else "__setattr__")
    if hook is None:
        return set_plainly(trace, obj, name, value)
    trace.call(hook, name, *([] if value is MISSING else [value]))
    return None


def set_plainly(trace: Trace, obj: Any, name: str, value: Any = MISSING) -> None:
    """`object.__setattr__` and `object.__delattr__`."""
    kind, given = type(obj), [] if value is MISSING else [value]
    defined = definition(trace, kind, name)
    if isinstance(defined, property):
        of_class(trace, kind, name)
        setter = defined.fset if given else defined.fdel
        if setter is None:
            raise Raised(AttributeError(f"{name!r} of {kind.__name__!r} cannot be changed"))
        trace.call(trace.env.wrap_root(setter, name), obj, *given)
    elif type(defined) is types.MemberDescriptorType:
        _set_slot(trace, obj, name, value)
    elif given and isinstance(obj, BaseException) and name in _OF_ERRORS:
        if trace.env.source_of(obj) is not None:
            raise GraphBreak(f"it sets {name} of an error from outside")
        trace.check_resumable(obj)
        attempt(defined.__set__, obj, value)
    elif hasattr(type(defined), "__set__"):
        descriptor = of_class(trace, kind, name)
        setter = special_method(trace, descriptor, "__set__" if given else "__delete__")
        if setter is None:
            raise GraphBreak(f"it sets {kind.__name__}.{name}")
        trace.call(setter, obj, *given)
    elif (own := namespace(trace, obj, name)) is None or (not given and name not in own):
        raise Raised(AttributeError(f"{kind.__name__!r} object has no attribute {name!r}"))
    else:
        is_view_info = name in trace.front_end.view_info and isinstance(obj, TensorBase)
        trace.will_mutate(obj if is_view_info else own)
        if given:
            own[name] = value
        else:
            del own[name]
        if is_view_info:
            trace.keep_phi_aliases(obj)
            control_flow.check_written_through(trace, obj)


def _set_slot(trace: Trace, obj: Any, name: str, value: Any) -> None:
    if trace.env.source_of(obj) is not None and not isinstance(obj, TensorBase):
        trace.env.slots(obj)[name] = value
        return
    trace.will_mutate(obj)
    if value is MISSING:
        attempt(object.__delattr__, obj, name)
    else:
        object.__setattr__(obj, name, value)
