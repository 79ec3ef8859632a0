"""Dynamic quantisation, as `jitloom.quantize` does it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from jitloom.quantization._models import quantize_layers
from jitloom.torch import nn
from jitloom.torch._compat.absent import absent, unsupported
from jitloom.torch._tensor.dtypes import LISTED

__all__ = ["default_dynamic_qconfig", "per_channel_dynamic_qconfig", "quantize_dynamic"]

M = TypeVar("M", bound=nn.Module)


class _DynamicConfig(NamedTuple):
    dtype: Any


default_dynamic_qconfig = per_channel_dynamic_qconfig = _DynamicConfig(LISTED["qint8"])
_DEFAULT = nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell, nn.RNNCell, nn.GRUCell


def quantize_dynamic(
    model: M,
    qconfig_spec: Any = None,
    dtype: Any = LISTED["qint8"],
    mapping: Any = None,
    inplace: bool = False,
) -> M:
    """The model in evaluation mode, with the weights of some layers in int8 by groups.

    `qconfig_spec` has their classes, or names of modules that they lie in: as a set, or as a dict
    in which None leaves one out. By default they are the linear and the recurrent layers.
    """
    spec = _DEFAULT if qconfig_spec is None else qconfig_spec
    if not isinstance(spec, Mapping):
        if dtype is not LISTED["qint8"]:
            raise unsupported(f"quantize_dynamic to {dtype}")
        spec = dict.fromkeys(spec, default_dynamic_qconfig)
    if mapping is not None:
        raise unsupported("quantize_dynamic with a mapping")
    if not all(each is None or each == default_dynamic_qconfig for each in spec.values()):
        raise unsupported("quantize_dynamic with a qconfig of its own")
    model = model if inplace else copy.deepcopy(model)
    quantize_layers(model, dict.fromkeys(_chosen(model, "", spec, None)))
    return model.eval()


def _chosen(module: nn.Module, path: str, spec: Mapping[Any, Any], above: Any) -> Iterator[Any]:
    """A name overrules a class, and either of them the modules above."""
    config = spec.get(path, spec.get(type(module), above))
    is_named_table = type(module) is nn.Embedding and (path in spec or nn.Embedding in spec)
    if config is not None and (type(module) in _DEFAULT or is_named_table):
        yield module
    for name, child in module.named_children():
        yield from _chosen(child, f"{path}.{name}" if path else name, spec, config)


__getattr__ = absent(__name__)
