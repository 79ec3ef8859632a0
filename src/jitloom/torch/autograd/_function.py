"""Ops whose gradient the user writes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jitloom._engine.errors import GradientError, ShapeError
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ops.shapes import summed_to
from jitloom._engine.tensor.handle import apply
from jitloom._engine.tensor.mode import CONTEXT
from jitloom._engine.tensor.records import STOPPED, GradNode, Tracked, output_nodes
from jitloom._engine.tensor.rules import tensor_for
from jitloom.torch import _aliasing, _mutation
from jitloom.torch._creation import filled
from jitloom.torch._dtypes import REAL
from jitloom.torch._grad_modes import Mode
from jitloom.torch._subclasses import in_class_of
from jitloom.torch._tensor import Tensor
from jitloom.torch.autograd._saved import modified_in_place


class FunctionCtx:
    """What one call's `forward` leaves for its `backward`."""

    needs_input_grad: tuple[bool, ...] = ()
    _name = ""
    _to_save: Sequence[Any] = ()
    _saved: Sequence[tuple[Any, int]] = ()
    _dirty: Sequence[Tensor] = ()
    _constant: Sequence[Tensor] = ()
    _materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        for each in tensors:
            if each is not None and not isinstance(each, Tensor):
                raise TypeError(f"save_for_backward takes Tensors, not a {type(each).__name__}.")
        self._to_save = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materializes = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if any(x is not None and x._version != version for x, version in self._saved):
            raise modified_in_place(self._name)
        return tuple(x for x, _ in self._saved)


class Function:
    """Define static `forward(ctx, ...)` and `backward(ctx, ...)`, and call `apply`."""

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

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        raise GradientError(f"Call {type(self).__name__}.apply(...), not an instance.")

    @classmethod
    def apply(cls, *args: Any, **keywords: Any) -> Any:
        takes_ctx = cls.setup_context is Function.setup_context
        if keywords or (not takes_ctx and getattr(cls.forward, "__defaults__", None)):
            args, keywords = _by_position(cls.forward, args, keywords, takes_ctx)
        ctx = FunctionCtx()
        ctx._name = cls.__name__
        parents = [x._grad_node() if isinstance(x, Tensor) else STOPPED for x in args]
        ctx.needs_input_grad = tuple(not parent.stopped for parent in parents)
        with Mode(False):
            if takes_ctx:
                result = cls.forward(ctx, *args, **keywords)
            else:
                result = cls.forward(*args, **keywords)
                cls.setup_context(ctx, (*args, *keywords.values()), result)
        if not CONTEXT.grad_enabled or not any(ctx.needs_input_grad):
            return result
        outputs = result if isinstance(result, tuple) else (result,)
        attached = _Step(cls, ctx, args, outputs).attach(parents, outputs)
        return tuple(attached) if isinstance(result, tuple) else attached[0]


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


class _Step:
    """The rule of one call. It holds no output's record, which would be a reference cycle."""

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        args: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        self.function, self.ctx, self.name = function, ctx, function.__name__
        self.input_types, self.output_types = (
            [x._tracked()[0].type if isinstance(x, Tensor) else None for x in each]
            for each in (args, outputs)
        )
        self.differentiable = [
            n
            for n, x in enumerate(outputs)
            if isinstance(x, Tensor) and not _is_among(x, ctx._constant)
        ]
        self.saved_outputs: list[tuple[Tensor, int]] = []
        ctx._saved = [
            (self._kept(x, args, outputs), 0 if x is None else x._version) for x in ctx._to_save
        ]
        ctx._to_save = ()

    def _kept(self, x: Any, args: Sequence[Any], outputs: Sequence[Any]) -> Any:
        if _is_among(x, args) and not _is_among(x, self.ctx._dirty):
            return x
        for position, n in enumerate(self.differentiable):
            if outputs[n] is x:
                self.saved_outputs.append((x.detach(), position))
                return self.saved_outputs[-1][0]
        return x

    def attach(self, parents: list[GradNode], outputs: Sequence[Any]) -> list[Any]:
        self.parents = parents
        self.values = [outputs[n]._storage.value for n in self.differentiable]
        results = list(outputs)
        for n, record in zip(self.differentiable, self._records(), strict=True):
            x = outputs[n]
            if _is_among(x, self.ctx._dirty):
                _mutation.check_writable(x)
                if x._view is None:  # it has its new elements already
                    _aliasing.set_grad_fn(x, record)
                else:
                    _mutation.store(x, Tensor._of(x._storage.value, record))
            else:
                results[n] = in_class_of(x, _aliasing.with_grad_fn(x, record))
        for n, x in enumerate(outputs):
            if _is_among(x, self.ctx._constant):
                results[n] = x.detach()
        self.ctx._dirty = self.ctx._constant = ()
        return results

    def _records(self) -> list[GradNode]:
        return output_nodes(GradNode(self, self.parents, (), self.values)) if self.values else []

    def __call__(self, seeds: list[Tracked | None]) -> list[Tracked | None]:
        given: list[Any] = [None] * len(self.output_types)
        for n, seed in zip(self.differentiable, seeds, strict=True):
            given[n] = seed and tensor_for(Tensor, seed)
        for n, type in enumerate(self.output_types if self.ctx._materializes else ()):
            if given[n] is None and type is not None:
                given[n] = filled(type.shape, 0, REAL[type.dtype])
        result, count = self._run_backward(given), len(self.parents)
        grads = result if isinstance(result, tuple | list) else (result,)
        if len(grads) < count or any(each is not None for each in grads[count:]):
            raise GradientError(f"{self.name}.backward gave {len(grads)} gradients, not {count}.")
        return [self._fitted(n, grads[n], self.input_types[n]) for n in range(count)]

    def _run_backward(self, grads: list[Any]) -> Any:
        """For a second derivative, the saved outputs have their history while it runs."""
        try:
            if CONTEXT.grad_enabled and self.saved_outputs:
                records = self._records()
                for saved, position in self.saved_outputs:
                    saved._grad_fn = records[position]
            return self.function.backward(self.ctx, *grads)
        finally:
            for saved, _ in self.saved_outputs:
                saved._grad_fn = STOPPED

    def _fitted(self, number: int, grad: Any, wanted: ArrayType | None) -> Tracked | None:
        what = f"The gradient that {self.name}.backward gave for argument {number}"
        if grad is not None and wanted is None:
            raise GradientError(f"{what} must be None, since that is not a Tensor.")
        if grad is None or wanted is None or self.parents[number].stopped:
            return None
        if not isinstance(grad, Tensor):
            raise TypeError(f"{what} must be a Tensor or None, not a {type(grad).__name__}.")
        pairs = zip(reversed(wanted.shape), reversed(grad.shape), strict=False)
        if grad.ndim < len(wanted.shape) or any(own not in (1, given) for own, given in pairs):
            raise ShapeError(f"{what} has shape {list(grad.shape)}, not {list(wanted.shape)}.")
        settings = ("shape", wanted.shape), ("dtype", wanted.dtype)
        fitted: Tensor = apply(Tensor, summed_to, (grad,), settings)
        return fitted._tracked()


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
