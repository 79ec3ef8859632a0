"""What the modules that each front end makes of a saved program have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.serialize import reader
from jitloom._capture.serialize.file_format import Arrays
from jitloom._capture.serialize.reader import SavedProgram
from jitloom._engine.errors import JitloomError

_MODES = {True: "train", False: "eval"}


class LoadedModule:
    """A base class, beside a front end's `Module`. The weights keep their names."""

    _program: SavedProgram
    _constants: dict[str, Any]

    def _add_weights(self, program: SavedProgram, arrays: Arrays, front_end: FrontEnd) -> None:
        self._program, self._constants = program, {}
        for name, kind, _ in program.weights:
            weight = self._tensor(arrays[name], is_trained=kind == "parameter")
            if kind == "constant":
                self._constants[name] = weight
                continue
            *parents, last = name.split(".")
            owner: Any = self
            for each in parents:
                if not hasattr(owner, each):
                    setattr(owner, each, front_end.module())
                owner = getattr(owner, each)
            if kind == "buffer":
                owner.register_buffer(last, weight)
            else:
                setattr(owner, last, weight)

    def _tensor(self, array: NDArray[Any], *, is_trained: bool) -> Any:
        raise NotImplementedError

    def _weights(self) -> list[Any]:
        weights = []
        for name, kind, _ in self._program.weights:
            found: Any = self._constants[name] if kind == "constant" else self
            for each in () if kind == "constant" else name.split("."):
                found = getattr(found, each)
            weights.append(found)
        return weights

    def _arrays(self) -> Arrays:
        """The weights as they are now."""
        pairs = zip(self._program.weights, self._weights(), strict=True)
        return {weight.name: tensor._read() for weight, tensor in pairs}

    def _run(self, front_end: FrontEnd, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        kind, rows = front_end.tensor_class, front_end if front_end.has_rows else None
        return reader.run(self._program, kind, self._weights(), args, keywords, rows)

    def _check_mode(self, mode: bool | None) -> None:
        if mode is not None and (not mode) in self._program.modes:
            saved, wanted = _MODES[not mode], _MODES[bool(mode)]
            raise JitloomError(
                f"The saved function may have layers that were saved in {saved} mode, so it "
                f"cannot run in {wanted} mode.",
                hint=f"Leave it in the mode that it loads in, which allows fine-tuning, or "
                f"call {wanted}() on the model and save it again.",
            )
