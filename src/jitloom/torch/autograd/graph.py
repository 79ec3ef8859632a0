"""`grad_fn`: the nodes of the tape, as users see them."""

from __future__ import annotations

from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from jitloom._engine.ir.call import Call
from jitloom._engine.tensor.tape import GradNode, Leaf
from jitloom._pickle_paths import set_public_module
from jitloom.torch._compat.absent import absent, absent_name
from jitloom.torch._ops.registry import attribute
from jitloom.torch.autograd._saved_hooks import save_on_cpu, saved_tensors_hooks

__all__ = ["Node", "save_on_cpu", "saved_tensors_hooks"]


class Node:
    """Its class is named after its op. That of a `Function` shows what was kept on the `ctx`."""

    def __init__(self, node: GradNode) -> None:
        self._grad_fn = node

    def name(self) -> str:
        name = type(self).__name__
        return f"torch::autograd::{name}" if type(self._grad_fn) is Leaf else name

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(
            (None if x.stopped else node_of(x), x.step if isinstance(x.step, int) else 0)
            for x in self._grad_fn.parents
        )

    def __getattr__(self, name: str) -> Any:
        node = vars(self).get("_grad_fn")
        if name == "variable" and type(node) is Leaf:
            return node.owner()
        if node is not None and (ctx := _ctx_of(node)) is not None and hasattr(ctx, name):
            return getattr(ctx, name)
        raise absent_name(f"{type(self).__name__}.{name}")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


_NODES: WeakValueDictionary[GradNode, Node] = WeakValueDictionary()


def _ctx_of(node: GradNode) -> Any:
    owner = getattr(getattr(node.step, "backward", None), "__self__", None)
    return getattr(owner, "ctx", None)


@cache
def _class_named(name: str) -> type[Node]:
    return type(name, (Node,), {})


def _name_of(node: GradNode) -> str:
    if type(node) is Leaf:
        return "AccumulateGrad"
    if isinstance(node.step, Call):
        return f"{node.step.op.name.title().replace('_', '')}Backward0"
    return f"{getattr(node.step, 'who', '').partition('.')[0]}Backward"


def node_of(node: GradNode) -> Node:
    """The same one for as long as anyone holds it."""
    step = node.parents[0] if isinstance(node.step, int) else node
    return _NODES.setdefault(step, _class_named(_name_of(step))(step))


attribute("grad_fn", lambda input: None if input.is_leaf else node_of(input._grad_node()))


__getattr__ = absent(__name__)


set_public_module(globals())
