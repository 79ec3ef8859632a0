"""What happens before a public function's body: `__torch_function__`, and the meta device.

Subclasses, tensor-likes and modes may take over a call. Every public function begins with
`is_overridden`, so its body runs only once no mode is left and its operands are plain or disabled,
and the calls that it makes do not dispatch again.

While the meta device is in use, a function's temporaries must be on its operands' device. So for
the length of a call, the default device is meta if and only if the call is on meta.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterable, Sequence
from functools import cache, update_wrapper
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from jitloom._engine.backends.base import META
from jitloom._engine.ir.capture import capturing, refuse_capture
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._ops.autocast import F, Function, Keywords, policy_of, tensors_among, with_casts
from jitloom.torch._tensor import devices, dtypes
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor

NOTHING, SUBCLASSES, EVERYTHING = range(3)
"""What is disabled."""


class _State(threading.local):
    modes: tuple[Any, ...] = ()
    """Outermost first."""
    has_modes = False
    """For the guard of a compiled function, to which all modes are alike."""
    disabled = NOTHING


STATE = _State()
MODES_IN_USE: list[None] = []
"""An item for each mode of any thread: quicker to test than this thread's own."""
PLAIN: set[type] = {Tensor, Size, dtypes.dtype, devices.device}
"""Types that are known not to override `__torch_function__`."""
PLAIN.update((bool, int, float, complex, str, slice, NoneType, EllipsisType, np.ndarray))

_NEVER_DISPATCHED = (
    "as_subclass as_var is_tensor typename from_numpy frombuffer from_dlpack manual_seed seed "
    "initial_seed get_rng_state set_rng_state set_printoptions"
)
TAKE_DATA = frozenset(("tensor", "as_tensor", "asarray"))
"""Only modes see these, since their argument is data to them and no operand."""


class _Disable:
    _level: int

    def __enter__(self) -> None:
        refuse_capture("it uses __torch_function__")
        self._outer = STATE.disabled
        STATE.disabled = max(self._outer, self._level)

    def __exit__(self, *error: object) -> None:
        STATE.disabled = self._outer


class DisableTorchFunctionSubclass(_Disable):
    """A block in which only modes take over calls."""

    _level = SUBCLASSES


class DisableTorchFunction(_Disable):
    """A block in which nothing takes over calls."""

    _level = EVERYTHING


def disabled_torch_function(
    func: Function, types: Any, args: Sequence[Any] = (), kwargs: Keywords | None = None
) -> Any:
    """As a class's `__torch_function__`, it has its instances treated as plain tensors."""
    home = getattr(getattr(func, "__objclass__", func), "__module__", None) or ""
    if home.partition(".")[0] == "torch":  # PyTorch itself asks, and would only ask again
        return NotImplemented
    with DisableTorchFunctionSubclass():
        return func(*args, **(kwargs or {}))


def disabled_torch_dispatch(*args: Any, **keywords: Any) -> Any:
    raise unsupported("__torch_dispatch__")


def push_mode(mode: Any) -> None:
    refuse_capture("it enters a TorchFunctionMode")
    intercept_properties()
    MODES_IN_USE.append(None)
    STATE.modes, STATE.has_modes = (*STATE.modes, mode), True


def pop_mode() -> Any:
    if not STATE.modes:
        raise RuntimeError("There is no TorchFunctionMode to leave in this thread.")
    *outer, mode = STATE.modes
    STATE.modes, STATE.has_modes = tuple(outer), bool(outer)
    MODES_IN_USE.pop()
    return mode


def is_mode_enabled() -> bool:
    return STATE.has_modes and STATE.disabled != EVERYTHING


# Finding the handler of a call


def overrides(kind: Any) -> bool:
    """Whether instances of the class take over calls, unless that is disabled."""
    handler = getattr(kind, "__torch_function__", None)
    if handler is None or kind in PLAIN:
        return False
    if getattr(kind, "__torch_dispatch__", disabled_torch_dispatch) is not disabled_torch_dispatch:
        if not issubclass(kind, Tensor):  # one of PyTorch's own tensors
            return False
        raise unsupported(f"__torch_dispatch__, which {kind.__name__} defines,")
    return handler is not disabled_torch_function


def is_overridden(args: Sequence[Any], keywords: Keywords | None = None) -> bool:
    """Whether a call must go through `dispatch`. It is not if all is `PLAIN` and no mode in use."""
    if MODES_IN_USE and is_mode_enabled():
        return True
    for each in (*args, *keywords.values()) if keywords else args:
        kind = type(each)
        if kind in PLAIN:
            continue
        if kind is tuple or kind is list:
            for item in each:
                if type(item) not in PLAIN:
                    break
            else:
                continue
        elif overrides(kind):
            return not STATE.disabled
        if isinstance(each, tuple | list) and is_overridden(each):
            return True
    return False


def is_data_overridden(args: Sequence[Any], keywords: Keywords) -> bool:
    """`is_overridden` for `TAKE_DATA`, which does not search the lists of numbers."""
    return is_overridden([x for x in (*args, *keywords.values()) if isinstance(x, Tensor)])


def _collect(values: Iterable[Any], found: list[Any]) -> list[Any]:
    """One argument of each overriding type: from left to right, but a subclass before its base."""
    for each in values:
        kind = type(each)
        if overrides(kind):
            if kind not in map(type, found):
                bases = (n for n, other in enumerate(found) if isinstance(each, type(other)))
                found.insert(next(bases, len(found)), each)
        elif isinstance(each, tuple | list):
            _collect(each, found)
    return found


def try_handlers(
    func: Function, operands: Iterable[Any], args: tuple[Any, ...], kwargs: Keywords
) -> Any:
    """Offer a call to the innermost mode, and then to `operands`. All may give `NotImplemented`."""
    refuse_capture("it uses __torch_function__")
    overloaded = [] if STATE.disabled else _collect(operands, [])
    types = tuple(map(type, overloaded))
    if is_mode_enabled():
        mode = pop_mode()  # so that its own calls go to the modes around it
        try:
            result = mode.__torch_function__(func, types, args, dict(kwargs))
        finally:
            push_mode(mode)
        if result is not NotImplemented:
            return result
    for each in overloaded:
        result = each.__torch_function__(func, types, args, dict(kwargs))
        if result is not NotImplemented:
            return result
    return NotImplemented


def handle_torch_function(
    public_api: Function, relevant_args: Iterable[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Have a mode or one of `relevant_args` compute `public_api(*args, **kwargs)`."""
    operands = tuple(relevant_args)
    result = try_handlers(public_api, operands, args, kwargs)
    if result is NotImplemented:
        asked = [type(each).__name__ for each in (*STATE.modes[-1:], *_collect(operands, []))]
        raise TypeError(
            f"There is no implementation of {getattr(public_api, '__name__', public_api)}: "
            f"__torch_function__ returned NotImplemented for each of {asked}."
        )
    return result


def dispatch(func: Function, args: tuple[Any, ...], keywords: Keywords) -> Any:
    """The result of a call that `is_overridden`."""
    name = func.__name__
    if name in _NEVER_DISPATCHED.split():
        with DisableTorchFunction():
            return func(*args, **keywords)
    if name in TAKE_DATA:
        if is_mode_enabled():
            return handle_torch_function(func, (), *args, **keywords)
        return disabled_torch_function(func, (), args, keywords)
    if name == "__iter__":  # its items are made later, outside whatever a handler sets up
        return iter(args[0].unbind(0) if len(args[0]) else ())
    return handle_torch_function(func, (*args, *keywords.values()), *args, **keywords)


# Making functions overridable


def overridable(
    plain: F,
    module: str | None = None,
    *,
    optional_by_keyword: bool = False,
    all_by_keyword: bool = False,
) -> F:
    """The public form of `plain`, to be found in `module`.

    For the functions that PyTorch writes in Python, handlers may count on getting the optional
    arguments, or all of them, by keyword and with the defaults filled in.
    """
    policy = policy_of(plain)

    def call(*args: Any, **keywords: Any) -> Any:
        if not (MODES_IN_USE or (policy and CONTEXT.autocast_regions) or META.is_in_use):
            for each in (*args, *keywords.values()) if keywords else args:  # spares a call
                if type(each) not in PLAIN:
                    break
            else:
                return plain(*args, **keywords) if keywords else plain(*args)
        if not is_overridden(args, keywords):
            device = default_for_call(args, keywords) if META.is_in_use else None
            if device is not None:
                return with_default(device, call, args, keywords)
            if policy and CONTEXT.autocast_regions:
                return with_casts(policy, plain, args, keywords)
            return plain(*args, **keywords)
        if optional_by_keyword or all_by_keyword:
            args, keywords = _by_keyword(plain, args, keywords, all_by_keyword)
        return dispatch(call, args, keywords)

    update_wrapper(call, plain)
    call.__module__ = module or plain.__module__
    return call  # type: ignore[return-value]


_signature = cache(inspect.signature)


def _by_keyword(
    plain: Function, args: tuple[Any, ...], keywords: dict[str, Any], required_too: bool
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parameters = _signature(plain).parameters.values()
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
        return args, keywords
    bound = _signature(plain).bind(*args, **keywords)
    bound.apply_defaults()
    positional = [
        each.name
        for each in parameters
        if each.default is each.empty and each.kind != each.KEYWORD_ONLY and not required_too
    ]
    return tuple(map(bound.arguments.pop, positional)), dict(bound.arguments)


def _accessor(plain: Function, func: Function) -> Function:
    def accessor(self: Tensor, *value: Any) -> Any:
        if is_overridden((self,)):
            return handle_torch_function(func, (self,), self, *value)
        return plain(self, *value)

    return update_wrapper(accessor, plain)


def _undispatched(plain: Function) -> Function:
    """For a constructor, whose class must not be asked about an instance that is half made."""

    def construct(cls: type, *args: Any, **keywords: Any) -> Any:
        if not (is_overridden(args, keywords) or overrides(cls)):
            return plain(cls, *args, **keywords)
        with DisableTorchFunction():
            return plain(cls, *args, **keywords)

    return update_wrapper(construct, plain)


_ONCE = threading.Lock()
_ORIGINAL_ACCESSORS: list[Function] = []
"""Kept alive, since the interpreter caches a property's getter without owning it."""


def intercept_properties() -> None:
    """Have the properties of `Tensor` dispatch too, from the first subclass or mode on.

    Until then they go without the test, which would take as long as reading most of them.
    """
    if _ORIGINAL_ACCESSORS:
        return
    with _ONCE:
        if _ORIGINAL_ACCESSORS:
            return
        originals: list[Function] = []
        for name, member in list(vars(Tensor).items()):
            if isinstance(member, property) and (name[0] != "_" or name in ("_base", "_version")):
                plain = member.fget, member.fset, member.fdel
                funcs: Any = member.__get__, member.__set__, member.__delete__
                originals += filter(None, plain)
                accessors: Any = [
                    f and _accessor(f, func) for f, func in zip(plain, funcs, strict=True)
                ]
                # In place, as handlers may have `Tensor.shape.__get__` in their tables already.
                property.__init__(member, *accessors)
                setattr(Tensor, name, member)
        members = {
            "__len__": overridable(Tensor.__len__),
            "__new__": staticmethod(_undispatched(Tensor.__new__)),
            "_make_subclass": staticmethod(_undispatched(Tensor._make_subclass)),
        }
        for name, member in members.items():
            setattr(Tensor, name, member)
        _ORIGINAL_ACCESSORS.extend(originals)


# The default device of a call


class _MetaCall(devices.MetaDefault):
    """The default that a call has set, rather than the program."""


def is_on_meta() -> bool:
    """Whether the running call gives meta tensors, and so needs no random numbers."""
    return type(CONTEXT.default_devices[-1]) is _MetaCall


def default_for_call(args: Sequence[Any], keywords: Keywords) -> Any:
    """The default device that a call needs, or None if it has that already."""
    has_default = META.is_in_use and devices.get_default_device() is devices.META
    if keywords.get("device") is not None:
        wants_meta = devices.use(keywords["device"]) is devices.META
    elif not has_default and capturing():  # which takes no meta tensor in
        return None
    elif tensors := tensors_among((*args, *keywords.values())):
        wants_meta = True in [x.is_meta for x in tensors]
    else:
        wants_meta = has_default
    if wants_meta:
        return None if is_on_meta() else _MetaCall()
    return devices.CPU if has_default else None


def with_default(device: Any, function: Function, args: Sequence[Any], keywords: Keywords) -> Any:
    outer = CONTEXT.default_devices
    try:
        CONTEXT.default_devices = (*outer, device)
        return function(*args, **keywords)
    finally:
        CONTEXT.default_devices = outer
