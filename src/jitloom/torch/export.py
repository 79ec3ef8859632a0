"""`torch.export` on saved graphs. The files are jitloom's; for other runtimes, see `torch.onnx`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from jitloom._capture.serialize import reader, writer
from jitloom._capture.serialize.file_format import File
from jitloom.torch._compat.absent import declare_absent, publish_module, unsupported
from jitloom.torch._compat.compile import PYTORCH
from jitloom.torch._compat.dynamic_shapes import Dim as Dim
from jitloom.torch._compat.dynamic_shapes import signature_for
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.compiler import _exporting
from jitloom.torch.jit import _saving
from jitloom.torch.nn.modules.module import Module


class ExportedProgram:
    """A captured program with a copy of its weights."""

    def __init__(self, module: _saving.SavedModule, example_inputs: Any = None) -> None:
        self._module, self.example_inputs = module, example_inputs

    def module(self) -> Module:
        return self._module

    @property
    def state_dict(self) -> dict[str, Any]:
        return dict(self._module.state_dict(keep_vars=True))

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return self._module.named_parameters()

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return self._module.named_buffers()

    def parameters(self) -> Iterator[Tensor]:
        return self._module.parameters()

    def buffers(self) -> Iterator[Tensor]:
        return self._module.buffers()


declare_absent(
    ExportedProgram, "graph graph_module graph_signature range_constraints run_decompositions"
)


def dims(*names: str, min: int | None = None, max: int | None = None) -> tuple[Dim, ...]:
    """A `Dim` for each name."""
    return tuple([Dim(name, min=min, max=max) for name in names])


def export(
    mod: Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = False,
    preserve_module_call_signature: tuple[str, ...] = (),
    prefer_deferred_runtime_asserts_over_guards: bool = False,
) -> ExportedProgram:
    """Capture `mod` in its present mode. Every capture is strict, and checks sizes as it runs."""
    if not isinstance(mod, Module) or not isinstance(args, tuple):
        kinds = f"{type(mod).__name__} and a {type(args).__name__}"
        raise TypeError(f"export takes a module and a tuple, but got a {kinds}.")
    if preserve_module_call_signature:
        raise unsupported("preserve_module_call_signature")
    signature = signature_for(mod.forward, args, kwargs or {}, dynamic_shapes)
    with _exporting("export"):
        document, arrays = writer.serialized(mod, signature, PYTORCH)
    module = _saving.SavedModule(reader.parsed(document, arrays, Module), arrays)
    return ExportedProgram(module, (args, dict(kwargs or {})))


def save(ep: ExportedProgram, f: File, *, extra_files: Mapping[str, Any] | None = None) -> None:
    """Write it as a saved graph, which `jit.load` of either front end opens too."""
    if not isinstance(ep, ExportedProgram):
        raise TypeError(f"save takes an ExportedProgram, but got a {type(ep).__name__}.")
    ep._module.save(f, extra_files)


def load(f: File, *, extra_files: MutableMapping[str, Any] | None = None) -> ExportedProgram:
    """`extra_files` gets the text of those that were saved."""
    module, found = _saving.read(f, None)
    if extra_files is not None:
        extra_files.update({name: content.decode() for name, content in found.items()})
    return ExportedProgram(module)


publish_module(globals(), "Dim")
