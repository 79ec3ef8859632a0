"""Hooks that pack what the forward pass saves for the backward pass, and unpack it there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitloom._engine.backends import device_named
from jitloom._engine.errors import GradientError
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.runtime.value import Value, type_only
from jitloom._engine.tensor.backward import gradients_of_call
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.function import dense
from jitloom._engine.tensor.saved import positions_read
from jitloom._engine.tensor.tape import PACKING, STOPPED, GradNode, Leaf, Tracked
from jitloom.torch._tensor.grad_mode import Mode
from jitloom.torch._tensor.tensor import Tensor


class Packed:
    """What the pack hook in force has made of one saved tensor."""

    def __init__(self, x: Tensor) -> None:
        refuse_capture("it saves a tensor under saved_tensors_hooks")
        hooks = CONTEXT.saved_hooks[-1]
        self.unpack_hook, self.type = hooks.unpack_hook, (x.dtype, x.shape)
        with Mode(False):
            self.packed = hooks.pack_hook(x)

    def unpack(self) -> Tensor:
        x = self.unpack_hook(self.packed)
        if not isinstance(x, Tensor):
            raise TypeError(f"An unpack hook must give a Tensor, but gave a {type(x).__name__}.")
        if (x.dtype, x.shape) != self.type:
            raise GradientError(
                f"An unpack hook must give {self.type[0]} of shape {list(self.type[1])}, as was "
                f"saved, but gave {x.dtype} of shape {list(x.shape)}."
            )
        return x


def _tensor_of(value: Value, node: GradNode) -> Tensor:
    """A leaf comes as itself, since hooks tell parameters from activations."""
    owner = node.owner() if type(node) is Leaf else None
    if isinstance(owner, Tensor) and owner._holds(value):
        return owner
    holder, x = value.holder, Tensor._of(value, STOPPED)
    value.holder = holder  # the hook's tensor seldom outlives the program's
    return x


class _PackedCall:
    """Stands on the tape for a call, whose gradient reads the arrays at the positions `packed`."""

    def __init__(self, call: Call, node: GradNode, packed: dict[int, Packed]) -> None:
        self.call, self.parents, self.packed = call, node.parents, packed
        self.who = call.op.name.title().replace("_", "")
        self.values = [*map(type_only, (*(node.inputs or ()), *node.outputs))]

    def __call__(self, seeds: list[Tracked | None]) -> list[Tracked | None]:
        values, count = list(self.values), len(self.parents)
        for position, each in self.packed.items():
            values[position] = each.unpack()._storage.value
        node = GradNode(self.call, self.parents, values[:count], values[count:])
        return gradients_of_call(node, seeds, differentiable=CONTEXT.grad_enabled)


class saved_tensors_hooks:  # noqa: N801
    """Inside it, the tape keeps `pack_hook(tensor)` in place of each tensor that a gradient reads.

    The backward pass gives that to `unpack_hook`. Only the thread's innermost pair applies.
    """

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook

    def __enter__(self) -> None:
        refuse_capture("it sets saved_tensors_hooks")
        PACKING.append(self)
        CONTEXT.saved_hooks = (*CONTEXT.saved_hooks, self)

    def __exit__(self, *error: object) -> None:
        CONTEXT.saved_hooks = CONTEXT.saved_hooks[:-1]
        PACKING.remove(self)

    def _pack_node(self, node: GradNode, call: Call) -> None:
        values = [*(node.inputs or ()), *node.outputs]
        nodes = [*node.parents, *[STOPPED] * len(node.outputs)]
        read = positions_read(call, node, {each for each in node.parents if not each.stopped})
        arrays = [n for n in read if n < len(values) and values[n] and not values[n].type.weak]
        if arrays:
            packed = {n: Packed(_tensor_of(values[n], nodes[n])) for n in arrays}
            node.step = rule = _PackedCall(call, node, packed)
            node.inputs, node.outputs, node.storages = (), rule.values[len(node.parents) :], ()


def _on_host(x: Tensor) -> Tensor:
    if x._parts is not None:
        return Tensor._from_parts(*map(_on_host, x._parts))
    return Tensor._of(dense([x._storage.value], device_named("cpu"))[0], STOPPED)


class save_on_cpu(saved_tensors_hooks):  # noqa: N801
    """Keeps saved tensors in the host's memory. `pin_memory` would only change speed."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(lambda x: _on_host(x) if x.is_cuda else x.detach(), lambda x: x)
