"""Saving a function with its weights, and loading it as a module."""

from __future__ import annotations

import os
from typing import Any, Self

from jitloom._capture.serialize import reader, writer
from jitloom._capture.serialize.file_format import Arrays
from jitloom._engine.errors import JitloomError
from jitloom._jittor.jit.front_end import JITTOR
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var

_MODES = {True: "train", False: "eval"}


def save(fn: Any, path: str | os.PathLike[str], input_spec: Any = None) -> None:
    """Write a function or a module, in its present mode, to one file that needs no source.

    `input_spec` has an `InputSpec` for each array and the value of each other argument. Without
    it, the one that `to_static` was given is used.
    """
    writer.save(fn, path, input_spec, JITTOR)


def load(path: str | os.PathLike[str]) -> SavedModule:
    """What `save` has written. A file that is damaged, or too new, raises `CheckpointError`."""
    return SavedModule(*reader.read(path, Module))


class SavedModule(Module):
    """Calls a saved function. Its parameters have their old names, and can be trained.

    If the function depends on the mode, it has only the one that it was saved in.
    """

    def __init__(self, program: reader.SavedProgram, arrays: Arrays) -> None:
        self._program = program
        self._constants: dict[str, Var] = {}
        for name, kind, _ in program.weights:
            weight = Var(arrays[name], arrays[name].dtype.name)
            if kind == "constant":
                self._constants[name] = weight
                continue
            *parents, last = name.split(".")
            owner: Any = self
            for each in parents:
                owner = vars(owner).setdefault(each, Module())
            if kind == "buffer":
                owner.register_buffer(last, weight)
            else:
                setattr(owner, last, weight.start_grad())
        if len(set(program.modes)) == 1:
            self.is_train = program.modes[0]

    def train(self, mode: bool = True) -> Self:
        self._check_mode(mode)
        return super().train(mode)

    def eval(self) -> Self:
        self._check_mode(False)
        return super().eval()

    def _check_mode(self, mode: bool | None) -> None:
        if mode is not None and (not mode) in self._program.modes:
            saved, wanted = _MODES[not mode], _MODES[bool(mode)]
            raise JitloomError(
                f"The saved function may have layers that were saved in {saved} mode, so it "
                f"cannot run in {wanted} mode.",
                hint=f"Leave it in the mode that it loads in, which allows fine-tuning, or "
                f"call {wanted}() on the model and save it again.",
            )

    def _weight(self, name: str, kind: str) -> Any:
        if kind == "constant":
            return self._constants[name]
        found: Any = self
        for each in name.split("."):
            found = getattr(found, each)
        return found

    def execute(self, *args: Any, **keywords: Any) -> Any:
        if self._program.modes:  # a module that holds this one sets the mode directly
            for module in self.modules():
                self._check_mode(vars(module).get("is_train"))
        weights = [self._weight(name, kind) for name, kind, _ in self._program.weights]
        return reader.run(self._program, Var, weights, args, keywords, JITTOR)
