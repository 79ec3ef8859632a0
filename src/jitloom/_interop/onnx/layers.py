"""Known layers as ONNX's own ops, for which runtimes have their fast kernels and fusions.

Each method has the name, operands and attributes that `serialize/layers.py` gives its layer. It
returns None where ONNX's op would mean something else, and the layer then goes by its primitives.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitloom._capture.serialize.layers import LAYERS, Input, Layer
from jitloom._engine.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT64, DType
from jitloom._interop.onnx.elementwise import apply, where
from jitloom._interop.onnx.graph import Graph, Size, Value
from jitloom._interop.onnx.host import calculate

Ints = tuple[int, ...]
Sliding = tuple[Ints, Ints, Ints]

_MOVE_ONLY = "concat", "stack", "take", "embedding", "padded_embedding"
_GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "tanh": (0,), "relu": (0,)}
_COORDINATES = {"edges": "half_pixel", "corners": "align_corners"}


class Layers:
    def __init__(self, g: Graph) -> None:
        self.g = g
        self._projections: dict[Value, tuple[Value, Value, Value | None]] = {}
        """The operands of each `linear`, which a recurrence takes over."""
        self._dtype, self._shape = FLOAT32, list[Size]()
        """Of the result of the layer at hand."""
        self._input_shape = list[Size]()

    def emit(
        self, layer: Layer, inputs: Sequence[Value], dtype: DType, shapes: Sequence[list[Size]]
    ) -> list[Value] | None:
        """`shapes` are those of the first input and of the result."""
        self._input_shape, shape = shapes
        floats = {each.dtype for each in inputs if each.dtype.is_float and each.dims}
        is_usual = floats == {dtype} and dtype in (FLOAT32, FLOAT16) and inputs[0].dtype is dtype
        if layer.name not in LAYERS or not (is_usual or layer.name in _MOVE_ONLY):
            return None
        if any(0 in each.dims for each in inputs) or 0 in shape:
            return None
        self._dtype, self._shape = dtype, shape
        operands = [inputs[x.position] if type(x) is Input else x for x in layer.operands]
        found = getattr(self, layer.name)(*operands, *layer.attributes)
        outputs = [found] if isinstance(found, Value) else found or []
        return [outputs[n] for n in layer.outputs] if max(layer.outputs) < len(outputs) else None

    def _typed(self, x: Any) -> Any:
        return x if x is None else self.g.operand(x, self._dtype)

    def _parameter(self, x: Value | None, shape: Sequence[Any], default: int) -> Value:
        return self._typed(x) or self.g.constant(np.full(shape, default), self._dtype)

    # Products

    def linear(self, x: Value, weight: Value, bias: Value | None) -> Value:
        g, weight, bias = self.g, self._typed(weight), self._typed(bias)
        if len(x.dims) == 2:
            y = g.op("Gemm", x, weight, *filter(None, [bias]), transB=1)
        else:
            y = g.op("MatMul", x, g.transpose(weight, (1, 0)))
            y = y if bias is None else g.op("Add", y, bias)
        self._projections[y] = x, weight, bias
        return y

    def matmul(self, a: Value, b: Value) -> Value:
        return self.g.op("MatMul", a, self._typed(b))

    def addmm(self, addend: Value, a: Value, b: Value, beta: Any, alpha: Any, *flags: bool) -> Any:
        if any(flags) or len(a.dims) != 2 or len(b.dims) != 2 or not _are_constant(alpha, beta):
            return None
        scales = {k: float(x) for k, x in (("alpha", alpha), ("beta", beta)) if x is not None}
        return (
            self.g.op("Gemm", self._typed(a), self._typed(b), addend, **scales)
            if beta != 0
            else None
        )

    def convolution(
        self, x: Value, weight: Value, bias: Any, sliding: Sliding, groups: int
    ) -> Value:
        operands = map(self._typed, filter(None, (x, weight, bias)))
        return self.g.op("Conv", *operands, group=groups, **_window(weight.dims[2:], sliding))

    def transposed_convolution(
        self, x: Value, weight: Value, bias: Any, sliding: Sliding, groups: int, extra: Ints
    ) -> Value | None:
        if any(more >= stride for more, stride in zip(extra, sliding[0], strict=True)):
            return None
        operands, window = (
            map(self._typed, filter(None, (x, weight, bias))),
            _window(weight.dims[2:], sliding),
        )
        return self.g.op(
            "ConvTranspose", *operands, group=groups, output_padding=list(extra), **window
        )

    # Pooling and resizing

    def extreme_pool(
        self, x: Value, op: str, kernel: Ints, sliding: Sliding, ceil_mode: bool
    ) -> Any:
        window = _pool_window(x, kernel, sliding, ceil_mode)
        return self.g.op("MaxPool", x, **window) if window and op == "maximum" else None

    def average_pool(
        self,
        x: Value,
        kernel: Ints,
        sliding: Sliding,
        ceil_mode: bool,
        counts_padding: bool,
        divisor: Any,
        _: Any,
    ) -> Value | None:
        window, counts_padding = (
            _pool_window(x, kernel, sliding, ceil_mode),
            counts_padding and any(sliding[1]),
        )
        if (
            not window
            or divisor
            or (ceil_mode and counts_padding)
            or max(window.pop("dilations")) > 1
        ):
            return None
        return self.g.op("AveragePool", x, count_include_pad=int(counts_padding), **window)

    def adaptive_average_pool(self, x: Value, shape: Ints, _: Any) -> Value | None:
        if len(x.dims) != len(shape) + 2:
            return None
        if set(shape) == {1}:
            return self.g.op("GlobalAveragePool", x)
        pairs: list[Any] = list(zip(x.dims[2:], self._shape[2:], strict=True))
        if not all(type(a) is type(b) is int and a % b == 0 for a, b in pairs):
            return None
        kernel = [a // b for a, b in pairs]
        return self.g.op("AveragePool", x, kernel_shape=kernel, strides=kernel)

    def resize(
        self, x: Value, shape: Ints, mode: str, align: str, ratios: Any, antialias: Any, _: Any
    ) -> Any:
        """Nearest pixels only for whole factors, since runtimes round others differently."""
        sides = zip(
            ratios or [None] * len(shape), self._input_shape[2:], self._shape[2:], strict=False
        )
        pairs: Any = [ratio or self._ratio(old, new) for ratio, old, new in sides]
        if antialias or len(x.dims) != len(shape) + 2 or len(shape) != 2 or self.g.opset < 13:
            return None
        is_whole = all(type(a) is type(b) is int and b > 0 and b % a == 0 for a, b in pairs)
        if mode == "nearest" and align == "starts" and is_whole:
            how = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        elif mode == "linear" and align in _COORDINATES and (is_whole or not ratios):
            how = {"coordinate_transformation_mode": _COORDINATES[align]}
        else:
            return None
        if is_whole:
            scales = self.g.constant([1, 1, *[b // a for a, b in pairs]], FLOAT32)
            return self.g.op("Resize", x, None, scales, mode=mode, **how)
        return self.g.op("Resize", x, None, None, self.g.vector(self._shape), mode=mode, **how)

    def _ratio(self, old: Size, new: Size) -> tuple[Size, Size]:
        """In ints, if a dynamic extent is a whole multiple of the other."""
        factors = range(1, 9) if isinstance(old, Value) else ()
        return next(
            ((1, k) for k in factors if calculate(self.g, "mul", old, k) is new), (old, new)
        )

    # Normalisation

    def batch_norm(
        self, x: Value, weight: Any, bias: Any, mean: Value, var: Value, eps: Any
    ) -> Any:
        if not _fit(mean.dims, eps, weight, bias, var):
            return None
        affine = self._parameter(weight, mean.dims, 1), self._parameter(bias, mean.dims, 0)
        return self.g.op("BatchNormalization", x, *affine, mean, var, epsilon=float(eps))

    def layer_norm(self, x: Value, weight: Any, bias: Any, eps: Any, shape: Ints) -> Value | None:
        if self.g.opset < 17 or not _fit(
            dims := (weight if _has_axes(weight) else x).dims[-len(shape) :], eps, weight, bias
        ):
            return None
        affine = self._parameter(weight, dims, 1), self._parameter(bias, dims, 0)
        return self.g.op("LayerNormalization", x, *affine, axis=-len(shape), epsilon=float(eps))

    def instance_norm(self, x: Value, weight: Any, bias: Any, eps: Any) -> Value | None:
        if not _fit(dims := weight.dims if _has_axes(weight) else x.dims[1:2], eps, weight, bias):
            return None
        affine = self._parameter(weight, dims, 1), self._parameter(bias, dims, 0)
        return self.g.op("InstanceNormalization", x, *affine, epsilon=float(eps))

    def group_norm(self, x: Value, weight: Any, bias: Any, eps: Any, groups: int) -> Value | None:
        if not _fit(weight.dims if _has_axes(weight) else x.dims[1:2], eps, weight, bias):
            return None
        g, plain = self.g, [self._parameter(None, [groups], default) for default in (1, 0)]
        grouped = g.op("Reshape", x, g.constant([0, groups, -1]))
        y = g.reshape(
            g.op("InstanceNormalization", grouped, *plain, epsilon=float(eps)), self._shape
        )
        for op, each in (("Mul", weight), ("Add", bias)):
            if each is not None:
                y = g.op(op, y, g.over_axes("Unsqueeze", each, range(1, len(x.dims) - 1)))
        return y

    # Attention and recurrence

    def attention_weights(
        self, query: Value, key: Value, mask: Any, scale: Any, causal: bool
    ) -> Any:
        if self._dtype is not FLOAT32:
            return None
        weights, is_blind = self._softmax_of_scores(query, key, mask, scale, causal)
        return weights if is_blind is None else where(self.g, is_blind, 0, weights)

    def attention(
        self, query: Value, key: Value, value: Value, mask: Any, scale: Any, causal: bool
    ) -> Value:
        g = self.g
        weights, is_blind = self._softmax_of_scores(query, key, mask, scale, causal)
        y = g.op("MatMul", g.cast(weights, self._dtype), self._typed(value))
        return y if is_blind is None else where(g, is_blind, 0, y)

    def _softmax_of_scores(
        self, query: Value, key: Value, mask: Value | None, scale: Any, causal: bool
    ) -> tuple[Value, Value | None]:
        """Also which queries see no key, and so must get zeros."""
        g, rank = self.g, len(key.dims)
        keys = g.transpose(g.cast(key, FLOAT32), [*range(rank - 2), rank - 1, rank - 2])
        scores = apply(g, "mul", g.op("MatMul", g.cast(query, FLOAT32), keys), scale)
        bias, zero = mask and g.cast(mask, FLOAT32), g.constant(0, FLOAT32)
        if mask is not None and mask.dtype is BOOL:
            bias = where(g, mask, zero, -math.inf)
        if causal:
            rows, columns = (g.arange(g.extent(x, len(x.dims) - 2)) for x in (query, key))
            is_later = apply(g, "lt", g.over_axes("Unsqueeze", rows, [1]), columns)
            bias = where(g, is_later, -math.inf, bias or zero)
        weights = g.op("Softmax", scores if bias is None else g.op("Add", scores, bias), axis=-1)
        if mask is None or bias is None:
            return weights, None
        greatest = g.over_axes("ReduceMax", bias, [-1] if mask.dims or causal else [], keepdims=1)
        return weights, apply(g, "eq", greatest, -math.inf)

    def recurrence(
        self, projected: Value, h: Value, c: Any, weight: Value, bias: Any, *others: Any
    ) -> list[Value] | None:
        projection, lengths, cell, reverse = others
        if projection or lengths or len(projected.dims) != 3 or projected not in self._projections:
            return None
        g, (x, input_weight, input_bias), hidden = (
            self.g,
            self._projections[projected],
            weight.dims[1],
        )
        if not isinstance(hidden, int):
            return None
        rows = g.constant(
            [[hidden * gate + n for gate in _GATE_ORDERS[cell] for n in range(hidden)]]
        )
        biases = [self._parameter(each, weight.dims[:1], 0) for each in (input_bias, bias)]
        w, r, *b = (g.op("Gather", each, rows) for each in (input_weight, weight, *biases))
        state = [g.over_axes("Unsqueeze", each, [0]) for each in filter(None, (h, c))]
        options: dict[str, Any] = {"lstm": {}, "gru": {"linear_before_reset": 1}}.get(
            cell, {"activations": [cell.title()]}
        )
        every, *last = g.ops(
            cell.upper() if cell in ("lstm", "gru") else "RNN",
            [x, w, r, g.op("Concat", *b, axis=1), None, *state],
            [self._dtype] * (1 + len(state)),
            hidden_size=hidden,
            direction="reverse" if reverse else "forward",
            **options,
        )
        return [g.over_axes("Squeeze", every, [1]), *[g.over_axes("Squeeze", x, [0]) for x in last]]

    # Moving and reducing elements

    def take(self, x: Value, positions: Value, axis: int, wraps: bool | None) -> Value | None:
        if not x.dims or positions.dtype is BOOL:
            return None
        g, positions = self.g, self.g.cast(positions, INT64)
        if wraps is False:  # ONNX would count a negative one from the end
            positions = where(g, apply(g, "lt", positions, 0), (1 << 31) - 1, positions)
        return g.op("Gather", x, positions, axis=axis)

    def embedding(self, codes: Value, table: Value, wraps: bool) -> Value | None:
        return self.take(table, codes, 0, wraps)

    def padded_embedding(self, codes: Value, table: Value, *_: Any) -> Value | None:
        return self.take(table, codes, 0, False)

    def concat(self, *parts_and_axis: Any) -> Value | None:
        *parts, axis = parts_and_axis
        return self.g.op("Concat", *map(self._typed, parts), axis=axis)

    def stack(self, *parts_and_axis: Any) -> Value | None:
        *parts, axis = parts_and_axis
        return self.concat(
            *[self.g.over_axes("Unsqueeze", self._typed(x), [axis]) for x in parts], axis
        )

    def mean(self, x: Value, axes: Ints | None, keepdims: bool) -> Value | None:
        chosen = range(len(x.dims)) if axes is None else axes
        return self.g.over_axes("ReduceMean", x, chosen, keepdims=int(keepdims))

    # Activations

    def softmax(self, x: Value, axes: Ints | None, op: str = "Softmax") -> Value | None:
        if axes is None or len(axes) != 1:
            return None
        is_last = axes[0] % len(x.dims) == len(x.dims) - 1
        return self.g.op(op, x, axis=axes[0]) if is_last or self.g.opset >= 13 else None

    def log_softmax(self, x: Value, axes: Ints | None) -> Value | None:
        return self.softmax(x, axes, "LogSoftmax")

    def relu(self, x: Value) -> Value:
        return self.g.op("Relu", x)

    def relu6(self, x: Value) -> Value | None:
        return self.hardtanh(x, 0, 6)

    def hardtanh(self, x: Value, low: Any, high: Any) -> Value | None:
        return (
            self.g.op("Clip", x, self._typed(low), self._typed(high))
            if _are_constant(low, high)
            else None
        )

    def leaky_relu(self, x: Value, slope: Any) -> Value | None:
        return self.g.op("LeakyRelu", x, alpha=float(slope)) if _are_constant(slope) else None

    def hard_sigmoid(self, x: Value) -> Value:
        return self.g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)

    def hard_swish(self, x: Value) -> Value:
        return self.g.op("Mul", x, self.hard_sigmoid(x))

    def sigmoid(self, x: Value) -> Value:
        return self.g.op("Sigmoid", x)

    def silu(self, x: Value) -> Value:
        return self.g.op("Mul", x, self.sigmoid(x))

    def gelu(self, x: Value, approximate: bool) -> Value | None:
        g = self.g
        if g.opset >= 20:
            return g.op("Gelu", x, approximate="tanh" if approximate else "none")
        if approximate:
            return None
        odd = g.op("Erf", g.op("Div", x, self._typed(math.sqrt(2))))  # the form that runtimes fuse
        return g.op("Mul", g.op("Mul", x, g.op("Add", odd, self._typed(1))), self._typed(0.5))


def _are_constant(*operands: Any) -> bool:
    return not any(isinstance(each, Value) for each in operands)


def _has_axes(operand: Any) -> bool:
    return isinstance(operand, Value) and bool(operand.dims)


def _fit(dims: Sequence[Any], eps: Any, *parameters: Any) -> bool:
    """Whether a normalisation has a constant `eps`, and parameters of these static extents."""
    has_shapes = all(x is None or (isinstance(x, Value) and x.dims == dims) for x in parameters)
    return has_shapes and _are_constant(eps) and all(isinstance(each, int) for each in dims)


def _window(kernel: Sequence[Any], sliding: Sliding) -> dict[str, Any]:
    stride, padding, dilation = map(list, sliding)
    known = {"kernel_shape": list(kernel)} if all(isinstance(x, int) for x in kernel) else {}
    return {**known, "strides": stride, "pads": padding * 2, "dilations": dilation}


def _pool_window(
    x: Value, kernel: Ints, sliding: Sliding, ceil_mode: bool
) -> dict[str, Any] | None:
    """`ceil_mode` is more padding at the end, because opsets disagree about its last window."""
    window = _window(kernel, sliding)
    if ceil_mode:
        sides = zip(kernel, *sliding, strict=True)
        window["pads"][len(kernel) :] = [min(p + s - 1, (k - 1) * d) for k, s, p, d in sides]
    fits = all(width < taps for width, taps in zip(window["pads"], kernel * 2, strict=True))
    return window if fits and len(x.dims) == len(kernel) + 2 and len(kernel) <= 3 else None
