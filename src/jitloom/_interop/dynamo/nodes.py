"""The nodes of Dynamo's graph: what their example values tell, and jitloom's op for each."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from jitloom._engine.ir.capture import is_symbolic
from jitloom._engine.ir.node import Shape
from jitloom._engine.tensor.layout import is_compact
from jitloom._interop.dynamo.symbols import Binding
from jitloom._interop.dynamo.tensors import TensorType
from jitloom.torch._tensor import devices, dtypes
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor

DTYPES = {getattr(torch, each._name): each for each in dtypes.REAL.values()}
_FORMATS = "contiguous_format", "preserve_format", "channels_last", "channels_last_3d", "strided"
_CONSTANTS = DTYPES | {getattr(torch, name): getattr(dtypes, name) for name in _FORMATS}
_NAMESPACES = "", ".nn.functional", ".linalg", ".special", ".fft"
_NUMBERS = bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat
_OF_NUMBERS = {
    *[
        getattr(torch, f"sym_{name}")
        for name in ("int", "float", "max", "min", "not", "sum", "ite")
    ],
    *(torch._check, torch.ops.aten._assert_scalar.default, torch._C._log_api_usage_once),
}
"""They take no tensor, and need to run only once for the same numbers."""
_OF_EXACT_NUMBERS = operator.truediv, operator.pow, torch.sym_float
"""Symbolic sizes have no such arithmetic."""
_SIZE_QUERIES = frozenset(("size", "dim", "numel", "nelement"))
_ATTRIBUTES = frozenset(("T", "mT", "values", "indices"))
_SPARSE_POSITIONS = {"embedding": 6, "embedding_bag": 7}
_IN_PYTORCH_ONLY = re.compile(
    r"as_strided.*|resize.*|(set|requires_grad|detach|share_memory|t|transpose|swap.*|.*squeeze)_"
)
"""They depend on a tensor's whole storage, or change more of it than its elements."""


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def tensors_in(value: Any, kind: type = torch.Tensor) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from tensors_in(each, kind)


def has_tensors(node: Node) -> bool:
    return next(tensors_in(example(node)), None) is not None


def _takes_item(node: Node) -> bool:
    """Of a tuple or a list."""
    is_lookup = node.target in (operator.getitem, getattr) and isinstance(node.args[0], Node)
    return is_lookup and isinstance(example(node.all_input_nodes[0]), tuple | list)


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", None) or str(node.target)


def line_of(node: Node) -> str:
    """The innermost line of the user's program, as "file:line"."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return ":".join(frames[-1]) if frames else "an unknown line"


def _hints(sizes: Any) -> Shape:
    return tuple([n if type(n) is int else n.node.hint for n in sizes])


def axis_order(tensor: torch.Tensor) -> Shape:
    return TensorType(_hints(tensor.shape), _hints(tensor.stride()), tensor.dtype).order


def is_alias(node: Node) -> bool:
    """Whether its result shares the storage of an operand that is a tensor, or is part of such."""
    sources = node.all_input_nodes
    if _takes_item(node):
        return sources[0].op != "placeholder" and is_alias(sources[0])
    operands = {x.untyped_storage()._cdata for x in tensors_in([*map(example, sources)])}
    return any(x.untyped_storage()._cdata in operands for x in tensors_in(example(node)))


def is_written(node: Node) -> bool:
    """Whether any op of the graph writes to the storage of its result."""
    return not example(node).is_inference() and example(node)._version > 0


def handles_tensors(node: Node) -> bool:
    is_plumbing = unwraps_float(node) or _takes_item(node)
    return not is_plumbing and any(map(has_tensors, (node, *node.all_input_nodes)))


def plain_result(result: Any, bound: Binding) -> Any:
    """jitloom's number or `Size` as PyTorch's."""
    if isinstance(result, Size):
        return torch.Size(map(bound, result))
    if isinstance(result, tuple | list):
        return type(result)([plain_result(each, bound) for each in result])
    return bound(result)


def varying_axes(node: Node) -> list[bool] | None:
    """Which extents of a tensor Dynamo lets vary. None if its strides are static too."""
    tensor = example(node)
    if all(type(n) is int for n in (*tensor.shape, *tensor.stride())):
        return None
    return [type(n) is not int for n in tensor.shape]


def unwraps_float(node: Node) -> bool:
    """Dynamo passes a Python float that may vary as a tensor of its own."""
    argument = node.all_input_nodes[0].meta.get("grapharg") if node.target == "item" else None
    return argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor


@cache
def _functions() -> dict[Any, Callable[..., Any]]:
    """By PyTorch's function, jitloom's of the same name."""
    found = {}
    for suffix in _NAMESPACES:
        theirs, ours = (vars(import_module(root + suffix)) for root in ("torch", "jitloom.torch"))
        names = [name for name in theirs if name[0] != "_" and callable(ours.get(name))]
        found.update({theirs[name]: ours[name] for name in names})
    return found | {torch._C._nn.pad: found[torch.nn.functional.pad]}  # which Dynamo inlines


def _counterpart(node: Node) -> Callable[..., Any] | None:
    """What records the node's op on jitloom's tensors."""
    target: Any = node.target
    if node.op == "call_method":
        is_op = has_tensors(node) or target in _SIZE_QUERIES
        return getattr(Tensor, target, None) if is_op else None
    if node.op != "call_function":
        return None
    if target is getattr:
        return getattr if node.args[1] in _ATTRIBUTES else None
    if target in _OF_NUMBERS or any(
        getattr(x, name_of(node), 0) is target for x in (operator, math)
    ):
        return target  # type: ignore[no-any-return]
    return _functions().get(target) if has_tensors(node) else None


def obstacle(node: Node) -> str | None:
    """Why it stays in PyTorch whatever the sizes are."""
    if _counterpart(node) is None or _IN_PYTORCH_ONLY.fullmatch(name_of(node)):
        return "jitloom does not have it"
    if node.kwargs.get("out") is not None or node.kwargs.get("requires_grad"):
        return "it is given out= or requires_grad="
    position = _SPARSE_POSITIONS.get(name_of(node), len(node.args))
    if any((*node.args[position : position + 1], *map(node.kwargs.get, ("sparse", "sparse_grad")))):
        return "its gradient is sparse"
    operands = [*map(example, node.all_input_nodes)]
    if not all(isinstance(x, (torch.Tensor, tuple, list, *_NUMBERS)) for x in operands):
        return "an operand is neither a tensor nor a number"
    for x in tensors_in([example(node), operands]):
        if type(x) is not FakeTensor or torch._C._functorch.is_functorch_wrapped_tensor(x):
            return "a tensor is of a subclass, or is being transformed"
        if x.device.type != "cpu" or x.layout is not torch.strided or x.dtype not in DTYPES:
            return f"a tensor is {x.layout} {x.dtype} on {x.device}"
        if x.is_nested or x.is_neg() or has_free_unbacked_symbols(x):
            return "a tensor is nested or negated, or its shape depends on data"
    layouts = [(_hints(x.shape), _hints(x.stride())) for x in tensors_in(example(node))]
    if not all(is_compact(*each) for each in layouts) and not is_alias(node):
        return "its result has gaps"
    return None


class Op:
    """A node that has no `obstacle`, made ready to be recorded at any sizes."""

    def __init__(self, node: Node) -> None:
        self.node, self.sources, self.is_alias = node, node.all_input_nodes, is_alias(node)
        self._function: Any = _counterpart(node)
        self._results = [
            (DTYPES[x.dtype], x.ndim, [(n, k) for n, k in enumerate(x.shape) if type(k) is int])
            for x in tensors_in(example(node))
        ]
        """The dtype, the rank and the static extents of each."""
        self.result_bytes = sum(
            math.prod(_hints(x.shape)) * x.dtype.itemsize for x in tensors_in(example(node))
        )
        """At the sizes that Dynamo saw."""
        self.exact_sizes: set[int] = set()
        """The values of symbols that its recordings have been fixed to."""

    def record(self, values: dict[Node, Any]) -> Any:
        node = self.node
        keywords = {key: _translated(each, values) for key, each in node.kwargs.items()}
        args = [_translated(each, values) for each in node.args]
        if self._function in _OF_EXACT_NUMBERS and not self._results:
            args = [operator.index(x) if is_symbolic(x) else x for x in args]
        result = self._function(*args, **keywords)
        for x, (dtype, rank, extents) in zip(
            tensors_in(result, Tensor), self._results, strict=True
        ):
            shape = x._stored.type.shape
            if x.dtype is not dtype or len(shape) != rank or any(shape[n] != k for n, k in extents):
                raise NotImplementedError(f"jitloom gives {x._stored.type}, and PyTorch does not")
        return result


def _translated(x: Any, values: dict[Node, Any]) -> Any:
    """An argument as jitloom's ops take it."""
    if type(x) is Node:
        return values[x]
    if isinstance(x, tuple | list):
        items = [_translated(each, values) for each in x]
        return items if isinstance(x, list) else tuple(items)
    if type(x) is slice:
        return slice(*_translated((x.start, x.stop, x.step), values))
    if type(x) is torch.device:
        return devices.device(x.type)
    return _CONSTANTS[x] if type(x) in (torch.dtype, torch.memory_format, torch.layout) else x
