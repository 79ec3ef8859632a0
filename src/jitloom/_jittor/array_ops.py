"""The functions on Vars that are not methods: joins, products, special functions and more."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.layers.joining import join
from jitloom._engine.ops import manipulation, products, sorting, special, statistics, vision
from jitloom._engine.ops.detection import nms as suppress_overlaps
from jitloom._engine.purity import impure
from jitloom._engine.tensor.host_ops import run_host_op
from jitloom._jittor.arguments import DTypeLike, check_type, engine_dtype, ints
from jitloom._jittor.creation import array
from jitloom._jittor.methods.base import record_product
from jitloom._jittor.methods.shaping import nonempty_vars
from jitloom._jittor.var import Var, VarLike, as_var, record, record_all, summary

log_sigmoid, logsumexp = Var.log_sigmoid, Var.logsumexp
softmax, log_softmax = Var.softmax, Var.log_softmax


def concat(arr: Sequence[VarLike], dim: int = 0) -> Var:
    """Join Vars along an axis that they have."""
    check_type("concat", arr, Sequence, "a list of Vars")
    return join(Var, manipulation.concat, nonempty_vars("concat", arr), operator.index(dim))


cat = concat


def meshgrid(*tensors: Any) -> list[Var]:
    """For each vector, a grid in which it runs along the axis of its own position."""
    is_listed = len(tensors) == 1 and isinstance(tensors[0], list | tuple)
    vectors = [as_var(each) for each in (tensors[0] if is_listed else tensors)]
    if any(each.ndim != 1 for each in vectors):
        raise ShapeError(f"meshgrid takes vectors, but got {[each.shape for each in vectors]}.")
    shape = [len(each) for each in vectors]
    return [
        each.broadcast(shape, [other for other in range(len(shape)) if other != axis])
        for axis, each in enumerate(vectors)
    ]


def bmm(a: VarLike, b: VarLike) -> Var:
    """The products of two batches of matrices."""
    a, b = as_var(a), as_var(b)
    if min(a.ndim, b.ndim) < 3:
        raise ShapeError(f"bmm needs batches of matrices, but got shapes {a.shape} and {b.shape}.")
    return a @ b


def bmm_transpose(a: VarLike, b: VarLike) -> Var:
    """`bmm` with each matrix of `b` transposed."""
    return bmm(a, as_var(b).transpose(-2, -1))


def baddbmm(
    input: VarLike, batch1: VarLike, batch2: VarLike, beta: float = 1, alpha: float = 1
) -> Var:
    """`beta * input + alpha * bmm(batch1, batch2)`. With a `beta` of 0, `input` is not read."""
    product = bmm(batch1, batch2) * alpha
    return product + as_var(input) * beta if beta else product


def kron(a: Any, b: Any) -> Any:
    """The Kronecker product: a copy of `b` for each element of `a`, scaled by it."""
    return record_product(products.kron, a, b)


def tensordot(a: Any, b: Any, dims: Any = 2) -> Any:
    """Sum the products over the last `dims` axes of `a` and the first of `b`, or over two lists."""
    is_listed = isinstance(dims, list | tuple) and len(dims) == 2
    axes = tuple(ints("tensordot", each) for each in dims) if is_listed else operator.index(dims)
    return record_product(products.tensordot, a, b, axes=axes)


def einsum(equation: str, *operands: Any) -> Var:
    """Einstein summation as in NumPy. The cheapest pair of operands is multiplied first."""
    check_type("einsum", equation, str, "an equation first")
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    return record(products.einsum, *map(as_var, operands), equation=equation)


def all_equal(a: VarLike, b: VarLike) -> bool:
    """Whether all elements are equal, after broadcasting."""
    return bool(Var.all(as_var(a) == b))


def searchsorted(sorted: VarLike, values: VarLike, right: bool = False) -> Var:
    """Where each value belongs on the last axis of `sorted`: before equals, or `right` after."""
    return record(
        sorting.searchsorted, as_var(sorted), as_var(values), right=bool(right), dtype=INT32
    )


def isin(
    elements: VarLike, test_elements: VarLike, assume_unique: bool = False, invert: bool = False
) -> Var:
    """Whether each element is among `test_elements`. `assume_unique` is a hint, and not needed."""
    found = record(sorting.isin, as_var(elements), as_var(test_elements))
    return found.logical_not() if invert else found


def nms(dets: VarLike, thresh: float) -> Var:
    """Non-maximum suppression of rows `[x1, y1, x2, y2, score]`: the rows kept, best first.

    Corners are pixels that belong to the box, so its width is `x2 - x1 + 1`.
    """
    rows = as_var(dets)
    if rows.ndim != 2 or rows.shape[1] < 5:
        raise ShapeError(f"nms expects rows [x1, y1, x2, y2, score], but got shape {rows.shape}.")
    table = rows.numpy().astype(np.float64)
    kept = suppress_overlaps(table[:, :4] + np.array([0, 0, 1, 1]), table[:, 4], float(thresh))
    return array(kept, "int32")


def histc(input: VarLike, bins: int, min: float = 0.0, max: float = 0.0) -> Var:
    """How many elements lie in each of `bins` equal bins from `min` to `max`, both included.

    If the two are equal, the limits are the least and the greatest finite element.
    """
    limits = statistics.histogram_range(min, max)
    return record(statistics.histogram, as_var(input), *limits, bins=operator.index(bins))


def knn(unknown: VarLike, known: VarLike, k: int) -> tuple[Var, ...]:
    """For each `unknown` point, the squared distances and positions of the `k` nearest `known`.

    Both are [batch, points, coordinates], and the results [batch, points, k], nearest first.
    """
    return record_all(vision.knn, as_var(unknown), as_var(known), count=operator.index(k))


class _AlsoAClass:
    """Jittor has `Function`s here, so `f.apply(x)` and `f()(x)` work beside `f(x)`."""

    apply: Any

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        return cls.apply(*args, **keywords) if args or keywords else cls.apply


class lgamma(_AlsoAClass):  # noqa: N801 - Jittor's name
    """`lgamma(x)` is the logarithm of the gamma function's absolute value."""

    @staticmethod
    def apply(x: VarLike) -> Var:
        """The same as `lgamma(x)`."""
        return record(special.lgamma, as_var(x))


class digamma(_AlsoAClass):  # noqa: N801 - Jittor's name
    """`digamma(x)` is the derivative of `lgamma`."""

    @staticmethod
    def apply(x: VarLike) -> Var:
        """The same as `digamma(x)`."""
        return polygamma.apply(x, 0)


class polygamma(_AlsoAClass):  # noqa: N801 - Jittor's name
    """`polygamma(x, n)` is derivative number `n` of `digamma`."""

    @staticmethod
    def apply(x: VarLike, n: int) -> Var:
        """The same as `polygamma(x, n)`."""
        return record(special.polygamma, as_var(x), order=operator.index(n))


def igamma(alpha: VarLike, x: VarLike) -> Var:
    """The regularised lower incomplete gamma function. It is computed at once, on the host."""
    lower: Var = run_host_op(Var, special.IGAMMA, as_var(alpha), as_var(x))[0]
    return lower


@impure
def make_grid(
    x: VarLike | Sequence[Var],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0,
) -> Var:
    """One `[c, h, w]` image that shows a batch, `nrow` to a row. A single image gets no border.

    `normalize` maps `range` to [0, 1]; without it, the extremes of the batch or of `scale_each`.
    """
    batch = Var.stack(x) if isinstance(x, list | tuple) else as_var(x)
    nrow, padding = ints("make_grid", (nrow, padding))
    if not 2 <= batch.ndim <= 4 or batch.numel() == 0:
        raise ShapeError(f"make_grid expects images, [n, c, h, w], but got shape {batch.shape}.")
    if nrow < 1 or padding < 0:
        raise ValueError(f"make_grid got nrow={nrow} and padding={padding}; one is too small.")
    batch = batch.reshape((1,) * (4 - batch.ndim) + batch.shape)
    if normalize:
        low, high = range or (None, None)
        batch = record(vision.to_unit_range, batch, low, high, each=bool(scale_each))
    if len(batch) == 1:
        return batch.squeeze(0)
    return record(
        vision.make_grid, batch, pad_value, columns=min(nrow, len(batch)), padding=padding
    )


@impure
def save_image(
    x: VarLike | Sequence[Var],
    filepath: Any,
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0,
    format: str | None = None,
) -> None:
    """Write `make_grid` of grey, RGB or RGBA images with values in [0, 1] to a path or a file."""
    from PIL import Image  # noqa: PLC0415 - slow to import

    grid = make_grid(x, nrow, padding, normalize, range, scale_each, pad_value)
    if len(grid) not in (1, 3, 4):
        raise ShapeError(f"save_image needs 1, 3 or 4 channels, but got {len(grid)}.")
    pixels = (grid.float32() * 255 + 0.5).clamp(0, 255).uint8().permute(1, 2, 0).numpy()
    Image.fromarray(pixels[..., 0] if len(grid) == 1 else pixels).save(filepath, format=format)


def is_var(v: object) -> bool:
    """Whether `v` is a Var."""
    return isinstance(v, Var)


@impure
def peek(x: Any) -> None:
    """Print the dtype and shape of a Var, or of each one in nested containers."""
    print(summary(x))


@dataclass
class Finfo:
    """The limits of a float dtype. `tiny` is its least positive normal number."""

    min: float
    max: float
    eps: float
    tiny: float
    bits: int
    dtype: Any
    epsneg: float
    resolution: float
    smallest_normal: float
    smallest_subnormal: float
    precision: int
    nmant: int
    nexp: int
    iexp: int
    maxexp: int
    minexp: int
    machep: int
    negep: int


def finfo(dtype: DTypeLike) -> Finfo:
    """`min`, `max`, `eps`, `tiny` and `bits` of a float dtype."""
    import ml_dtypes  # noqa: PLC0415 - slow to import

    target = engine_dtype(dtype)
    if not target.is_float:
        raise DTypeError(f"finfo describes floats, but got {target}.", hint="Use iinfo.")
    info = ml_dtypes.finfo(target.numpy)  # type: ignore[no-untyped-call]
    kinds: dict[Any, Any] = {"float": float, "int": int, "Any": np.dtype}
    return Finfo(**{x.name: kinds[x.type](getattr(info, x.name)) for x in fields(Finfo)})


def iinfo(dtype: DTypeLike) -> Any:
    """`min`, `max` and `bits` of an integer dtype."""
    target = engine_dtype(dtype)
    if not target.is_integer:
        raise DTypeError(f"iinfo describes integers, but got {target}.", hint="Use finfo.")
    return np.iinfo(target.numpy)
