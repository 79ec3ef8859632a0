"""Saving and exporting a function with its weights, and loading it as a module."""

from __future__ import annotations

import os
from typing import Any, Self

from numpy.typing import NDArray

from jitloom._capture.serialize import reader, writer
from jitloom._capture.serialize.file_format import Arrays
from jitloom._capture.serialize.loaded import LoadedModule
from jitloom._interop import exporting
from jitloom._jittor.jit.front_end import JITTOR
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var


def save(fn: Any, path: str | os.PathLike[str], input_spec: Any = None) -> None:
    """Write a function or a module, in its present mode, to one file that needs no source.

    `input_spec` has an `InputSpec` for each array and the value of each other argument, in a list
    or by keyword in a dict. Without it, the one that `to_static` was given is used.
    """
    writer.save(fn, path, input_spec, JITTOR)


def export(
    model: Any, path: str | os.PathLike[str], input_spec: Any = None, **options: Any
) -> None:
    """Write a model for another runtime, in the format that the suffix of `path` names.

    `model` is a function or a module of either front end, with an `input_spec` as for `jit.save`,
    or else the path of a saved graph. docs/deployment.md has each format's `options`.
    """
    exporting.export(model, path, input_spec, JITTOR, **options)


def load(path: str | os.PathLike[str]) -> SavedModule:
    """What `save` has written. A file that is damaged, or too new, raises `CheckpointError`."""
    return SavedModule(*reader.read(path, Module))


class SavedModule(LoadedModule, Module):
    """Calls a saved function. Its parameters have their old names, and can be trained.

    If the function depends on the mode, it has only the one that it was saved in.
    """

    def __init__(self, program: reader.SavedProgram, arrays: Arrays) -> None:
        self._add_weights(program, arrays, JITTOR)
        if len(set(program.modes)) == 1:
            self.is_train = program.modes[0]

    def _tensor(self, array: NDArray[Any], *, is_trained: bool) -> Var:
        weight = Var(array, array.dtype.name)
        return weight.start_grad() if is_trained else weight

    def train(self, mode: bool = True) -> Self:
        self._check_mode(mode)
        return super().train(mode)

    def eval(self) -> Self:
        self._check_mode(False)
        return super().eval()

    def execute(self, *args: Any, **keywords: Any) -> Any:
        if self._program.modes:  # a module that holds this one sets the mode directly
            for module in self.modules():
                self._check_mode(vars(module).get("is_train"))
        return self._run(JITTOR, args, keywords)
