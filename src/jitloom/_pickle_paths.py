"""The paths by which pickles name jitloom's classes and functions.

A new pickle names a public path (`set_public_module`), or one under `jitloom.stored` for a private
class (`stored`), so moving code changes no file. An old one may name a private module that is gone.
Importing such a name gives a stand-in that looks attributes up where they are public, so that plain
`pickle.loads` finds them too.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

_OLD_MODULES: dict[tuple[str, ...], dict[str, str]] = {
    (): {"": "stored"},
    ("", ".nn", ".init", ":Var"): {
        "": "_alias",
        "._engine": "errors",
        "._var": """adopting arithmetic assigning casts complex_number creation custom_code
            custom_ops dtypes exchange execution fetching files flags function gradients hooks
            housekeeping images indexing inspection joining matrices meta mpi nano_vector
            numpy_code ordering placement points random_state rearranging reductions sampling
            scopes searching shaping special tensor""",
    },
    (".init",): {"._var": "initialisers", "._engine.maths": "gains"},
    (".nn", ".optim", ""): {
        ".nn": """_activations _attention _backward_hooks _containers _convolution _ctc _dropout
            _embedding _hooks _linear _losses _module _normalization _padding _patches _pooling
            _recurrent _resampling _skip_init""",
        ".optim": "_optimizer _rules _schedule",
    },
    (".transform",): {".transform": "_colour _combining _conversion _geometry _warping"},
    (".dataset",): {".dataset": "_base _shuffling _sources", ".loading": "_failures"},
    (".models.inception",): {".models": "_parts"},
    (".jit",): {
        ".jit": "_api _front_end _saving",
        ".static": "_errors _function _marks _modules _spec",
    },
    (".checkpoint",): {".checkpoint": "_errors _placeholder"},
    (".cli",): {".cli": "_main"},
    (".distributed",): {"._engine.devices.job": "errors"},
    (".insight", ""): {
        ".insight": "_explain _memory _memory_info _nan _peak_memory _profile _profiler _stats"
    },
    (".torch", ".torch.random", ".torch.overrides"): {
        ".torch": """_compiling _device _dispatch _dtypes _generator _grad_modes _reordered
            _scientific _short_time"""
    },
    (".torch.linalg",): {".torch": "_norms", "._engine.handles": "routines"},
    (".torch.autograd", ".torch.autograd.function", ".torch.autograd.graph"): {
        ".torch.autograd": "_anomaly _backward _checking _function _methods _nodes _variable"
    },
    (".torch.cuda",): {".torch.cuda": "_properties _streams"},
    (".torch.distributed",): {".torch.distributed": "_collectives _group"},
    (".torch.distributions", ".torch.distributions.utils"): {
        ".torch.distributions": "_base _continuous _derived _discrete _located _multivariate"
    },
    (".torch.nn.functional",): {
        ".torch.nn.functional": """_activations _attention _convolution _dropout _embedding _losses
            _normalization _resampling"""
    },
    (".torch.nn.modules.module",): {".torch.nn.modules": "_hooks _state"},
    (".torch.optim.lr_scheduler",): {".torch.optim.lr_scheduler": "_base _cycles _decays _plateau"},
    (".torch.utils",): {".torch.utils": "_swapping"},
    (".torch.utils.data",): {".torch.utils.data._utils": "collate"},
}
"""By the public namespaces to search, in order: old packages and their modules. All are relative to
`jitloom`. These are stored names, which no move changes."""

_NOT_PUBLIC = {
    "BackwardHooks": "jitloom._jittor.nn.hooks.BackwardHooks",
    "Global": "jitloom.checkpoint._placeholders.Global",
    "HookHandle": "jitloom._jittor.nn.hooks.HookHandle",
    "Hooked": "jitloom.torch.nn.modules._module_hooks.HookTables",
    "Hooks": "jitloom._jittor.nn.hooks.Hooks",
    "JITTOR": "jitloom._jittor.jit.front_end.JITTOR",
    "MatrixError": "jitloom.torch.linalg.LinAlgError",
    "Options": "jitloom._capture.function.Options",
    "PYTORCH": "jitloom.torch._compat.compile.PYTORCH",
    "Shuffler": "jitloom._jittor.dataset.sampler.Shuffler",
    "Signature": "jitloom._capture.serialize.examples.Signature",
    "StaticFunction": "jitloom._capture.function.StaticFunction",
    "_Example": "jitloom.torch.jit._script._Example",
    "_IncompatibleKeys": "jitloom.torch.nn.modules.module._IncompatibleKeys",
    "_new_layer": "jitloom.quantization._layers._new_layer",
    "_note_example": "jitloom.torch.jit._script._note_example",
    "_twin": "jitloom._capture.function._twin",
    "_without_module": "jitloom.torch.nn.modules.module._without_module",
}
"""Where the objects are today whose stored name is not a public one."""

_ERRORS = "jitloom._engine.errors"  # stored name
"""Both front ends export its classes, so they keep this path, which the table above lists."""


def _resolve(namespaces: tuple[str, ...], name: str) -> Any:
    if name in _NOT_PUBLIC:
        module, _, attribute = _NOT_PUBLIC[name].rpartition(".")
        return getattr(import_module(module), attribute)
    for namespace in () if name.startswith("_") else namespaces:
        module, _, owner = namespace.partition(":")
        home = import_module(f"jitloom{module}")
        found = getattr(getattr(home, owner) if owner else home, name, None)
        if callable(found):
            return found
    raise AttributeError(f"jitloom no longer has {name}, which a pickle names.")


class _OldModules:
    """The last finder on `sys.meta_path`, and the loader of the stand-ins."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("jitloom."):
            return None
        is_package = False
        for namespaces, packages in _OLD_MODULES.items():
            for package, modules in packages.items():
                if name in [f"jitloom{package}.{module}" for module in modules.split()]:
                    return ModuleSpec(name, self, loader_state=namespaces)  # type: ignore[arg-type]
                is_package |= f"jitloom{package}.".startswith(f"{name}.")
        if not is_package:
            return None
        return ModuleSpec(name, self, loader_state=(), is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = partial(_resolve, spec.loader_state)
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    sys.meta_path.append(_OldModules())


def stored(target: T) -> T:
    """Give a private class or function that pickles hold a lasting path. It needs a row above."""
    target.__module__ = "jitloom.stored"
    return target


def set_public_module(namespace: Mapping[str, Any], module: str = "", prefix: str = "") -> None:
    """Have the classes and functions that a public module exports name it as their `__module__`.

    `namespace` is its `globals()`, or the members of its class `prefix`. One that is public already
    stays as it is, and one with several names takes its own, if that is among them.
    """
    module = module or namespace["__name__"]
    exported = set(namespace.get("__all__") or (name for name in namespace if name[0] != "_"))
    found = [(k, x) for k, x in namespace.items() if isinstance(x, type | FunctionType)]
    for name, each in sorted(found, key=lambda pair: pair[0] != pair[1].__name__):
        home = each.__module__
        is_own = home == namespace.get("__name__") and isinstance(each, type)
        is_private = home.startswith("jitloom.") and "._" in home and home != _ERRORS
        if is_private and (name in exported or is_own):
            each.__module__, each.__qualname__ = module, prefix + name
