"""A just-in-time deep-learning framework: array code, differentiated, fused and compiled."""

import importlib.util as _util
import os as _os
import typing as _typing
from importlib import import_module as _import

from jitloom import _pickle_paths
from jitloom._version import __version__ as __version__

# Names are imported when first asked for, so a program pays only for the parts that it uses.
# Editors read this block instead, and take only `import a as a` for an export.
if _typing.TYPE_CHECKING:
    # isort: off
    from builtins import bool as _bool

    from jitloom import (
        attention as attention,
        checkpoint as checkpoint,
        contrib as contrib,
        core as core,
        dataset as dataset,
        distributed as distributed,
        distributions as distributions,
        einops as einops,
        fft as fft,
        gradfunctional as gradfunctional,
        init as init,
        insight as insight,
        jit as jit,
        linalg as linalg,
        loss3d as loss3d,
        lr_scheduler as lr_scheduler,
        misc as misc,
        models as models,
        nn as nn,
        ops as ops,
        optim as optim,
        pool as pool,
        sparse as sparse,
        transform as transform,
        weightnorm as weightnorm,
    )
    from jitloom._names import *  # noqa: F403
    from jitloom.jit import (
        ConversionError as ConversionError,
        InputSpec as InputSpec,
        ignore_module as ignore_module,
        mark_dynamic as mark_dynamic,
        not_to_static as not_to_static,
        to_static as to_static,
    )
    from jitloom.nn._ctc import CTCLoss as CTCLoss, ctc_loss as ctc_loss
    from jitloom.nn._module import Module as Module, make_module as make_module
    # isort: on

    has_cuda: _bool
    """Whether a GPU can be used."""
    in_mpi: _bool
    """Whether this process works together with the other ranks of a job."""

_ELSEWHERE = {
    **dict.fromkeys(("Module", "make_module"), "jitloom.nn._module"),
    **dict.fromkeys(("CTCLoss", "ctc_loss"), "jitloom.nn._ctc"),
    **dict.fromkeys(("to_static", "not_to_static", "ignore_module", "mark_dynamic"), "jitloom.jit"),
    **dict.fromkeys(("ConversionError", "InputSpec"), "jitloom.jit"),
}
_namespace = globals()
_pickle_paths.install()

# Under an MPI launcher, join the job at once, so that an error from here on ends every rank.
if [name for name in _os.environ if name.startswith(("PMI", "OMPI_"))]:
    _import("jitloom._engine.backends.world")


def _api() -> dict[str, _typing.Any]:
    return {k: v for k, v in vars(_import("jitloom._names")).items() if not k.startswith("_")}


def _keep(name: str, value: _typing.Any) -> _typing.Any:
    return _namespace.setdefault(name, value)


def __getattr__(name: str) -> _typing.Any:
    if name == "__all__":
        return [*_api(), *_ELSEWHERE, "in_mpi", "init", "nn", "optim"]
    if name == "has_cuda":
        return _import("jitloom._var.placement").has_cuda()
    if name == "in_mpi":
        return _import("jitloom._var.mpi").is_in_mpi()
    if name in _ELSEWHERE:
        return _keep(name, getattr(_import(_ELSEWHERE[name]), name))
    if name.isidentifier() and not name.startswith("_"):
        if _util.find_spec(f"jitloom.{name}"):
            return _import(f"jitloom.{name}")
        if name in _api():
            return _keep(name, _api()[name])
    raise AttributeError(f"module 'jitloom' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "has_cuda"]
