"""From plain functions to PyTorch's public ones, with the conventions that all of those share.

Each takes NumPy's spelling of its keywords, and complex operands where there is a rule for them.
Each is also a method if it starts with a tensor, and the top-level form takes `out=`. Each can be
taken over by `__torch_function__`, to which the function and the method are two different things.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar

from jitloom._engine.backends.meta import META
from jitloom._engine.errors import GradientError
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.tensor.mode import CONTEXT
from jitloom.torch._absent import lacks
from jitloom.torch._aliasing import has_aliases
from jitloom.torch._autocast import LISTED, with_casts, without_casts
from jitloom.torch._dispatch import (
    MODES_IN_USE,
    PLAIN,
    TAKE_DATA,
    dispatch,
    is_data_overridden,
    is_overridden,
)
from jitloom.torch._meta import default_for_call, with_default
from jitloom.torch._tensor import ComplexOperandError, Tensor

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The top level of `torch`."""
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}
"""What to call instead of a function that has met a complex operand."""

_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
_SHARED_KEYWORDS = frozenset((*_SPELLINGS, "out"))
_SCALES: dict[str, tuple[Any, ...]] = {
    "add": (3, "alpha"),
    "sub": (3, "alpha"),
    "addcmul": (4, "value"),
    "addcdiv": (4, "value"),
    "addmm": (5, "beta", "alpha"),
}
"""With this many arguments it is the old form, `x.add_(alpha, y)`, with these keywords second."""


def _public(plain: Callable[..., Any], name: str) -> Callable[..., Any]:
    must_dispatch = is_data_overridden if name in TAKE_DATA else is_overridden
    is_listed = plain.__name__ in LISTED
    starts_with_tensor = plain.__code__.co_varnames[:1] == ("input",)
    old_count, *scales = _SCALES.get(name, (-1,))

    def call(*args: Any, **keywords: Any) -> Any:
        is_doubtful = False
        for each in args:
            if type(each) not in PLAIN:  # usually none is, which spares the call
                is_doubtful = True
        if keywords:
            for each in keywords.values():
                if type(each) not in PLAIN:
                    is_doubtful = True
        if (is_doubtful or MODES_IN_USE) and must_dispatch(args, keywords):
            return dispatch(call, args, keywords)
        if keywords and not _SHARED_KEYWORDS.isdisjoint(keywords):
            out = keywords.pop("out", None)
            keywords = {_SPELLINGS.get(k, k): v for k, v in keywords.items()}
            if out is None:
                return call(*args, **keywords)
            with LOCK:
                return _into(name, out, without_casts(call, args, keywords))
        if META.is_in_use or (keywords and "device" in keywords):
            place = default_for_call(() if name in TAKE_DATA else args, keywords)
            if place is not None:
                return with_default(place, call, args, keywords)
        if starts_with_tensor and args and not isinstance(args[0], Tensor):
            if getattr(args[0], "is_sparse", False):
                return getattr(args[0], name)(*args[1:], **keywords)
            args = _number_first(name, *args)
        if scales and len(args) == old_count:
            keywords.update(zip(scales, args[1:], strict=False))
            args = args[0], *args[1 + len(scales) :]
        try:
            if is_listed and CONTEXT.autocast_regions:
                return with_casts(plain.__name__, plain, args, keywords)
            return plain(*args, **keywords) if keywords else plain(*args)
        except ComplexOperandError:
            rule = _complex_rule(plain, name)
        return rule(*args, **keywords)

    update_wrapper(call, plain)
    call.__name__, call.__qualname__, call.__module__ = name, name, "jitloom.torch"
    return call


def _complex_rule(plain: Callable[..., Any], name: str) -> Callable[..., Any]:
    if plain.__name__ not in COMPLEX_RULES:
        raise lacks(f"{name} for complex tensors") from None
    return COMPLEX_RULES[plain.__name__]


_TAKE_NUMBERS = frozenset(
    (
        "add",
        "sub",
        "subtract",
        "mul",
        "multiply",
        "div",
        "divide",
        "true_divide",
        "floor_divide",
        "pow",
        "float_power",
        "remainder",
        "xlogy",
        "bucketize",
    )
)


def _number_first(name: str, first: Any, *others: Any) -> tuple[Any, ...]:
    if name not in _TAKE_NUMBERS:
        raise TypeError(f"{name} takes a Tensor, but got a {type(first).__name__}.")
    if not others or isinstance(others[0], Tensor):
        return first, *others
    return FUNCTIONS["tensor"](first), *others


def _into(name: str, out: Any, result: Any) -> Any:
    if isinstance(result, tuple):
        return type(result)([_into(name, *pair) for pair in zip(out, result, strict=True)])
    if CONTEXT.grad_enabled and (result.requires_grad or out.requires_grad):
        raise GradientError(f"{name} cannot be differentiated when it is given out=.")
    if out.shape != result.shape and has_aliases((out._parts or (out,))[0]):
        out.resize_(result.shape)
    elif out.shape != result.shape:
        out.data = out.new_empty(result.shape)
    return out._write(result)


def _in_place(public: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    is_listed = public.__wrapped__.__name__ in LISTED  # type: ignore[attr-defined]

    def call(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
        if is_overridden((input, *args), keywords):
            return dispatch(call, (input, *args), keywords)  # type: ignore[no-any-return]
        with LOCK:  # or another thread's write between the two would be lost
            if is_listed and CONTEXT.autocast_regions:
                return input._write(without_casts(public, (input, *args), keywords))
            return input._write(public(input, *args, **keywords))

    call.__name__ = call.__qualname__ = name
    return call


def _forms(plain: Callable[..., Any], name: str, in_place: bool) -> dict[str, Callable[..., Any]]:
    forms = {name: _public(plain, name)}
    if in_place:
        forms[f"{name}_"] = _in_place(forms[name], f"{name}_")
    return forms


def _publisher(*, is_function: bool, is_method: bool) -> Callable[..., Callable[[F], F]]:
    def publish(*aliases: str, in_place: bool = False) -> Callable[[F], F]:
        """Publish under the function's name and `aliases`; `in_place` adds each with a `_`."""

        def register(plain: F) -> F:
            for name in (plain.__name__, *aliases):
                if is_function:
                    FUNCTIONS.update(_forms(plain, name, in_place))
                if is_method:
                    for spelling, form in _forms(plain, name, in_place).items():
                        form.__qualname__ = f"Tensor.{spelling}"
                        setattr(Tensor, spelling, form)
            return plain

        return register

    return publish


operation = _publisher(is_function=True, is_method=True)
function = _publisher(is_function=True, is_method=False)
method = _publisher(is_function=False, is_method=True)


def with_conventions(plain: F) -> F:
    """For a function of a subpackage, which takes NumPy's keywords and `out=` as well."""
    public: Any = _public(plain, plain.__name__)
    public.__module__ = plain.__module__
    return public  # type: ignore[no-any-return]


def named(name: str, plain: F) -> F:
    """For a function that was made by another."""
    plain.__name__ = plain.__qualname__ = name
    return plain


def attribute(name: str, getter: Callable[[Tensor], Any]) -> None:
    def get(input: Tensor) -> Any:
        try:
            return getter(input)
        except ComplexOperandError:
            rule = _complex_rule(getter, name)
        return rule(input)

    get.__name__, get.__qualname__, get.__module__ = name, f"Tensor.{name}", "jitloom.torch"
    setattr(Tensor, name, property(get, doc=getter.__doc__))
