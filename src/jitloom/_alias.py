"""Second names for modules: `import jittor` and `import torch`, and the public paths."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from jitloom._pickle_paths import set_public_module

PACKAGES = {"jittor": "jitloom", "torch": "jitloom.torch"}
"""The package that stands in for each name."""
ALIAS_PACKAGES = Path(__file__).with_name("_alias_packages")
"""A folder for each name, laid out as site-packages is: a package that calls `redirect`, and its
metadata. A Python that has these on its path needs no other set-up, and pays nothing at start."""


def alias(name: str) -> None:
    """Make `import jittor` or `import torch`, submodules too, give jitloom's from now on."""
    if name not in PACKAGES:
        known = " or ".join(map(repr, PACKAGES))
        raise ValueError(f"jitloom cannot stand in for {name!r}; use {known}.")
    if any(isinstance(finder, _Alias) and finder.name == name for finder in sys.meta_path):
        return
    if sys.modules.get(name) is not None:
        raise RuntimeError(f"{name} is already imported. Call alias({name!r}) before importing it.")
    sys.modules.pop(name, None)
    sys.meta_path.insert(0, _Alias(name))


def alias_with_children(name: str) -> None:
    """`alias`, also for each Python that inherits this process's environment or `sys.path`."""
    alias(name)
    folder = str(ALIAS_PACKAGES / name)
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, inherited]) if inherited else folder
    sys.path.insert(0, folder)  # `multiprocessing` overwrites a child's path with this one


def redirect(name: str) -> None:
    """Replace the alias package `name`, which is being imported, with jitloom's."""
    finder = _Alias(name)
    finder.exec_module(sys.modules[name])
    sys.meta_path.insert(0, finder)


def front_end(name: str) -> ModuleType:
    """A front end's public package, for the other one to hand a tensor over to."""
    return importlib.import_module(PACKAGES[name])


def publish(name: str) -> None:
    """Make the public path `name` the very module of `_jittor` that it has just re-exported.

    With one module under both names, the front end sees a patch such as `nn.Conv = ...`, and the
    paths of its submodules need no files. Those are public if they have an `__all__`. A package
    without one exports all that it imports, apart from its other submodules.
    """
    private = name.replace(".", "._jittor.", 1)
    modules = {
        name + key.removeprefix(private): module
        for key, module in sys.modules.copy().items()
        if f"{key}.".startswith(f"{private}.")
    }
    namespace = vars(modules[name])
    hidden = [module for module in modules.values() if "__all__" not in vars(module)]
    names = [k for k, v in namespace.items() if k[0] != "_" and not any(v is m for m in hidden)]
    namespace.setdefault("__all__", names)
    sys.modules.update(modules)
    # Also for those that it uses, whose objects it may hold. They are listed as they were finished,
    # so a module names its own classes before another that re-exports them.
    for key, module in sys.modules.copy().items():
        if key.startswith("jitloom._jittor."):
            top, _, inner = key.removeprefix("jitloom._jittor.").partition(".")
            if (not inner or "__all__" in vars(module)) and top in _public_modules():
                set_public_module(vars(module), key.replace("._jittor", "", 1))


@cache
def _public_modules() -> set[str]:
    return {path.stem for path in Path(__file__).parent.glob("*.py")}


class _Alias:
    """A finder and loader. Both names lead to one module, so there is one `Var` and one `flags`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _real_name(self, name: str) -> str:
        return PACKAGES[self.name] + name.removeprefix(self.name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.name:
            return None
        real = importlib.util.find_spec(self._real_name(name))
        if real is None:
            if self.name == "torch":  # its users cannot be expected to know what is here
                raise ModuleNotFoundError(f"jitloom does not have {name} yet.", name=name)
            return None
        spec = ModuleSpec(name, self, origin=real.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def find_distributions(self, context: Any) -> list[Any]:
        """Libraries ask `importlib.metadata` whether PyTorch is installed, and which release."""
        if self.name != "torch" or context.name != self.name or context.path != sys.path:
            return []
        return [importlib.import_module("jitloom.torch._compat.metadata").Distribution()]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # Swapping out the placeholder leaves the real module's spec as it is.
        real = self._real_name(module.__name__)
        sys.modules[module.__name__] = importlib.import_module(real)
        if module.__name__ == "torch":  # libraries check paths such as "torch.nn" against it
            sys.modules[real].__name__ = "torch"
        # Importing a submodule again would bind it over a function of its name, as `alexnet` is.
        for name, loaded in list(sys.modules.items()):
            if name.startswith(f"{real}."):
                sys.modules.setdefault(module.__name__ + name.removeprefix(real), loaded)
