"""The arrays that go into a file, under names that a loaded module can give them."""

from __future__ import annotations

import re
from typing import Any

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.serialize.container import Arrays
from jitloom._engine.runtime.transfer import to_numpy
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.handle import TensorBase


class Weights:
    def __init__(self, front_end: FrontEnd, module: Any) -> None:
        self.arrays: Arrays = {}
        self._module_class = front_end.module
        named = {} if module is None else front_end.weights(module)
        self._of_module = {id(x): (name, is_trained) for name, (x, is_trained) in named.items()}
        self._constants = 0

    def add(self, tensor: TensorBase, description: str) -> dict[str, Any]:
        """Gives its entry. One that the module does not hold is named for how it was reached."""
        name, is_trained = self._of_module.get(
            id(tensor), (description, not tensor._grad_fn.stopped)
        )
        name = self._free_name(name)
        self.arrays[name] = tensor._read()
        return {"name": name, "kind": "parameter" if is_trained else "buffer"}

    def add_constant(self, value: Value) -> dict[str, Any]:
        name = f"jitloom:constant:{self._constants}"
        self._constants += 1
        self.arrays[name] = to_numpy(value)
        return {"name": name, "kind": "constant"}

    def _free_name(self, wanted: str) -> str:
        """Dotted, so that each part can be an attribute of a module."""
        parts = [each.lstrip("_") or "p" for each in re.findall(r"\w+", wanted) if each != "_items"]
        name = ".".join(f"{each}_" if hasattr(self._module_class, each) else each for each in parts)
        while any(_collide(name, other) for other in self.arrays):
            name = f"more_{name}" if "more" in self.arrays else f"more.{name}"
        return name


def _collide(a: str, b: str) -> bool:
    """An attribute cannot be both an array and a module."""
    return f"{a}.".startswith(f"{b}.") or b.startswith(f"{a}.")
