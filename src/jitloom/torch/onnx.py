"""`torch.onnx.export`, on the exporter of `jitloom.export`."""

from __future__ import annotations

import enum
import inspect
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from jitloom._engine.layers.trees import tree_leaves, tree_map
from jitloom.torch._compat.absent import publish_module, unsupported
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.compiler import _EXPORTER, _exporting

_UNSUPPORTED = {
    "custom_translation_table": None,
    "report": False,
    "verify": False,
    "profile": False,
    "dump_exported_program": False,
    "artifacts_dir": ".",
    "export_params": True,
    "keep_initializers_as_inputs": False,
    "custom_opsets": None,
    "export_modules_as_functions": False,
    "autograd_inlining": True,
}
"""The arguments of `export` that can only have their defaults."""


class TrainingMode(enum.Enum):
    EVAL, PRESERVE, TRAINING = range(3)


class OperatorExportTypes(enum.Enum):
    ONNX, ONNX_ATEN, ONNX_ATEN_FALLBACK, ONNX_FALLTHROUGH = range(4)


class ONNXProgram:
    """What `export` returns."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def model_proto(self) -> Any:
        return self._model.proto()

    def optimize(self) -> None:
        """Equal nodes are merged already, and dead ones dropped."""

    def save(
        self, destination: str | os.PathLike[str], *, external_data: bool | None = None
    ) -> None:
        """By default, the weights go into a file beside it if they pass 2 GB."""
        self._model.save(Path(destination), external_data)


def is_in_onnx_export() -> bool:
    return _EXPORTER.get() == "onnx"


def export(
    model: Any,
    args: Any = (),
    f: str | os.PathLike[str] | IO[bytes] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    verbose: bool | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamo: bool = True,
    external_data: bool = True,
    dynamic_shapes: Any = None,
    optimize: bool = True,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    training: TrainingMode = TrainingMode.EVAL,
    operator_export_type: OperatorExportTypes = OperatorExportTypes.ONNX,
    do_constant_folding: bool = True,
    **others: Any,
) -> ONNXProgram | None:
    """Write a module, a traced or loaded one, or an `ExportedProgram` as ONNX.

    `external_data` lets weights past 2 GB go into a file beside it. As in PyTorch, only
    `dynamo=False` sets the mode that `training` names, and takes a last dict in `args` as keywords.
    """
    # They need the optional `onnx` package, or `nn`, which takes a while to import.
    from jitloom._capture.serialize.loaded import LoadedModule  # noqa: PLC0415
    from jitloom._interop.exporting import exported  # noqa: PLC0415
    from jitloom._interop.onnx.writer import OnnxModel  # noqa: PLC0415
    from jitloom.torch._compat.compile import PYTORCH  # noqa: PLC0415
    from jitloom.torch.export import ExportedProgram  # noqa: PLC0415

    _refuse_others(others, operator_export_type)
    names, axes = [input_names or (), output_names or ()], _by_axis(dynamic_axes or {})
    model, signature = model.module() if isinstance(model, ExportedProgram) else model, None
    if not isinstance(model, LoadedModule):  # which has its inputs, and its layers by name
        signature = _signature(model, args, kwargs or {}, dynamo, dynamic_shapes, names[0], axes)
    with _exporting("onnx"), _in_mode(model, TrainingMode.PRESERVE if dynamo else training):
        found = exported(model, signature, PYTORCH, *names)
    if signature is None:
        found = found.with_axis_names(axes)
    for name in axes.keys() - found.names:
        warnings.warn(f"dynamic_axes names {name!r}, which is no input or output.", stacklevel=2)
    built = OnnxModel(found, opset_version, output_axes=axes)
    if isinstance(f, str | os.PathLike):
        built.save(Path(f), None if external_data else False)
    elif f is not None:
        f.write(built.proto().SerializeToString())
    if verbose:
        print(built.listing())
    return ONNXProgram(built) if dynamo else None


def _refuse_others(others: Mapping[str, Any], export_type: OperatorExportTypes) -> None:
    for name, value in others.items():
        if name not in _UNSUPPORTED:
            raise TypeError(f"export() got an unexpected keyword argument {name!r}")
        if value is not None and value != _UNSUPPORTED[name] and (value or _UNSUPPORTED[name]):
            raise unsupported(f"{name}={value!r} in onnx.export")
    if export_type is OperatorExportTypes.ONNX_ATEN:  # the others allow ONNX's own ops
        raise unsupported("ATen's ops in onnx.export")


def _by_axis(dynamic_axes: Mapping[str, Any]) -> dict[str, Mapping[int, str]]:
    return {
        name: axes if isinstance(axes, Mapping) else {n: f"{name}_dynamic_axes_{n}" for n in axes}
        for name, axes in dynamic_axes.items()
    }


def _signature(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any],
    dynamo: bool,
    dynamic_shapes: Any,
    input_names: Sequence[str],
    axes: Mapping[str, Mapping[int, str]],
) -> Any:
    from jitloom.torch._compat.dynamic_shapes import signature_for  # noqa: PLC0415

    function, args = getattr(model, "forward", model), args if isinstance(args, tuple) else (args,)
    if args and isinstance(args[-1], dict) and not (dynamo or kwargs):
        *args, kwargs = args
    parameters = list(inspect.signature(function).parameters)
    order = sorted(kwargs, key=lambda name: [*parameters, name].index(name))
    if not dynamo:
        kwargs = {name: kwargs[name] for name in order}
    if dynamic_shapes is None and axes:
        given, own = [*args, *kwargs.values()], [*parameters[: len(args)], *kwargs]
        defaults = [
            name
            for name, x in zip(own, given, strict=False)
            for y in tree_leaves(x)
            if isinstance(y, Tensor)
        ]
        names = iter([*input_names, *defaults[len(input_names) :]])
        dynamic_shapes = tree_map(
            lambda x: axes.get(next(names, "")) if isinstance(x, Tensor) else None, given
        )
    return replace(signature_for(function, args, kwargs, dynamic_shapes), bounds={})


@contextmanager
def _in_mode(model: Any, mode: TrainingMode) -> Iterator[None]:
    changes = mode is not TrainingMode.PRESERVE and hasattr(model, "modules")
    before = {each: each.training for each in model.modules()} if changes else {}
    try:
        if changes:
            model.train(mode is TrainingMode.TRAINING)
        yield
    finally:
        for module, was_training in before.items():  # parents first, whose `train` sets all below
            if module.training != was_training:
                module.train(was_training)


publish_module(globals())
