"""The op registry: one decorated definition gives all of an op's public forms.

    @operation("alias", in_place=True, autocast=CUDA_FP32)
    def name(input: Tensor, ...) -> Tensor: ...

gives `torch.name`, `Tensor.name`, `name_` and the same for the alias. Each form takes NumPy's
spelling of keywords and `out=`, dispatches to `__torch_function__` (to which a function and a
method are different objects), and applies the op's autocast policy and complex rule. The decorator
returns the plain function, so ops call one another without those costs.

Type checkers read the stubs that `scripts/torch_stubs.py` generates from this registry.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypedDict, Unpack

from jitloom._engine.backends.base import LOCK, META
from jitloom._engine.errors import DTypeError, GradientError, JitloomError
from jitloom._engine.tensor import layout
from jitloom._engine.tensor.aliasing import ComplexOperandError, check_no_overlap, has_aliases
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._ops.autocast import (
    F,
    Function,
    Policy,
    policy_of,
    tensors_among,
    with_casts,
    without_casts,
)
from jitloom.torch._ops.dispatch import (
    MODES_IN_USE,
    PLAIN,
    TAKE_DATA,
    default_for_call,
    dispatch,
    is_data_overridden,
    is_overridden,
    with_default,
)
from jitloom.torch._tensor.recording import Op
from jitloom.torch._tensor.tensor import Tensor

FUNCTIONS: dict[str, Function] = {}
"""The top level of `torch`."""
MEMBERS: dict[str, Any] = {}
"""The methods and properties that `Tensor` has been given."""
COMPLEX_RULES: dict[str, Function] = {}
"""By an op's name, what to call instead when it meets a complex operand."""

_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
_SHARED_KEYWORDS = frozenset((*_SPELLINGS, "out"))


class Options(TypedDict, total=False):
    """What an op may declare. Each becomes an attribute of its plain function."""

    autocast: Policy | None
    linear: bool
    """It is linear in its first operand, so a complex operand's parts go through it separately."""
    pointwise: Op | None
    """Without its keywords it is just this op of two operands, which its operators record."""
    takes_number: bool
    """Its `input` may be a Python number."""
    scales: tuple[str, ...]
    """Keywords that the deprecated overload takes right after `input`: `x.add_(alpha, y)`."""
    exact_out: bool
    """Its `out=` must have the result's dtype."""
    separate_out: bool
    """Its `out=` must share no memory with an operand."""


def _wrap(plain: Function, name: str) -> Function:
    must_dispatch = is_data_overridden if name in TAKE_DATA else is_overridden
    policy, scales = policy_of(plain), getattr(plain, "scales", ())
    starts_with_tensor = plain.__code__.co_varnames[:1] == ("input",)

    def call(*args: Any, **keywords: Any) -> Any:
        may_dispatch = False
        for each in args:
            if type(each) not in PLAIN:  # usually none is, which spares the call
                may_dispatch = True
        if keywords:
            for each in keywords.values():
                if type(each) not in PLAIN:
                    may_dispatch = True
        if (may_dispatch or MODES_IN_USE) and must_dispatch(args, keywords):
            return dispatch(call, args, keywords)
        if keywords and not _SHARED_KEYWORDS.isdisjoint(keywords):
            out = keywords.pop("out", None)
            keywords = {_SPELLINGS.get(k, k): v for k, v in keywords.items()}
            if out is None:
                return call(*args, **keywords)
            with LOCK:
                result = without_casts(call, args, keywords)
                if getattr(plain, "separate_out", False):
                    _check_separate(name, out, result, (*args, *keywords.values()))
                return _write_out(name, out, result, getattr(plain, "exact_out", False))
        if META.is_in_use or (keywords and keywords.get("device") is not None):
            device = default_for_call(() if name in TAKE_DATA else args, keywords)
            if device is not None:
                return with_default(device, call, args, keywords)
        if starts_with_tensor and args and not isinstance(args[0], Tensor):
            if hasattr(args[0], "_nnz"):  # a sparse tensor
                return getattr(args[0], name)(*args[1:], **keywords)
            args = _number_first(plain, name, *args)
        if scales and len(args) == plain.__code__.co_argcount + len(scales):
            keywords.update(zip(scales, args[1:], strict=False))
            args = args[0], *args[1 + len(scales) :]
        try:
            if policy and CONTEXT.autocast_regions:
                return with_casts(policy, plain, args, keywords)
            return plain(*args, **keywords) if keywords else plain(*args)
        except ComplexOperandError:
            rule = _complex_rule(plain, name)
        return without_casts(rule, args, keywords)  # autocast leaves complex tensors alone

    update_wrapper(call, plain)
    call.__name__, call.__qualname__, call.__module__ = name, name, "jitloom.torch"
    return call


def _complex_rule(plain: Function, name: str) -> Function:
    if getattr(plain, "linear", False):
        return partial(COMPLEX_RULES["linear"], FUNCTIONS.get(name) or MEMBERS[name])
    if plain.__name__ not in COMPLEX_RULES:
        raise unsupported(f"{name} for complex tensors") from None
    return COMPLEX_RULES[plain.__name__]


def _number_first(plain: Function, name: str, first: Any, *others: Any) -> Any:
    if not getattr(plain, "takes_number", False):
        raise TypeError(f"{name} takes a Tensor, but got a {type(first).__name__}.")
    if not others or isinstance(others[0], Tensor):
        return first, *others
    return FUNCTIONS["tensor"](first), *others


def _is_known_to_overwrite(out: Tensor, result: Tensor, operand: Tensor) -> bool:
    """Once `out` has the result's shape. As in PyTorch, gaps get the benefit of the doubt."""
    if out is operand or out._bases()[0]._storage is not operand._bases()[0]._storage:
        return out is operand
    written, read = out._strided(), operand._strided()
    is_dense = out.shape != result.shape or layout.is_compact(*written[:2])
    if not (is_dense and layout.is_compact(*read[:2])):
        return False
    end = min(written.offset + result.numel(), read.offset + operand.numel())
    return max(written.offset, read.offset) < end


def _check_separate(name: str, out: Any, result: Any, operands: tuple[Any, ...]) -> None:
    pairs = zip(out, result, strict=True) if isinstance(result, tuple) else [(out, result)]
    if any(_is_known_to_overwrite(*pair, x) for pair in pairs for x in tensors_among(operands)):
        raise JitloomError(
            f"{name} cannot take an out= that shares memory with an operand.",
            hint="Pass a clone() of the operand.",
        )


def _write_out(name: str, out: Any, result: Any, is_exact: bool) -> Any:
    if isinstance(result, tuple):
        pairs = list(zip(out, result, strict=True))
        for pair in pairs:  # so that a refusal leaves all of them as they were
            _check_out(name, *pair, is_exact)
        return type(result)([_resized_out(*pair)._write(pair[1]) for pair in pairs])
    _check_out(name, out, result, is_exact)
    return _resized_out(out, result)._write(result)


def _check_out(name: str, out: Tensor, result: Tensor, is_exact: bool) -> None:
    check_no_overlap(out)
    if is_exact and out.dtype is not result.dtype:
        raise DTypeError(f"{name} needs an out= of {result.dtype}, but got {out.dtype}.")
    if CONTEXT.grad_enabled and (result.requires_grad or out.requires_grad):
        raise GradientError(f"{name} cannot be differentiated when it is given out=.")


def _resized_out(out: Tensor, result: Tensor) -> Tensor:
    if out.shape != result.shape and has_aliases((out._parts or (out,))[0]):
        out.resize_(result.shape)
    elif out.shape != result.shape:
        out.data = out.new_empty(result.shape)
    return out


def _in_place(public: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    policy = policy_of(public)

    def call(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
        if is_overridden((input, *args), keywords):
            return dispatch(call, (input, *args), keywords)  # type: ignore[no-any-return]
        with LOCK:  # or another thread's write between the two would be lost
            if policy and CONTEXT.autocast_regions:
                return input._write(without_casts(public, (input, *args), keywords))
            return input._write(public(input, *args, **keywords))

    vars(call)["out_of_place"] = public
    return named(name, call)


def add_member(name: str, member: Any) -> None:
    MEMBERS[name] = member
    setattr(Tensor, name, member)


def _forms(plain: Function, name: str, in_place: bool) -> dict[str, Function]:
    forms = {name: _wrap(plain, name)}
    if in_place:
        forms[f"{name}_"] = _in_place(forms[name], f"{name}_")
    return forms


class _Registrar:
    def __init__(self, *, is_function: bool, is_method: bool) -> None:
        self.is_function, self.is_method = is_function, is_method

    def __call__(
        self, *aliases: str, name: str = "", in_place: bool = False, **options: Unpack[Options]
    ) -> Callable[[F], F]:
        """Register under `name`, or else the function's own, and `aliases`.

        `in_place` adds each of them with a trailing underscore.
        """

        def register(plain: F) -> F:
            vars(named(name, plain) if name else plain).update(options)
            for each in (plain.__name__, *aliases):
                if self.is_function:
                    FUNCTIONS.update(_forms(plain, each, in_place))
                if self.is_method:
                    for spelling, form in _forms(plain, each, in_place).items():
                        form.__qualname__ = f"Tensor.{spelling}"
                        add_member(spelling, form)
            return plain

        return register


operation = _Registrar(is_function=True, is_method=True)
function = _Registrar(is_function=True, is_method=False)
method = _Registrar(is_function=False, is_method=True)


def dispatched(plain: F) -> F:
    """The function that is registered for `plain`: for calls that need its policy and rules."""
    return FUNCTIONS[plain.__name__]  # type: ignore[return-value]


def public(**options: Unpack[Options]) -> Callable[[F], F]:
    """For a function of a submodule such as `linalg`. It returns the public form itself."""

    def wrap(plain: F) -> Any:
        vars(plain).update(options)
        form = _wrap(plain, plain.__name__)
        form.__module__ = plain.__module__
        return form

    return wrap


def named(name: str, plain: F) -> F:
    """For a function that a factory has made."""
    plain.__name__ = plain.__qualname__ = name
    return plain


def attribute(
    name: str, getter: Callable[[Tensor], Any], setter: Callable[[Tensor, Any], None] | None = None
) -> None:
    """Register a property."""

    def get(input: Tensor) -> Any:
        try:
            return getter(input)
        except ComplexOperandError:
            rule = _complex_rule(getter, name)
        return rule(input)

    get.__name__, get.__qualname__, get.__module__ = name, f"Tensor.{name}", "jitloom.torch"
    get.__annotations__["return"] = getter.__annotations__.get("return", "Any")
    add_member(name, property(get, setter, doc=getter.__doc__))
