"""Looking up vectors by index."""

from __future__ import annotations

from jitloom import init
from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ops import embedding as maths
from jitloom._engine.ops.checks import as_int
from jitloom._jittor.arguments import DTypeLike
from jitloom._jittor.functions import index
from jitloom._jittor.var import Var, record
from jitloom.nn._module import Module


def embedding(input: Var, weight: Var) -> Var:
    """`weight[input]`. An index outside the table raises `IndexError` once it is computed."""
    return record(maths.embedding, input, weight, wrap=True)


def one_hot(x: Var, num_classes: int = -1) -> Var:
    """A new last axis that is 1 at each label. By default the greatest label is the last class."""
    if num_classes < -1:
        raise ValueError(f"one_hot got num_classes={num_classes}; give a count, or -1.")
    classes = as_int("one_hot", "num_classes", num_classes)
    if classes == -1:
        classes = int(x.max().item()) + 1
    return record(maths.one_hot, x, classes=classes, dtype=INT32)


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
            self.weight._assign(is_padding.ternary(0, self.weight), keep_history=False)

    def execute(self, x: Var) -> Var:
        return embedding(x, self.weight)
