"""A module's hook tables, and the call of a module that has hooks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from jitloom import torch
from jitloom._engine.layers.hooks import Hook, as_arguments, run_hooks
from jitloom._engine.ops import convolution, normalization, products
from jitloom._engine.tensor.tape import STOPPED, GradNode
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd import Function
from jitloom.torch.utils.hooks import RemovableHandle, add_hook


class HookTables:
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
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return other arguments."""
        flags = [self._forward_pre_hooks_with_kwargs] if with_kwargs else []
        return add_hook(self._forward_pre_hooks, hook, prepend, flags)

    def register_forward_hook(
        self,
        hook: Hook,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """`hook(module, args, output)` may return another output."""
        flags = [self._forward_hooks_with_kwargs] if with_kwargs else []
        flags += [self._forward_hooks_always_called] if always_call else []
        return add_hook(self._forward_hooks, hook, prepend, flags)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` may return other gradients."""
        return add_hook(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return another `grad_input`."""
        return self._add_backward_hook(hook, prepend, is_full=True)

    def register_backward_hook(self, hook: Hook) -> RemovableHandle:
        """The deprecated kind, whose `grad_input` is that of the module's last op."""
        return self._add_backward_hook(hook, False, is_full=False)

    def _add_backward_hook(self, hook: Any, prepend: bool, *, is_full: bool) -> RemovableHandle:
        if self._backward_hooks and self._is_full_backward_hook not in (None, is_full):
            raise RuntimeError(
                "A module cannot have both full backward hooks and the deprecated kind."
            )
        self._is_full_backward_hook = is_full
        return add_hook(self._backward_hooks, hook, prepend)


GLOBAL_HOOKS = HookTables()


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    owners = GLOBAL_HOOKS, module
    remaining: list[Any] = [
        (owner, *each) for owner in owners for each in owner._forward_hooks.items()
    ]
    output = None

    def after(owner: HookTables, number: int, hook: Hook) -> Any:
        inputs = (args, kwargs) if number in owner._forward_hooks_with_kwargs else (args,)
        replacement = hook(module, *inputs, output)
        return output if replacement is None else replacement

    try:
        for owner in owners:
            for number, hook in list(owner._forward_pre_hooks.items()):
                if number in owner._forward_pre_hooks_with_kwargs:
                    args, kwargs = hook(module, args, kwargs) or (args, kwargs)
                elif (changed := hook(module, args)) is not None:
                    args = as_arguments(changed)
        backward = _BackwardHooks(module)
        args = backward.hook_inputs(args)
        output = module.forward(*args, **kwargs)
        while remaining:
            output = after(*remaining.pop(0))
    except Exception:
        for owner, number, hook in remaining:
            if number in owner._forward_hooks_always_called:
                after(owner, number, hook)
        raise
    return backward.hook_output(output)


class _BackwardHookFunction(Function):
    """The identity, whose backward pass sends the gradients through a callback."""

    @staticmethod
    def forward(ctx: Any, callback: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, *ctx.callback(grads)


def _with_grad_callback(
    items: Sequence[Any], callback: Callable[[Any], Any]
) -> tuple[Any, ...] | None:
    """`callback` gets and returns a gradient or None for each item. None if none needs one."""
    positions = [n for n, x in enumerate(items) if isinstance(x, Tensor) and x.requires_grad]
    if not positions:
        return None
    count = len(items)

    def scatter(grads: Sequence[Tensor]) -> list[Any]:
        by_position = dict(zip(positions, grads, strict=True))
        changed = callback(tuple([by_position.get(n) for n in range(count)]))
        if len(changed) != count:
            raise RuntimeError(f"A backward hook returned {len(changed)} gradients, not {count}.")
        return [changed[n] for n in positions]

    copies = _BackwardHookFunction.apply(scatter, *[items[n] for n in positions])
    hooked = dict(zip(positions, copies, strict=True))
    return tuple(hooked.get(n, item) for n, item in enumerate(items))


class _PartialGradInput(Sequence[Any]):
    """A deprecated hook's `grad_input`, without the entries that depend on PyTorch's own ops."""

    def __init__(self, leading: tuple[Any, ...]) -> None:
        self._leading = leading

    def __getitem__(self, position: Any) -> Any:
        if position not in range(len(self._leading)):
            raise _unknown_grad_input()
        return self._leading[position]

    def __len__(self) -> int:
        raise _unknown_grad_input()


def _unknown_grad_input() -> NotImplementedError:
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


def _legacy_grad_input(own: list[GradNode], output: Any) -> Callable[[tuple[Any, ...]], Any]:
    """Maps the gradients of a module's inputs, whose nodes are `own`, to its last op's."""
    node = output._grad_node() if isinstance(output, Tensor) else STOPPED
    node = node.parents[0] if isinstance(node.step, int) else node
    tracked = [each for each in node.parents if not each.stopped]
    op = getattr(node.step, "op", None)
    if op in _INPUT_FIRST and own[:1] == [x for x in node.parents[:1] if not x.stopped]:
        return lambda grads: _PartialGradInput(grads[:1])
    if op not in (None, products.linear) and tracked == own:
        return tuple
    return lambda grads: _PartialGradInput(())


class _BackwardHooks:
    """The backward hooks of one call."""

    def __init__(self, module: Any) -> None:
        owners = (GLOBAL_HOOKS, module) if torch.is_grad_enabled() else ()
        self._module = module
        self._before = [hook for owner in owners for hook in owner._backward_pre_hooks.values()]
        self._after = [
            (hook, owner._is_full_backward_hook is False)
            for owner in owners
            for hook in owner._backward_hooks.values()
        ]
        self._inputs: list[tuple[Any, Any]] = []
        """Each argument, and the copy that the module got."""
        self._input_nodes: list[GradNode] = []
        self._for_legacy: Callable[[tuple[Any, ...]], Any] = tuple
        self._grad_output: tuple[Any, ...] | None = None
        self._untracked_inputs: int | None = None

    def hook_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        hooked = _with_grad_callback(args, self._on_grad_input) if self._after else None
        self._untracked_inputs = len(args) if hooked is None else None
        self._inputs = list(zip(args, hooked or args, strict=True))
        self._input_nodes = [copy._grad_node() for given, copy in self._inputs if copy is not given]
        return hooked or args

    def hook_output(self, output: Any) -> Any:
        inputs, nodes, self._inputs, self._input_nodes = self._inputs, self._input_nodes, [], []
        if not self._before and not self._after:
            return output
        self._for_legacy = _legacy_grad_input(nodes, output)
        if not isinstance(output, tuple):
            (hooked_output,) = _with_grad_callback([output], self._on_grad_output) or [output]
            for given, copy in inputs:
                if copy is output and copy is not given and copy._version:  # `inplace=True`
                    return given.copy_(hooked_output)
            return hooked_output
        hooked = _with_grad_callback(output, self._on_grad_output) or output
        return getattr(output, "_make", tuple)(hooked)

    def _on_grad_output(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        self._grad_output = grads = tuple(run_hooks(self._before, grads, (self._module,)))
        if self._untracked_inputs is not None:
            self._on_grad_input((None,) * self._untracked_inputs)
        return grads

    def _on_grad_input(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        grad_output, self._grad_output = self._grad_output, None
        for hook, is_legacy in self._after if grad_output is not None else ():
            shown = self._for_legacy(grads) if is_legacy else grads
            changed = hook(self._module, shown, grad_output)
            if changed is not None and changed is not shown:
                grads = changed
        return grads
