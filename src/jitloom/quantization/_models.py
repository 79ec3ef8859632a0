"""Which of a model's weights are quantised, and how."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jitloom._alias import front_end
from jitloom._engine.backends.base import META
from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import compute
from jitloom.quantization._layers import Mode, QuantizedLayer, convert
from jitloom.quantization._tensor import BITS, QuantizedTensor

M = TypeVar("M")


class _FrontEnd(NamedTuple):
    nn: Any
    tensor: Any
    method: str
    """The one that a module defines."""


class _Layer(NamedTuple):
    module: Any
    weights: dict[str, Any]
    mode: Mode = "own"
    is_transposed: bool = False


def quantize(model: M, scheme: str, *, exclude: Iterable[str] = (), weight_only: bool = False) -> M:
    """Store the linear and embedding weights of `model` as "int8" or "int4", in place.

    Linear layers then round their inputs to int8 and multiply integers, unless `weight_only`.
    `exclude` has names or shell patterns of modules that stay as they are, with all below them.
    """
    refuse_capture("it quantises a model")
    if not isinstance(scheme, str) or scheme not in BITS:
        raise ValueError(f"quantize has the schemes 'int8' and 'int4', but got {scheme!r}.")
    front = _front_end_of(model)
    modules = dict(model.named_modules())  # type: ignore[attr-defined]
    kept = _excluded(modules, [exclude] if isinstance(exclude, str) else exclude)
    kept_storages = {id(x._storage) for module in kept for x in _parameters(module).values()}
    probed: dict[Any, bool | None] = {}
    found = (_as_layer(module, front, probed) for module in modules.values())
    layers = [each for each in found if each and kept_storages.isdisjoint(_storages(each))]
    if weight_only:
        layers = [each._replace(mode="own") for each in layers]
    _convert_all(model, _with_tied(layers, modules.values()), scheme, front)
    return model


def quantize_layers(model: Any, modules: Iterable[Any]) -> None:
    """In int8, all the matrices of just these modules, whatever else holds them."""
    front = _front_end_of(model)
    found = (_as_layer(each, front, {}) or _Layer(each, _matrices(each)) for each in modules)
    _convert_all(model, [each for each in found if each.weights], "int8", front)


def _front_end_of(model: Any) -> _FrontEnd:
    if "jitloom.torch" in sys.modules and isinstance(model, front_end("torch").nn.Module):
        return _FrontEnd(front_end("torch").nn, front_end("torch").Tensor, "forward")
    if isinstance(model, front_end("jittor").Module):
        return _FrontEnd(front_end("jittor").nn, front_end("jittor").Var, "execute")
    kind = f"{type(model).__module__}.{type(model).__name__}"
    raise TypeError(f"quantize takes a module of jitloom or of jitloom.torch, not a {kind}.")


def _excluded(modules: dict[str, Any], patterns: Iterable[str]) -> list[Any]:
    found = []
    for pattern in patterns:
        matches = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"quantize was told to exclude {pattern!r}, which names no module.")
        found += [below for module in matches for below in module.modules()]
    return found


def _parameters(module: Any) -> dict[str, Any]:
    return dict(module.named_parameters(recurse=False))


def _matrices(module: Any) -> dict[str, Any]:
    if isinstance(module, QuantizedLayer):
        return {}
    return {
        name: x
        for name, x in _parameters(module).items()
        if x.ndim == 2 and 0 not in x.shape and x._stored.type.dtype.is_float
        if getattr(x, "_parts", None) is None
    }


def _storages(layer: _Layer) -> list[int]:
    return [id(x._storage) for x in layer.weights.values()]


def _as_layer(module: Any, front: _FrontEnd, probed: dict[Any, bool | None]) -> _Layer | None:
    nn, matrices = front.nn, _matrices(module)
    if isinstance(module, nn.MultiheadAttention):
        return _Layer(module, matrices) if matrices else None
    if "weight" not in matrices:
        return None
    weights = {"weight": matrices["weight"]}
    if isinstance(module, nn.Embedding):  # `max_norm` writes to the table
        return _Layer(module, weights) if getattr(module, "max_norm", None) is None else None
    if getattr(type(module), front.method) is getattr(nn.Linear, front.method):
        return _Layer(module, weights, "linear")
    key = type(module), *((name, tuple(x.shape)) for name, x in _parameters(module).items())
    if key not in probed:
        probed[key] = _is_transposed_linear(module, front)
    if (is_transposed := probed[key]) is not None:
        return _Layer(module, weights, "rounded", is_transposed)
    return _Layer(module, weights) if isinstance(module, nn.Linear) else None


def _is_transposed_linear(module: Any, front: _FrontEnd) -> bool | None:
    """True if it computes `x @ weight + bias`, False for `x @ weight.T + bias`, and else None.

    A copy is tried on small integers, whose sums are exact.
    """
    own = _parameters(module)
    if list(module.children()) or not own.keys() <= {"weight", "bias"}:
        return None
    draw: Any = partial(np.random.default_rng(0).integers, -3, 4, dtype=np.int8)
    arrays = {name: draw(tuple(x.shape)).astype(np.float32) for name, x in own.items()}
    stand_ins = {id(x): front.tensor._from_numpy(arrays[k], FLOAT32) for k, x in own.items()}
    for is_transposed, matrix in (True, arrays["weight"]), (False, arrays["weight"].T):
        x = draw((2, len(matrix))).astype(np.float32)
        try:
            run = getattr(copy.deepcopy(module, dict(stand_ins)), front.method)
            found = run(front.tensor._from_numpy(x, FLOAT32))._read()
            if np.array_equal(found, x @ matrix + arrays.get("bias", 0)):
                return is_transposed
        except Exception:  # whatever it raises, it is no linear layer of that width
            continue
    return None


def _with_tied(layers: list[_Layer], modules: Iterable[Any]) -> list[_Layer]:
    """`layers`, and the other modules that hold one of their weights."""
    chosen = {id(each.module) for each in layers}
    storages = {storage for each in layers for storage in _storages(each)}
    others = (
        _Layer(module, {k: x for k, x in _matrices(module).items() if id(x._storage) in storages})
        for module in modules
        if id(module) not in chosen
    )
    return layers + [each for each in others if each.weights]


def _convert_all(model: Any, layers: Sequence[_Layer], scheme: str, front: _FrontEnd) -> None:
    """The model changes only once all has been computed."""
    if not layers:
        raise ValueError(
            f"This {type(model).__name__} has no linear or embedding weight to quantise. "
            "They may be excluded, or quantised already."
        )
    if any(hasattr(type(each.module), "_unconverted_class") for each in layers):
        # It shares its members with the plain layer, whose class cannot be changed from here.
        raise ValueError("A layer that is compiled on its own must be quantised before that.")
    # Reading a weight may give it another storage, so its ties are found first.
    ties: dict[int, list[tuple[_Layer, str]]] = {}
    for layer in layers:
        for name, storage in zip(layer.weights, _storages(layer), strict=True):
            ties.setdefault(storage, []).append((layer, name))
    for uses in ties.values():
        (first, name), owners = uses[0], [layer for layer, _ in uses]
        made = _quantized(first.weights[name], owners, scheme, front)
        for layer, name in uses:
            layer.weights[name] = made
    for module, weights, mode, is_transposed in layers:
        agrees = all(x.is_transposed == is_transposed for x in weights.values())
        convert(module, front.method, weights, mode if agrees else "own")
    PLACEMENT.device.release_cache()


def _quantized(weight: Any, owners: list[_Layer], scheme: str, front: _FrontEnd) -> QuantizedTensor:
    # A table that is also the output layer gives the logits, where four bits cost the most.
    is_output = {isinstance(x.module, front.nn.Embedding) for x in owners} == {True, False}
    is_transposed = all(each.is_transposed for each in owners)
    made = QuantizedTensor._of(
        front.tensor, weight, "int8" if is_output else scheme, is_transposed=is_transposed
    )
    if made.codes._stored.device is not META:
        compute([made.codes._stored, made.scales._stored])
    return made
