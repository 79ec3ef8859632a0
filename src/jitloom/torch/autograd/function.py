"""Ops whose gradient the user writes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jitloom._engine.errors import GradientError
from jitloom._engine.layers.transforms import batch, is_batched, unbatch
from jitloom._engine.runtime.batched import Batched
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor.context import CONTEXT, carries_tangent
from jitloom._engine.tensor.function import CustomGradient, tensor_for
from jitloom._engine.tensor.saved import modified_in_place
from jitloom._engine.tensor.vmap import Level, level_among
from jitloom.torch._ops.creation import filled
from jitloom.torch._tensor.dtypes import REAL
from jitloom.torch._tensor.grad_mode import Mode
from jitloom.torch._tensor.subclasses import in_class_of
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd._saved_hooks import Packed

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class _PackedTensor(Packed):
    """For a second derivative it comes back with its `grad_fn`, which an output gets only then."""

    def __init__(self, x: Tensor, *, is_output: bool) -> None:
        super().__init__(x if x.is_leaf else x.detach())
        self.output = x if is_output else None
        self.nodes = [part._grad_node() for part in x._parts or (x,)]

    def restored(self) -> Tensor:
        x, output = self.unpack(), self.output
        nodes = self.nodes if output is None else [y._grad_fn for y in output._parts or (output,)]
        pairs = zip(x._parts or (x,), nodes, strict=True)
        parts = [tensor_for(Tensor, (part._storage.value, node)) for part, node in pairs]
        return Tensor._from_parts(*parts) if x._parts else parts[0]


class FunctionCtx:
    """What one call's `forward` leaves for its `backward`."""

    needs_input_grad: tuple[bool, ...] = ()
    _name = ""
    _to_save: Sequence[Any] = ()
    _saved: Sequence[tuple[Any, int]] = ()
    _packed: Sequence[_PackedTensor | None] = ()
    _for_jvp: Sequence[Any] = ()
    _is_in_jvp = False
    _dirty: Sequence[Tensor] = ()
    _constant: Sequence[Tensor] = ()
    _materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        for each in tensors:
            if each is not None and not isinstance(each, Tensor):
                raise TypeError(f"save_for_backward takes Tensors, not a {type(each).__name__}.")
        self._to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """They are the `saved_tensors` of `jvp`."""
        for each in tensors:
            if each is not None and not isinstance(each, Tensor):
                raise TypeError(f"save_for_forward takes Tensors, not a {type(each).__name__}.")
        self._for_jvp = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materializes = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._packed and not self._is_in_jvp:
            return tuple([each and each.restored() for each in self._packed])
        saved = self._for_jvp if self._is_in_jvp else self._saved
        if any(x is not None and x._version != version for x, version in saved):
            raise modified_in_place(self._name)
        return tuple(x for x, _ in saved)


class Function:
    """Define static `forward(ctx, ...)` and `backward(ctx, ...)`, and call `apply`."""

    generate_vmap_rule = False
    """`vmap` maps `forward` and `backward` themselves unless `vmap` is defined, even without it."""

    @staticmethod
    def forward(*args: Any, **keywords: Any) -> Any:
        raise NotImplementedError("An autograd.Function must define forward.")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        """If this is defined, `forward` takes no `ctx`."""
        raise NotImplementedError

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("An autograd.Function must define backward to be differentiated.")

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        """The tangents of the outputs. If this is not defined, `backward` is transposed."""
        raise NotImplementedError

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> Any:
        """Takes the whole batches, and returns the result and its `out_dims`."""
        raise NotImplementedError

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise GradientError(f"Call {type(self).__name__}.apply(...), not an instance.")

    @classmethod
    def apply(cls, *args: Any, **keywords: Any) -> Any:
        takes_ctx = cls.setup_context is Function.setup_context
        if keywords or (not takes_ctx and getattr(cls.forward, "__defaults__", None)):
            args, keywords = _by_position(cls.forward, args, keywords, takes_ctx)
        ctx = FunctionCtx()
        ctx._name = cls.__name__
        ctx.needs_input_grad = tuple([isinstance(x, Tensor) and x.requires_grad for x in args])
        level = None if cls.vmap is Function.vmap else level_among(args)
        mapped = None if level is None else _mapped(cls, level, args)
        with Mode(False):
            if mapped is not None:
                result = _each(lambda x: x.detach() if isinstance(x, Tensor) else x, mapped)
                cls.setup_context(ctx, args, result)
            elif takes_ctx:
                result = cls.forward(ctx, *args, **keywords)
            else:
                result = cls.forward(*args, **keywords)
                cls.setup_context(ctx, (*args, *keywords.values()), result)
        if not any(ctx.needs_input_grad) or not (CONTEXT.grad_enabled or _have_tangents(args)):
            return result
        outputs = result if isinstance(result, tuple) else (result,)
        attached = _Backward(cls, ctx, outputs).attach(args, outputs)
        if level is not None:  # outside vmap, the gradient is that of what `vmap` has recorded
            for x, y in zip(
                attached, mapped if isinstance(mapped, tuple) else (mapped,), strict=True
            ):
                if is_batched(level, y) and x.requires_grad and y.requires_grad:
                    x._grad_fn.whole = y._grad_fn.whole
        return tuple(attached) if isinstance(result, tuple) else attached[0]


def _each(function: Callable[[Any], Any], result: Any) -> Any:
    return tuple(map(function, result)) if isinstance(result, tuple) else function(result)


def _have_tangents(args: Sequence[Any]) -> bool:
    return carries_tangent([x._grad_node() for x in args if isinstance(x, Tensor)])


class VmapInfo(NamedTuple):
    batch_size: int
    randomness: str


def _mapped(function: type[Function], level: Level, args: Sequence[Any]) -> Any:
    """The result for each slice, by the function's own `vmap`."""
    if function.generate_vmap_rule or function.setup_context is Function.setup_context:
        raise GradientError(
            f"{function.__name__} defines vmap, so it needs setup_context, and must leave "
            "generate_vmap_rule False."
        )
    in_dims = tuple([0 if is_batched(level, x) else None for x in args])
    pairs = zip(args, in_dims, strict=True)
    wholes = [x if dim is None else unbatch(Tensor, level, x) for x, dim in pairs]
    with level.suspended():
        result, out_dims = function.vmap(VmapInfo(level.size, level.randomness), in_dims, *wholes)
    outputs = result if isinstance(result, tuple) else (result,)
    dims = out_dims if isinstance(out_dims, tuple) else (out_dims,) * len(outputs)
    slices = [
        y if dim is None else batch(Tensor, level, y, dim % y.ndim)
        for y, dim in zip(outputs, dims, strict=True)
    ]
    return tuple(slices) if isinstance(result, tuple) else slices[0]


def _by_position(
    forward: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any], takes_ctx: bool
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Gradients go by position, and `setup_context` sees the defaults too."""
    given = inspect.signature(forward).bind(*[None] * takes_ctx, *args, **keywords)
    if not takes_ctx:
        given.apply_defaults()
    return given.args[takes_ctx:], given.kwargs


def _is_among(x: Any, tensors: Sequence[Any]) -> bool:
    return any(x is each for each in tensors)


class _Backward:
    """The `backward` of one call, with its `ctx`."""

    def __init__(self, function: type[Function], ctx: FunctionCtx, outputs: Sequence[Any]) -> None:
        self.function, self.ctx = function, ctx
        self.output_types = [x._stored.type if isinstance(x, Tensor) else None for x in outputs]
        self.differentiable = [
            n
            for n, x in enumerate(outputs)
            if isinstance(x, Tensor) and not _is_among(x, ctx._constant)
        ]

    def attach(self, args: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        ctx, chosen = self.ctx, [outputs[n] for n in self.differentiable]
        # An output is saved as a detached alias, unless it is an argument that was passed through.
        aliases: list[Any] = [None] * len(chosen)

        def kept(x: Any) -> Any:
            found = [n for n, output in enumerate(chosen) if output is x]
            if not found or (_is_among(x, args) and not _is_among(x, ctx._dirty)):
                return x
            aliases[found[0]] = x.detach() if aliases[found[0]] is None else aliases[found[0]]
            return aliases[found[0]]

        saved = [(kept(x), 0 if x is None else x._version) for x in ctx._to_save]
        ctx._for_jvp = [(kept(x), 0 if x is None else x._version) for x in ctx._for_jvp]
        if CONTEXT.saved_hooks:
            ctx._packed = [
                None if x is None else _PackedTensor(x, is_output=_is_among(x, aliases))
                for x, _ in saved
            ]
            saved = []
        ctx._saved, ctx._to_save = saved, ()

        self.input_types = [x._stored.type if isinstance(x, Tensor) else None for x in args]
        who, jvp = f"{ctx._name}.backward", None if self.function.jvp is Function.jvp else self.jvp
        rule = CustomGradient(who, Tensor, args, self.backward, may_sum=True, jvp=jvp)
        results = [x.detach() if _is_among(x, ctx._constant) else x for x in outputs]
        nodes = rule.nodes(chosen, aliases)
        for n, x, value, node in zip(self.differentiable, chosen, rule.values, nodes, strict=True):
            if type(value) is Batched and value is not x._storage.value:  # it is now repeated
                results[n] = Tensor._of(value, node)
                continue
            if not _is_among(x, ctx._dirty):
                results[n] = in_class_of(x, aliasing.with_grad_fn(x, node))
                continue
            aliasing.check_writable(x)
            if x._view is None:  # it has its new elements already
                aliasing.set_grad_fn(x, node)
            else:
                aliasing.store(x, Tensor._of(x._storage.value, node))
        ctx._dirty = ctx._constant = ()
        return results

    def _materialized(self, given: list[Any], types: Sequence[Any]) -> list[Any]:
        return [
            filled(type.shape, 0, REAL[type.dtype])
            if x is None and type is not None and self.ctx._materializes
            else x
            for x, type in zip(given, types, strict=True)
        ]

    def jvp(self, tangents: list[Tensor | None]) -> list[Any]:
        ctx = self.ctx
        try:
            ctx._is_in_jvp = True
            result = self.function.jvp(ctx, *self._materialized(tangents, self.input_types))
        finally:
            ctx._is_in_jvp = False
        found, count = result if isinstance(result, tuple) else (result,), len(self.output_types)
        if len(found) != count:
            raise GradientError(f"{ctx._name}.jvp gave {len(found)} tangents, not {count}.")
        return [found[n] for n in self.differentiable]

    def backward(self, seeds: list[Tensor | None]) -> Any:
        given: list[Any] = [None] * len(self.output_types)
        for n, seed in zip(self.differentiable, seeds, strict=True):
            given[n] = seed
        given = self._materialized(given, self.output_types)
        result, count = self.function.backward(self.ctx, *given), len(self.ctx.needs_input_grad)
        if (found := len(result) if isinstance(result, tuple | list) else 1) < count:
            raise GradientError(f"{self.ctx._name}.backward gave {found} gradients, not {count}.")
        return result


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a `backward` that cannot itself be differentiated: trying raises an error."""

    class Refusal(Function):
        @staticmethod
        def forward(ctx: Any, call: Callable[[], Any], *grads: Any) -> Any:
            return call()

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            raise GradientError("A backward that is once_differentiable was differentiated.")

    @functools.wraps(backward)
    def guarded(ctx: Any, *grads: Any) -> Any:
        return Refusal.apply(lambda: backward(ctx, *grads), *grads)

    return guarded
