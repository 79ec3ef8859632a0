"""Count the floating-point operations of matrix products, convolutions and attention."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from jitloom.insight._tables import table
from jitloom.torch._compat.absent import publish_module, unsupported
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.parameter import Parameter
from jitloom.torch.overrides import TorchFunctionMode
from jitloom.torch.utils._module_stack import module_stack

_Products = Iterator[tuple[int, Sequence[Tensor]]]
"""The multiply-adds of each product in a call, and the factors whose gradients cost as much."""


def _matmul(out: Tensor, input: Tensor, *others: Any, **named: Any) -> _Products:
    other = next(x for x in (*others, *named.values()) if isinstance(x, Tensor))
    yield out.numel() * input.shape[-1], (input, other)


def _addmm(out: Tensor, input: Tensor, *factors: Any, **named: Any) -> _Products:
    return _matmul(out, *(x for x in (*factors, *named.values()) if isinstance(x, Tensor)))


def _linear(out: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> _Products:
    return _matmul(out, input, weight)


def _conv(out: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> _Products:
    yield out.numel() * math.prod(weight.shape[1:]), (input, weight)


def _conv_transpose(out: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> _Products:
    yield input.numel() * math.prod(weight.shape[1:]), (input, weight)


def _einsum(out: Tensor, equation: Any, *operands: Any) -> _Products:
    """The operands are contracted from left to right."""
    if not isinstance(equation, str):
        raise unsupported("a count of operations for einsum with lists of axes")
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    inputs, arrow, kept = equation.replace(" ", "").partition("->")
    terms: list[dict[Any, int]] = []
    for term, x in zip(inputs.split(","), operands, strict=True):
        before, _, after = term.partition("...")
        dots = range(x.ndim - len(before + after), 0, -1)
        terms.append(dict(zip([*before, *dots, *after], x.shape, strict=True)))
    kept = kept if arrow else "".join(axis for axis in inputs if inputs.count(axis) == 1)
    left = terms[0]
    for n, right in enumerate(terms[1:], 1):
        later = {*kept, *range(64)}.union(*terms[n + 1 :])
        sizes = {axis: max(left.get(axis, 0), right.get(axis, 0)) for axis in left | right}
        summed = (left.keys() & right.keys()) - later
        left = {axis: size for axis, size in sizes.items() if axis in later}
        if summed:
            count = math.prod(left.values()) * math.prod(sizes[axis] for axis in summed)
            yield count, operands[n - 1 : n + 1]


def _attention(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> _Products:
    scores = math.prod(out.shape[:-1]) * key.shape[-2]
    yield scores * query.shape[-1], (query, key)
    yield scores * value.shape[-1], (out, value)


def _attention_layer(
    out: Tensor, layer: Any, inputs: Sequence[Tensor], *_: Any, **__: Any
) -> _Products:
    """`nn.MultiheadAttention` up to its last projection."""
    key = inputs[1]
    for x in inputs:
        yield x.numel() * out.shape[-1], (x, out)
    length = key.shape[-2 if getattr(layer, "batch_first", False) else 0]
    yield 2 * out.numel() * length, (out, out)


def _attention_function(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> _Products:
    yield from _attention_layer(out, None, (query, key, value))
    yield out.numel() * out.shape[-1], (out, out)


def _recurrence(out: Tensor, op: Any, projected: Tensor, *operands: Any, **_: Any) -> _Products:
    for weight in operands:
        if isinstance(weight, Parameter) and weight.ndim == 2:
            yield math.prod(projected.shape[:-1]) * weight.numel(), (out, weight)


_FORMULAS: dict[str, Any] = {
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmm_", "baddbmm_"), _addmm),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _conv),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _conv_transpose),
    "linear": _linear,
    "einsum": _einsum,
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _attention_function,
    "checked_attention": _attention_layer,
    "record_all": _recurrence,
}
"""By the name of the function that a mode sees."""


class _Counting(TorchFunctionMode):
    def __init__(self, counts: dict[str, Counter[str]], stack: list[str]) -> None:
        self.counts, self.stack, self.is_on = counts, stack, True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := _FORMULAS.get(func.__name__):
            out = result if isinstance(result, Tensor) else result[0]
            add = partial(self.add, {"Global", *self.stack}, func.__name__)
            for count, factors in formula(out, *args, **(kwargs or {})):
                add(2 * count)
                if out.requires_grad:
                    out.register_hook(
                        partial(add, 2 * count * sum(x.requires_grad for x in factors))
                    )
        return result

    def add(self, modules: set[str], op: str, flops: int, grad: Tensor | None = None) -> None:
        for module in modules if self.is_on else ():
            self.counts[module][op] += flops


class FlopCounterMode:
    """Counts within its block, by module and by function. A multiply-add is two operations.

    A backward pass counts if the block also holds its forward pass. Nothing need be computed.
    """

    def __init__(
        self, mods: Any = None, depth: int = 2, display: bool = True, custom_mapping: Any = None
    ) -> None:
        """`mods` is obsolete in PyTorch too, since every module is followed."""
        if custom_mapping:
            raise unsupported("FlopCounterMode's custom_mapping")
        self.depth, self.display = depth, display
        self.flop_counts: dict[str, Counter[str]] = defaultdict(Counter)

    def __enter__(self) -> Self:
        self.flop_counts.clear()
        self._exits = ExitStack()
        self._mode = _Counting(self.flop_counts, self._exits.enter_context(module_stack()))
        self._exits.enter_context(self._mode)
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()
        self._mode.is_on = False
        if self.display:
            print(self.get_table())

    def get_total_flops(self) -> int:
        return sum(self.flop_counts.get("Global", Counter()).values())

    def get_flop_counts(self) -> dict[str, dict[str, int]]:
        return {module: dict(counts) for module, counts in self.flop_counts.items()}

    def get_table(self, depth: int | None = None) -> str:
        depth, total = self.depth if depth is None else depth, max(self.get_total_flops(), 1)
        rows = [
            (f"{flops:,}", f"{flops / total:.2%}", "  " * module.count(".") + label)
            for module, counts in sorted(self.flop_counts.items())
            if depth is None or module.count(".") < depth
            for label, flops in [(module, counts.total())]
            + [(f" - {op}", flops) for op, flops in counts.items()]
        ]
        return table(("FLOP", "% Total", "Module"), rows, figures=2)


publish_module(globals())
