"""A saved segment as a composite.

Its nodes are built by the constructors that every op uses, from the types of the real operands.
Those check each dtype and shape, and mask each index that they cannot prove to be in range.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from jitloom._capture.serialize.indices import IndexReader
from jitloom._capture.serialize.schema import (
    BINARY_OPS,
    REDUCTIONS,
    UNARY_OPS,
    blaming_the_file,
    named,
    number,
    of_type,
    one_of,
    position,
    whole,
)
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir import algebra, elementwise, reindex, row_ops
from jitloom._engine.ir.autodiff import WithGradient, detach
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.dtypes import BOOL, INT64, dtype_named
from jitloom._engine.ir.expr import (
    Axis,
    Index,
)
from jitloom._engine.ir.node import ArrayType, Node, Parameter, stored
from jitloom._engine.ir.sizes import as_size

_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


def classes_of(sizes: Sequence[int]) -> list[int]:
    """The engine has no symbols for -1, 0 and 1, and one symbol is of one sign."""
    return [max(min(size, 2), -2) for size in sizes]


def segment_op(variants: list[Any]) -> Composite[..., Any]:
    """It takes the segment's inputs, with its sizes as an attribute."""

    def body(*operands: Node, sizes: tuple[int, ...]) -> tuple[Node, ...]:
        with blaming_the_file("a graph"):
            operands = tuple([of_type(Node, each) for each in operands])
            for variant in variants:
                builder = _Builder([abs(size) for size in sizes])
                if builder.fits(variant, sizes, operands):
                    return tuple([of_type(Node, x) for x in builder.graph(variant, operands)])
        shapes = ", ".join(str(each.type) for each in operands if not each.type.weak)
        raise ShapeError(f"The saved function cannot work on arrays of {shapes}.")

    return Composite(body, ("sizes",), "saved")


def try_out(variant: Any) -> None:
    """Build a graph at the sizes that it was made for."""
    sizes = [abs(whole(each)) for each in variant["example"]]
    builder = _Builder(sizes)
    types = [
        ArrayType(builder.shape(x["shape"]), dtype_named(x["dtype"])) for x in variant["inputs"]
    ]
    builder.graph(variant, [Node(Parameter(n), (), each) for n, each in enumerate(types)])


class _Builder:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        reader = IndexReader(sizes)
        self.index, self.shape = reader.index, reader.shape

    def fits(self, variant: Any, signed: Sequence[int], operands: Sequence[Node]) -> bool:
        if classes_of(signed) != variant["classes"]:
            return False
        # In order, since an early guard may keep a later one from dividing by zero.
        for expression, relation in variant["guards"]:
            if not _RELATIONS[relation](as_size(self.index(expression)), 0):
                return False
        sizes = tuple([as_size(self.index(each)) for each in variant["sizes"]])
        return sizes == tuple(self.sizes) and all(
            node.dtype.name == wanted["dtype"] and node.shape == self.shape(wanted["shape"])
            for node, wanted in zip(operands, variant["inputs"], strict=True)
        )

    def graph(self, graph: Any, inputs: Sequence[Node]) -> list[Node | None]:
        nodes = list(inputs)
        for each in of_type(list, graph["nodes"]):
            nodes.append(self._node(each, [nodes[position(n, len(nodes))] for n in each["args"]]))
        return [n if n is None else nodes[position(n, len(nodes))] for n in graph["outputs"]]

    def _node(self, given: Any, args: list[Node]) -> Node:
        match given["op"], args:
            case "constant", []:
                value = elementwise.constant(number(given["value"]), dtype_named(given["dtype"]))
                return reindex.broadcast_to(value, self.shape(given["shape"]))
            case "cast", [x]:
                return x.cast(dtype_named(given["dtype"]))
            case "where", [condition, a, b]:
                return elementwise.where(condition, a, b)
            case "reshape", [x]:
                return reindex.reshape(x, self.shape(given["shape"]))
            case "reindex", [x, *lookups]:
                axes = reindex.axes_over(*self.shape(given["shape"]))
                at, mask = self._map(given, axes, lookups, x.ndim)
                return reindex.reindex(x, axes, at, where=mask, lookups=lookups)
            case "reindex_reduce", [x, *lookups]:
                return self._reduction(given, x, lookups)
            case "index", lookups:
                axes = reindex.axes_over(*self.shape(given["shape"]))
                expression = self.index(given["value"], axes, lookups)
                return reindex.index(axes, expression, dtype_named(given["dtype"]), lookups=lookups)
            case "check", [x, valid, size] if x.dtype.is_integer:
                what = "label" if given["what"] == "label" else "index"
                together = [x, valid.cast(BOOL), size.cast(INT64)]
                checked = elementwise.broadcast_together(what, together)
                return Node(elementwise.CheckIndex(what), checked, checked[0].type)
            case "stored", [x]:
                order = list(map(whole, given["order"] or ()))
                return stored(x, order if order and sorted(order) == [*range(x.ndim)] else None)
            case "scan", [x] if x.ndim and x.dtype is not BOOL:
                return row_ops.prefix_reduce(REDUCTIONS[one_of(("add", "mul"), given["by"])], x)
            case "argsort", [x] if x.ndim:
                return row_ops.argsort(x, descending=of_type(bool, given["descending"]))
            case "detach", [x]:
                return detach(x)
            case "with_gradient", [x, *_]:
                rule = partial(self._gradient, given["rule"])
                return Node(WithGradient(rule), tuple(args), x.type)
            case str(name), [x] if name in UNARY_OPS:
                return UNARY_OPS[name](x)
            case str(name), [a, b] if name in BINARY_OPS:
                return BINARY_OPS[name](a, b)
        raise ValueError(f"{given['op']!r} cannot take these {len(args)} arguments")

    def _map(
        self, given: Any, axes: Sequence[Axis], lookups: list[Node], rank: int
    ) -> list[list[Index]]:
        if len(given["index"]) != rank:
            raise ValueError("an index has the wrong number of axes")
        return [[self.index(x, axes, lookups) for x in given[key]] for key in ("index", "mask")]

    def _reduction(self, given: Any, x: Node, others: list[Node]) -> Node:
        shape, op = self.shape(given["shape"]), named(REDUCTIONS, given["by"])
        onto = others.pop() if of_type(bool, given["onto"]) else None
        if onto is not None and (onto.shape != shape or onto.dtype is not x.dtype):
            raise ValueError("a reduction starts from an array of another type")
        at, mask = self._map(given, algebra.indices(*x.extents), others, len(shape))
        shape = shape if onto is None else onto.shape
        return reindex.reindex_reduce(op, x, shape, at, onto=onto, where=mask, lookups=others)

    def _gradient(self, rule: Any, *inputs: Node) -> list[Node | None]:
        with blaming_the_file("a gradient"):
            grads = self.graph(rule, inputs)
            for grad, operand in zip(grads, inputs[2:], strict=False):
                if grad is not None and grad.shape != operand.shape:
                    raise ValueError("its shape is not that of its operand")
            return grads
