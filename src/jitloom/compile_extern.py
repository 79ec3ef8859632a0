"""Jittor's bindings of outside libraries.

jitloom's ordinary ops call those libraries by themselves. So each set of ops is None, as it is in
Jittor where a library is absent, and programs take their general path.
"""

import importlib as _importlib
import typing as _typing

from jitloom._jittor.mpi import mpi as mpi
from jitloom._jittor.mpi import rank as rank
from jitloom._jittor.mpi import world_size as world_size

cub_ops = cublas_ops = cudnn_ops = cufft_ops = curand_ops = cusparse_ops = cutt_ops = None
mkl_ops = mpi_ops = nccl_ops = None
cublas = cufft = curand = cusparse = cutt = nccl = None


def __getattr__(name: str) -> _typing.Any:
    if name in ("cudnn", "has_cuda", "in_mpi"):
        return getattr(_importlib.import_module("jitloom"), name)
    if name == "has_mpi":
        return mpi is not None
    raise AttributeError(f"module 'jitloom.compile_extern' has no attribute {name!r}")
