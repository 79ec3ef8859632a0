"""Fully connected layers and embeddings."""

from __future__ import annotations

import math
from numbers import Integral

from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ops import embedding as embedding_ops
from jitloom._engine.ops import products, shapes
from jitloom._engine.ops.checks import as_int
from jitloom._jittor import init
from jitloom._jittor.arguments import DTypeLike, ints
from jitloom._jittor.functions import flatten, index, matmul
from jitloom._jittor.nn.module import Module
from jitloom._jittor.scopes import make_var, var_scope
from jitloom._jittor.var import Var, record


def linear(
    x: Var, weight: Var | int | None = None, bias: Var | None = None, *, n: int | None = None
) -> Var:
    """x @ weight.T + bias.

    Jittor 1.1's `linear(x, n)` takes the number of outputs, and gets its Vars from `make_var`.
    """
    if (weight is None) == (n is None):
        raise TypeError("linear needs either a weight or a number of outputs.")
    if n is None and (isinstance(weight, Var) or not isinstance(weight, Integral)):
        return record(products.linear, x, weight, bias)
    if bias is not None:
        raise TypeError("linear makes its own bias when it is given a number of outputs.")
    (outputs,), inputs = ints("linear", weight if n is None else n), x.shape[-1]
    with var_scope("linear"):
        weight = make_var([outputs, inputs], init=init.invariant_uniform)
        bias = make_var([outputs], init=lambda *_: initial_bias(outputs, inputs))
    return record(products.linear, x, weight, bias)


def matmul_transpose(a: Var, b: Var) -> Var:
    """a @ b with the last two axes of `b` swapped."""
    return matmul(a, record(shapes.swap_axes, b, first=-1, second=-2))


def initial_bias(count: int, fan_in: int) -> Var:
    bound = 1 / math.sqrt(max(fan_in, 1))
    return init.uniform((count,), "float32", -bound, bound)


class Linear(Module):
    """Maps [..., in_features] to [..., out_features]."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = in_features
        self.out_features = out_features
        self.weight = init.invariant_uniform((out_features, in_features))
        self.bias = initial_bias(out_features, in_features) if bias else None

    def execute(self, x: Var) -> Var:
        return record(products.linear, x, self.weight, self.bias)


def bilinear(in1: Var, in2: Var, weight: Var, bias: Var | None = None) -> Var:
    """out[..., o] = in1[...] @ weight[o] @ in2[...] + bias[o]."""
    return record(products.bilinear, in1, in2, weight, bias)


class Bilinear(Module):
    """Maps [..., in1_features] and [..., in2_features] to [..., out_features], linearly in each."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        bound = 1 / math.sqrt(max(in1_features, 1))
        self.weight = init.uniform((out_features, in1_features, in2_features), dtype, -bound, bound)
        self.bias = init.uniform((out_features,), dtype, -bound, bound) if bias else None

    def execute(self, in1: Var, in2: Var) -> Var:
        return bilinear(in1, in2, self.weight, self.bias)


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = start_dim
        self.end_dim = end_dim

    def execute(self, x: Var) -> Var:
        return flatten(x, self.start_dim, self.end_dim)


def embedding(input: Var, weight: Var) -> Var:
    """`weight[input]`. An index outside the table raises `IndexError` once it is computed."""
    return record(embedding_ops.embedding, input, weight, wrap=True)


def one_hot(x: Var, num_classes: int = -1) -> Var:
    """A new last axis that is 1 at each label. By default the greatest label is the last class."""
    if num_classes < -1:
        raise ValueError(f"one_hot got num_classes={num_classes}; give a count, or -1.")
    classes = as_int("one_hot", "num_classes", num_classes)
    if classes == -1:
        classes = int(x.max().item()) + 1
    return record(embedding_ops.one_hot, x, classes=classes, dtype=INT32)


class Embedding(Module):
    """A table of vectors. The row `padding_idx` starts as zeros, and is trained like any other."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.weight = init.gauss((num_embeddings, embedding_dim), dtype)
        if padding_idx is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise IndexError(f"padding_idx={padding_idx} is outside {num_embeddings} rows.")
            is_padding = index((num_embeddings, 1), 0) == padding_idx % num_embeddings
            self.weight._assign(is_padding.ternary(0, self.weight), keep_grad_fn=False)

    def execute(self, x: Var) -> Var:
        return embedding(x, self.weight)
