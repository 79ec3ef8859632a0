"""The ops that a file names beside their primitives, so that an exporter can use its own."""

from __future__ import annotations

from typing import Any, NamedTuple

from jitloom._capture.program.instructions import Edge, Op, Unread
from jitloom._capture.program.numbers import Number
from jitloom._capture.replay.segments import Segment
from jitloom._capture.serialize.file_format import encode_scalar, of_type, position, scalar
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ops import (
    activations,
    attention,
    convolution,
    embedding,
    indexing,
    manipulation,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    vision,
)

LAYERS: dict[str, tuple[Composite[..., Any], str]] = {
    "linear": (products.linear, ""),
    "matmul": (products.matmul, ""),
    "addmm": (products.addmm, "ignores_addend sums_batch"),
    "convolution": (convolution.convolution, "sliding groups"),
    "transposed_convolution": (convolution.transposed_convolution, "sliding groups output_padding"),
    "extreme_pool": (pooling.extreme_pool, "op kernel sliding ceil_mode"),
    "average_pool": (
        pooling.average_pool,
        "kernel sliding ceil_mode count_padding divisor truncates",
    ),
    "adaptive_average_pool": (pooling.adaptive_average_pool, "shape fixed"),
    "batch_norm": (normalization.batch_norm_inference, ""),
    "layer_norm": (normalization.layer_norm, "shape"),
    "instance_norm": (normalization.instance_norm, ""),
    "group_norm": (normalization.group_norm, "groups"),
    "attention": (attention.attention, "causal"),
    "attention_weights": (attention.attention_weights, "causal"),
    "recurrence": (recurrent.recurrence, "cell reverse"),
    "embedding": (embedding.embedding, "wrap"),
    "padded_embedding": (embedding.embedding_with_gradient_rules, "by_frequency"),
    "take": (indexing.take, "axis wrap"),
    "concat": (manipulation.concat, "axis"),
    "stack": (manipulation.stack, "axis"),
    "mean": (reductions.mean, "axes keepdims"),
    "resize": (vision.resize, "shape mode align ratios antialias like_pytorch"),
    "softmax": (activations.softmax, "axes"),
    "log_softmax": (activations.log_softmax, "axes"),
    "relu": (activations.relu, ""),
    "relu6": (activations.relu6, ""),
    "leaky_relu": (activations.leaky_relu, ""),
    "hardtanh": (activations.hardtanh, ""),
    "hard_sigmoid": (activations.hard_sigmoid, ""),
    "hard_swish": (activations.hard_swish, ""),
    "sigmoid": (activations.sigmoid, ""),
    "silu": (activations.silu, ""),
    "gelu": (activations.gelu, "approximate"),
}
"""By stored name: the op, and its attributes in their stored order. Neither meaning may change."""
_DEVICE_HINTS = "fused", "tf32"
"""Attributes that only choose how a device computes an op."""
_NAMES = {op: name for name, (op, _) in LAYERS.items()}


class Input(NamedTuple):
    position: int


class Layer(NamedTuple):
    name: str
    operands: tuple[Any, ...]
    """Each an `Input` of the function, a number or None."""
    attributes: tuple[Any, ...]
    """Nested tuples of scalars. One that was left out is None, and a size that varies is -1."""
    outputs: tuple[int, ...]
    """Which of the op's outputs the function gives."""


def encode_layer(op: Op, alone: Segment) -> Any:
    """None unless it is a known layer. `alone` is the segment that has only this op."""
    if (name := _NAMES.get(op.call.op)) is None or Unread in map(type, op.operands):
        return None
    keys, attributes = LAYERS[name][1].split(), dict(op.call.attributes)
    if not attributes.keys() <= {*keys, *_DEVICE_HINTS}:
        return None
    variables = [each.array if type(each) is Edge else each for each in op.operands]
    positions = {id(each): n for n, each in enumerate(alone.inputs)}
    return {
        "name": name,
        "operands": [
            {"input": positions[id(x)]} if id(x) in positions else {"value": encode_scalar(x)}
            for x in variables
        ],
        "attributes": [_encoded(attributes.get(key)) for key in keys],
        "outputs": [op.outputs.index(each) for each in alone.outputs],
    }


def _encoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_encoded, value))
    return -1 if type(value) is Number else encode_scalar(value)


def read_layer(given: Any, inputs: int) -> Layer:
    operands = [
        Input(position(each["input"], inputs)) if "input" in each else scalar(each["value"])
        for each in given["operands"]
    ]
    outputs = tuple([of_type(int, each) for each in given["outputs"]])
    return Layer(
        of_type(str, given["name"]), tuple(operands), _decoded(given["attributes"]), outputs
    )


def _decoded(given: Any) -> Any:
    return tuple(map(_decoded, given)) if type(given) is list else scalar(given)
