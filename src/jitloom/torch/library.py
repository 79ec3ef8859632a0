"""Ops that a library defines in Python and then calls through `torch.ops`."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

from jitloom._capture.python_calls import can_record_python_calls, record_python_call
from jitloom._engine.errors import GradientError
from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._compat.absent import absent_name, publish_module, unsupported
from jitloom.torch._ops.autocast import Function as Kernel
from jitloom.torch._ops.autocast import setting, tensors_among
from jitloom.torch.autograd import Function
from jitloom.torch.ops import DEFINED

_IMPLICIT, _EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
_KEYS = {"cpu": "CPU", "cuda": "CUDA", "meta": "Meta", "default": _EXPLICIT}
"""The dispatch key of each type of device."""


class CustomOpDef:
    """An op's kernels, by dispatch key. It is recorded as the ops that the chosen kernel calls.

    An implicit composite has their gradient. Any other kernel has only the one that is registered.
    """

    def __init__(self, name: str, signature: inspect.Signature) -> None:
        self.default, self._name, self._signature = self, name, signature
        self._kernels: dict[str, Kernel] = {}
        self._backward: Kernel | None = None
        self._setup_context: Kernel | None = None
        self._is_builtin = False
        self._is_functional = False
        """Whether it is known to write to no argument."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        given = self._signature.bind(*args, **keywords)
        given.apply_defaults()
        kinds = {x.device.type for x in tensors_among(list(given.arguments.values()))}
        kind = next((each for each in ("meta", "cuda") if each in kinds), "cpu")
        key, kernels = _KEYS[kind], self._kernels
        if CONTEXT.autocast_regions and f"Autocast{key}" in kernels and setting(kind)[0]:
            return kernels[f"Autocast{key}"](*given.args, **given.kwargs)
        order = f"Autograd{key}", "Autograd", key, _EXPLICIT, _IMPLICIT
        if not CONTEXT.grad_enabled:  # as inside the Function that an Autograd kernel applies
            order = *order[2:], *order[:2]
        chosen = next((each for each in order if each in kernels), None)
        if chosen is None:
            raise unsupported(f"a kernel of torch.ops.{self._name.replace('::', '.')} for {key}")
        if chosen.startswith("Autograd") or (chosen == _IMPLICIT and self._backward is None):
            return kernels[chosen](*given.args, **given.kwargs)
        if not (CONTEXT.grad_enabled or CONTEXT.duals or CONTEXT.maps):
            if self._is_functional and "Meta" in kernels and can_record_python_calls():
                like = kernels["Meta"](*given.args, **given.kwargs)
                args = chosen, given.args, list(given.kwargs.items())
                return record_python_call(self, "_call_kernel", args, like)
            return kernels[chosen](*given.args, **given.kwargs)
        refuse_capture(f"it calls the custom op {self._name} in grad mode")
        return self._function(kernels[chosen], given.kwargs).apply(*given.args)

    def __repr__(self) -> str:
        return f"torch.ops.{self._name.replace('::', '.')}"

    def _call_kernel(self, key: str, args: Sequence[Any], keywords: Any) -> Any:
        return self._kernels[key](*args, **dict(keywords))

    def _function(self, kernel: Kernel, keywords: dict[str, Any]) -> Any:
        """The `autograd.Function` of one call's positional arguments."""

        def forward(ctx: Any, *args: Any) -> Any:
            output = kernel(*args, **keywords)
            if self._setup_context is not None and keywords:
                self._setup_context(ctx, inputs=args, keyword_only_inputs=keywords, output=output)
            elif self._setup_context is not None:
                self._setup_context(ctx, args, output)
            return output

        def backward(ctx: Any, *grads: Any) -> Any:
            if self._backward is None:
                raise GradientError(f"{self._name} has no gradient.", hint="Use register_autograd.")
            return self._backward(ctx, *grads)

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(self._name, (Function,), members)

    def __getattr__(self, overload: str) -> Any:
        name = f"{vars(self).get('_name')}.{overload}"
        if name not in DEFINED:
            raise absent_name(f"torch.ops.{name.replace('::', '.')}")
        return DEFINED[name]

    def register_kernel(
        self, device_types: str | Sequence[str] | None, fn: Kernel | None = None, /
    ) -> Any:
        """For these types of device or dispatch keys; None means any device."""
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        for each in (
            [device_types] if isinstance(device_types, str) else device_types or ["default"]
        ):
            self._kernels[_KEYS.get(each, each)] = fn
        return fn

    def register_fake(self, fn: Kernel) -> Kernel:
        """For meta tensors, and for a capture, whose replays then call the kernel in Python."""
        self._kernels["Meta"] = fn
        return fn

    def register_autograd(self, backward: Kernel, *, setup_context: Kernel | None = None) -> None:
        if not self._is_builtin:  # whose library's rule would call more of the missing binary
            self._backward, self._setup_context = backward, setup_context


def _define(name: str, signature: inspect.Signature) -> CustomOpDef:
    if name.count("::") != 1:
        raise ValueError(f'An op\'s name is "namespace::name", but got {name!r}.')
    op = CustomOpDef(name, signature)
    packet, _, overload = name.partition(".")
    if overload:  # until the plain name is defined, it stands for its first overload
        DEFINED.setdefault(packet, op)
    DEFINED[name] = op
    return op


def _signature_of(schema: str) -> inspect.Signature:
    """The names and defaults in "(Tensor x, int[] size=[1, 1], *, float alpha=1) -> Tensor"."""
    found = re.fullmatch(r"\s*\((.*)\)\s*->.*", schema, re.DOTALL)
    if found is None:
        raise ValueError(f'A schema looks like "(Tensor x) -> Tensor", but got {schema!r}.')
    parameters, kind = [], inspect.Parameter.POSITIONAL_OR_KEYWORD
    for each in filter(None, map(str.strip, re.split(r",(?![^\[(]*[\])])", found[1]))):
        declared, has_default, text = each.partition("=")
        if declared == "*":
            kind = inspect.Parameter.KEYWORD_ONLY  # type: ignore[assignment]
        else:
            default = ast.literal_eval(text.strip()) if has_default else inspect.Parameter.empty
            parameters.append(inspect.Parameter(declared.split()[-1], kind, default=default))
    return inspect.Signature(parameters)


def _found(op: str | CustomOpDef) -> CustomOpDef:
    if isinstance(op, str) and op not in DEFINED:
        raise RuntimeError(f"The op {op!r} has not been defined.")
    found: CustomOpDef = DEFINED[op] if isinstance(op, str) else op
    return found


def _define_builtin(name: str, kernel: Kernel | None) -> None:
    """An op of a binary that cannot load. Without a kernel, calling it raises."""
    op = _define(name, inspect.signature(kernel or (lambda *args: None)))
    op._is_builtin = True
    if kernel is not None:
        op.register_kernel(_IMPLICIT, kernel)


class Library:
    """Defines the ops of the namespace `ns`, or gives them kernels."""

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        if kind not in ("DEF", "IMPL", "FRAGMENT"):
            raise ValueError(f"A Library's kind is DEF, IMPL or FRAGMENT, but got {kind!r}.")
        self.ns, self.kind, self.dispatch_key = ns, kind, dispatch_key

    def _qualified(self, name: str) -> str:
        return name if "::" in name else f"{self.ns}::{name}"

    def define(self, schema: str, alias_analysis: str = "", *, tags: Any = ()) -> str:
        """Recording the op infers what `alias_analysis` and `tags` declare."""
        name, opening, rest = schema.partition("(")
        define(self._qualified(name.strip()), opening + rest)
        return name.strip()

    def impl(self, op_name: str | CustomOpDef, fn: Kernel, dispatch_key: str = "") -> None:
        op = _found(self._qualified(op_name) if isinstance(op_name, str) else op_name)
        op.register_kernel(dispatch_key or self.dispatch_key or _IMPLICIT, fn)


def define(qualname: str, schema: str, *, lib: Library | None = None, tags: Any = ()) -> None:
    """An op lasts as long as the process, whichever `lib` it belongs to."""
    _define(qualname, _signature_of(schema))._is_functional = "!" not in schema


def impl(
    qualname: str | Library, types: Any, func: Any = None, *, lib: Library | None = None
) -> Any:
    """Also in its older form, `@impl(library, name, dispatch_key)`."""
    if not isinstance(qualname, Library):
        return _found(qualname).register_kernel(types, func)

    def register(kernel: Kernel) -> Kernel:
        qualname.impl(types, kernel, func or "")
        return kernel

    return register


def custom_op(
    name: str,
    fn: Kernel | None = None,
    /,
    *,
    mutates_args: Any,
    device_types: str | Sequence[str] | None = None,
    schema: str | None = None,
    tags: Any = None,
) -> Any:
    """Define "namespace::name". Recording the op infers what the other keywords declare."""

    def register(kernel: Kernel) -> CustomOpDef:
        op = _define(name, inspect.signature(kernel))
        op._is_functional = not mutates_args
        op.register_kernel(device_types, kernel)
        functools.update_wrapper(op, kernel)
        return op

    return register if fn is None else register(fn)


def register_kernel(
    op: str | CustomOpDef,
    device_types: str | Sequence[str] | None,
    func: Kernel | None = None,
    /,
    *,
    lib: Library | None = None,
) -> Any:
    return _found(op).register_kernel(device_types, func)


def register_fake(
    op: str | CustomOpDef, func: Kernel | None = None, /, *, lib: Library | None = None
) -> Any:
    return _found(op).register_fake if func is None else _found(op).register_fake(func)


def register_autograd(
    op: str | CustomOpDef,
    backward: Kernel,
    /,
    *,
    setup_context: Kernel | None = None,
    lib: Library | None = None,
) -> None:
    _found(op).register_autograd(backward, setup_context=setup_context)


publish_module(globals())
