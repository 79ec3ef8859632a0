"""The graph of a model's calls, for TensorBoard's graph view."""

from __future__ import annotations

from collections import Counter
from typing import Any

from jitloom.torch._tensor.grad_mode import no_grad
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.overrides import TorchFunctionMode
from jitloom.torch.utils._module_stack import module_stack
from jitloom.torch.utils._pytree import tree_leaves
from jitloom.torch.utils.tensorboard._library import tensorboard

GRAPH_VERSION = 22


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Tracer(TorchFunctionMode):
    """Makes a node of each call that gives tensors, in the scope of the running module."""

    def __init__(self, stack: list[str]) -> None:
        self.stack = stack
        self.nodes: list[dict[str, Any]] = []
        self.producers: dict[int, tuple[str, Tensor]] = {}
        """By a tensor's id. Holding the tensor keeps that id from being reused."""
        self.uses: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = _tensors(args[0] if func.__name__ == "__setitem__" else result)
        if outputs:
            op = func.__name__.strip("_")
            self.add(".".join([*self.stack[-1:], op]), op, _tensors((args, kwargs)), outputs)
        return result

    def add(self, path: str, op: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name = f"{path}_{self.uses[path]}" if self.uses[path] else path
        name = name.replace(".", "/")
        self.uses[path] += 1
        shapes = [{"dim": [{"size": size} for size in x.shape]} for x in outputs]
        sources = [self.producers[id(x)][0] for x in inputs if id(x) in self.producers]
        attributes = {"_output_shapes": {"list": {"shape": shapes}}}
        self.nodes.append({"name": name, "op": op, "input": sources, "attr": attributes})
        for n, x in enumerate(outputs):
            self.producers[id(x)] = f"{name}:{n}" if n else name, x


def graph(model: Any, inputs: Any) -> Any:
    """Run `model` once in evaluation mode, and give the GraphDef of what it called."""
    if inputs is None:
        raise ValueError("add_graph needs an input to run the model on.")
    args = inputs if isinstance(inputs, tuple | list) else (inputs,)
    modes = {module: module.training for module in model.modules()}
    with module_stack() as stack, no_grad():
        tracer = _Tracer(stack)
        for x in _tensors(args):
            tracer.add("input.x", "Input", [], [x])
        for name, x in model.named_parameters(type(model).__name__):
            tracer.add(name, "Parameter", [], [x])
        try:
            model.eval()
            with tracer:
                result = model(*args)
        finally:
            for module, mode in modes.items():
                module.training = mode
        for x in _tensors(result):
            tracer.add("output.y", "Output", [x], [])
    definition = tensorboard("compat.proto.graph_pb2").GraphDef
    return definition(node=tracer.nodes, versions={"producer": GRAPH_VERSION})
