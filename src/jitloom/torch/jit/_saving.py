"""Saved graphs as PyTorch's modules. The files are jitloom's own."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jitloom._capture.serialize import file_format, reader
from jitloom._capture.serialize.file_format import Arrays, File
from jitloom._capture.serialize.loaded import LoadedModule
from jitloom._engine.ir.dtypes import dtype_named
from jitloom.torch._compat.compile import PYTORCH
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.parameter import Parameter

_EXTRA = "jitloom:extra:"


class ScriptModule(Module):
    """The base class of modules that were written for TorchScript, and of loaded ones."""

    __module__ = "jitloom.torch.jit"


class SavedModule(LoadedModule, ScriptModule):
    """Calls a saved graph. Its parameters have their old names, and can be trained."""

    def __init__(self, program: reader.SavedProgram, arrays: Arrays) -> None:
        super().__init__()
        self._add_weights(program, arrays, PYTORCH)
        for module in self.modules():
            module.training = program.document.get("was_training", True in program.modes) is True

    def _tensor(self, array: NDArray[Any], *, is_trained: bool) -> Tensor:
        weight = Tensor._from_numpy(array, dtype_named(array.dtype.name))
        return Parameter(weight) if is_trained else weight

    def train(self, mode: bool = True) -> Self:
        self._check_mode(mode)
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(PYTORCH, args, kwargs)

    def save(self, f: File, _extra_files: Mapping[str, str | bytes] | None = None) -> None:
        write(f, self._program.document, self._arrays(), _extra_files)


def write(
    file: File, document: dict[str, Any], arrays: Arrays, extra: Mapping[str, str | bytes] | None
) -> None:
    contents = {k: x.encode() if isinstance(x, str) else x for k, x in (extra or {}).items()}
    named = {_EXTRA + name: np.frombuffer(content, np.uint8) for name, content in contents.items()}
    file_format.write_file(file, document, arrays | named)


def read(
    file: File, extra: MutableMapping[str, Any] | None
) -> tuple[SavedModule, dict[str, bytes]]:
    """Also gives all extra files. Those that `extra` names are put there."""
    program, arrays = reader.read(file, Module)
    found = {k.removeprefix(_EXTRA): x.tobytes() for k, x in arrays.items() if k.startswith(_EXTRA)}
    if extra is not None:
        extra.update({name: found[name] for name in extra if name in found})
    return SavedModule(program, arrays), found
