"""A just-in-time deep-learning framework: array code, differentiated, fused and compiled.

What lies in this package, from the bottom up:

    _engine/                                    The engine: IR, compiler, backends, runtime, ops
    checkpoint/, distributed/, insight/, _data/ Services, which know no front end
    quantization/                               Likewise
    _capture/                                   The converter behind `to_static` and `torch.compile`
    _interop/                                   Exporters, and the back end for PyTorch
    _jittor/, torch/                            The two front ends; neither imports the other
    cli/                                        The `jitloom` command

`nn`, `optim`, `models` and the other one-file modules are thin public paths into `_jittor/`.
"""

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
        compile_extern as compile_extern,
        compiler as compiler,
        contrib as contrib,
        core as core,
        cudnn as cudnn,
        dataset as dataset,
        depthwise_conv as depthwise_conv,
        distributed as distributed,
        distributions as distributions,
        dynamo as dynamo,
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
        quantization as quantization,
        sparse as sparse,
        transform as transform,
        weightnorm as weightnorm,
    )
    from jitloom._alias import alias as alias
    from jitloom._jittor.names import *  # noqa: F403
    from jitloom.jit import (
        ConversionError as ConversionError,
        InputSpec as InputSpec,
        export as export,
        ignore_module as ignore_module,
        mark_dynamic as mark_dynamic,
        not_to_static as not_to_static,
        to_static as to_static,
    )
    from jitloom._jittor.nn.losses import CTCLoss as CTCLoss, ctc_loss as ctc_loss
    from jitloom._jittor.nn.module import Module as Module, make_module as make_module
    from jitloom.quantization import quantize as quantize
    # isort: on

    has_cuda: _bool
    """Whether a GPU can be used."""
    in_mpi: _bool
    """Whether this process works with the other ranks of a job: not in `single_process_scope`."""

_HOMES = {
    "alias": "jitloom._alias",
    "quantize": "jitloom.quantization",
    "make_module": "jitloom._jittor.nn.module",
    **dict.fromkeys(("Module", "CTCLoss", "ctc_loss"), "jitloom.nn"),
    **dict.fromkeys(("to_static", "not_to_static", "ignore_module", "mark_dynamic"), "jitloom.jit"),
    **dict.fromkeys(("ConversionError", "InputSpec", "export"), "jitloom.jit"),
}
"""The names that `_jittor.names` leaves out, so that it loads no more than arrays need."""
_namespace = globals()
_pickle_paths.install()

# Under an MPI launcher, join the job at once, so that an error from here on ends every rank.
if [name for name in _os.environ if name.startswith(("PMI", "OMPI_"))]:
    _import("jitloom._engine.backends.world")


def _api(module: str = "jitloom._jittor.names") -> dict[str, _typing.Any]:
    return {k: v for k, v in vars(_import(module)).items() if not k.startswith("_")}


def __getattr__(name: str) -> _typing.Any:
    if name == "__all__":
        return [*_api(), *_HOMES, "in_mpi", "init", "nn", "optim"]
    if name == "has_cuda":
        return _import("jitloom._jittor.flags").get_device_count() > 0
    if name == "in_mpi":
        return _import("jitloom._engine.backends.world").WORLD.is_active
    if name in _HOMES:
        value = getattr(_import(_HOMES[name]), name)
        _pickle_paths.set_public_module({name: value}, __name__)
        return _namespace.setdefault(name, value)
    if name.isidentifier() and not name.startswith("_"):
        if _util.find_spec(f"jitloom.{name}"):
            return _import(f"jitloom.{name}")
        for module in ("jitloom._jittor.functions", "jitloom._jittor.names"):  # the lighter first
            if name in (found := _api(module)):
                return _namespace.setdefault(name, found[name])
    raise AttributeError(f"module 'jitloom' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "has_cuda"]
