"""Calling a module that has hooks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jitloom import torch
from jitloom._engine.ops import convolution, normalization, products
from jitloom._engine.tensor.records import STOPPED, GradNode
from jitloom.torch._hook_tables import RemovableHandle, add_hook
from jitloom.torch._tensor import Tensor
from jitloom.torch.autograd import Function

if TYPE_CHECKING:
    from jitloom.torch.nn.modules.module import Module


class Hooked:
    """The tables of hooks, under PyTorch's names, which libraries read and clear."""

    _is_full_backward_hook: bool | None = None

    def __init__(self) -> None:
        self._forward_pre_hooks: OrderedDict[int, Any] = OrderedDict()
        self._forward_hooks: OrderedDict[int, Any] = OrderedDict()
        self._backward_pre_hooks: OrderedDict[int, Any] = OrderedDict()
        self._backward_hooks: OrderedDict[int, Any] = OrderedDict()
        self._forward_pre_hooks_with_kwargs: dict[int, bool] = {}
        self._forward_hooks_with_kwargs: dict[int, bool] = {}
        self._forward_hooks_always_called: dict[int, bool] = {}

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return other arguments."""
        marks = [self._forward_pre_hooks_with_kwargs] if with_kwargs else []
        return add_hook(self._forward_pre_hooks, hook, prepend, marks)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """`hook(module, args, output)` may return another output."""
        marks = [self._forward_hooks_with_kwargs] if with_kwargs else []
        marks += [self._forward_hooks_always_called] if always_call else []
        return add_hook(self._forward_hooks, hook, prepend, marks)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """`hook(module, grad_output)` may return other gradients."""
        return add_hook(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return another `grad_input`."""
        return self._add_backward_hook(hook, prepend, is_full=True)

    def register_backward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """The older kind, whose `grad_input` is that of the module's last op."""
        return self._add_backward_hook(hook, False, is_full=False)

    def _add_backward_hook(self, hook: Any, prepend: bool, *, is_full: bool) -> RemovableHandle:
        if self._backward_hooks and self._is_full_backward_hook not in (None, is_full):
            raise RuntimeError("A module cannot have both full backward hooks and the older kind.")
        self._is_full_backward_hook = is_full
        return add_hook(self._backward_hooks, hook, prepend)


EVERY_MODULE = Hooked()


def call_with_hooks(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    owners = EVERY_MODULE, module
    waiting = [(owner, *entry) for owner in owners for entry in owner._forward_hooks.items()]
    output = None

    def after(owner: Hooked, number: int, hook: Callable[..., Any]) -> Any:
        inputs = (args, kwargs) if number in owner._forward_hooks_with_kwargs else (args,)
        replacement = hook(module, *inputs, output)
        return output if replacement is None else replacement

    try:
        for owner in owners:
            for number, hook in list(owner._forward_pre_hooks.items()):
                if number in owner._forward_pre_hooks_with_kwargs:
                    args, kwargs = hook(module, args, kwargs) or (args, kwargs)
                elif (changed := hook(module, args)) is not None:
                    args = changed if isinstance(changed, tuple) else (changed,)
        backward = _BackwardHooks(module)
        args = backward.watch_inputs(args)
        output = module.forward(*args, **kwargs)
        while waiting:
            output = after(*waiting.pop(0))
    except Exception:
        for owner, number, hook in waiting:
            if number in owner._forward_hooks_always_called:
                after(owner, number, hook)
        raise
    return backward.watch_output(output)


class _Tap(Function):
    """Passes tensors on, and their gradients back through a callback."""

    @staticmethod
    def forward(ctx: Any, callback: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, *ctx.callback(grads)


def _tapped(items: Sequence[Any], callback: Callable[[Any], Any]) -> tuple[Any, ...] | None:
    """`callback` maps a gradient or None for each item to the same. None if no item needs one."""
    places = [n for n, x in enumerate(items) if isinstance(x, Tensor) and x.requires_grad]
    if not places:
        return None
    count = len(items)

    def spread(grads: Sequence[Tensor]) -> list[Any]:
        by_place = dict(zip(places, grads, strict=True))
        changed = callback(tuple([by_place.get(n) for n in range(count)]))
        if len(changed) != count:
            raise RuntimeError(f"A backward hook returned {len(changed)} gradients, not {count}.")
        return [changed[n] for n in places]

    tapped = dict(zip(places, _Tap.apply(spread, *[items[n] for n in places]), strict=True))
    return tuple(tapped.get(n, item) for n, item in enumerate(items))


class _KnownGradients(Sequence[Any]):
    """The `grad_input` of an older hook, where PyTorch's has entries that depend on its own ops."""

    def __init__(self, leading: tuple[Any, ...]) -> None:
        self._leading = leading

    def __getitem__(self, position: Any) -> Any:
        if position not in range(len(self._leading)):
            raise _unknown_gradients()
        return self._leading[position]

    def __len__(self) -> int:
        raise _unknown_gradients()


def _unknown_gradients() -> NotImplementedError:
    return NotImplementedError(
        "This grad_input would be that of the last of PyTorch's own ops in the module, which "
        "jitloom does not record. Use register_full_backward_hook."
    )


_INPUT_FIRST = (
    convolution.convolution,
    convolution.transposed_convolution,
    normalization.layer_norm,
    normalization.group_norm,
    normalization.batch_norm_training,
    normalization.batch_norm_inference,
)
"""PyTorch has each of these as one op too, whose first operand is the input."""


def _as_last_op_sees(own: list[GradNode], output: Any) -> Callable[[tuple[Any, ...]], Any]:
    """From the gradients of a module's inputs, whose histories are `own`, to its last op's."""
    record = output._grad_node() if isinstance(output, Tensor) else STOPPED
    record = record.parents[0] if isinstance(record.step, int) else record
    tracked = [each for each in record.parents if not each.stopped]
    op = getattr(record.step, "op", None)
    if op in _INPUT_FIRST and own[:1] == [x for x in record.parents[:1] if not x.stopped]:
        return lambda grads: _KnownGradients(grads[:1])
    if op not in (None, products.linear) and tracked == own:
        return tuple
    return lambda grads: _KnownGradients(())


class _BackwardHooks:
    """The backward hooks of one call."""

    def __init__(self, module: Module) -> None:
        owners = (EVERY_MODULE, module) if torch.is_grad_enabled() else ()
        self._module = module
        self._before = [hook for owner in owners for hook in owner._backward_pre_hooks.values()]
        self._after = [
            (hook, owner._is_full_backward_hook is False)
            for owner in owners
            for hook in owner._backward_hooks.values()
        ]
        self._inputs: list[tuple[Any, Any]] = []
        """Each argument, and the copy that the module got."""
        self._histories: list[GradNode] = []
        self._for_older: Callable[[tuple[Any, ...]], Any] = tuple
        self._grad_output: tuple[Any, ...] | None = None
        self._untracked_inputs: int | None = None

    def watch_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tapped(args, self._leave) if self._after else None
        self._untracked_inputs = len(args) if tapped is None else None
        self._inputs = list(zip(args, tapped or args, strict=True))
        self._histories = [copy._grad_node() for given, copy in self._inputs if copy is not given]
        return tapped or args

    def watch_output(self, output: Any) -> Any:
        inputs, histories, self._inputs, self._histories = self._inputs, self._histories, [], []
        if not self._before and not self._after:
            return output
        self._for_older = _as_last_op_sees(histories, output)
        if not isinstance(output, tuple):
            (watched,) = _tapped([output], self._enter) or [output]
            for given, copy in inputs:
                if copy is output and copy is not given and copy._version:  # `inplace=True`
                    return given.copy_(watched)
            return watched
        tapped = _tapped(output, self._enter) or output
        return getattr(output, "_make", tuple)(tapped)

    def _enter(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        for hook in self._before:
            grads = hook(self._module, grads) or grads
        self._grad_output = grads
        if self._untracked_inputs is not None:
            self._leave((None,) * self._untracked_inputs)
        return grads

    def _leave(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        grad_output, self._grad_output = self._grad_output, None
        for hook, is_older in self._after if grad_output is not None else ():
            shown = self._for_older(grads) if is_older else grads
            changed = hook(self._module, shown, grad_output)
            if changed is not None and changed is not shown:
                grads = changed
        return grads
