"""What `pickle.load` calls for a tensor that PyTorch has pickled.

Each call is handed on to `torch.load`, which checks its arguments and reads the storage.
"""

from __future__ import annotations

import io
from functools import partial
from typing import Any

from jitloom.checkpoint._export import ForeignGlobal, Pickler, Reduce
from jitloom.torch._compat.absent import absent
from jitloom.torch._tensor.dtypes import dtype
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.parameter import Parameter
from jitloom.torch.serialization import load


def _rebuild(name: str, *args: Any) -> Any:
    named = [ForeignGlobal("torch", x._name) if isinstance(x, dtype) else x for x in args]
    pickler = Pickler(file := io.BytesIO(), protocol=4)
    pickler.dispatch_table = {Reduce: tuple}
    pickler.dump(Reduce(ForeignGlobal("torch._utils", name), tuple(named)))
    return load(io.BytesIO(file.getvalue()))


_rebuild_tensor_v2 = partial(_rebuild, "_rebuild_tensor_v2")
_rebuild_tensor_v3 = partial(_rebuild, "_rebuild_tensor_v3")


def _rebuild_parameter(data: Tensor, requires_grad: bool, backward_hooks: Any) -> Parameter:
    return Parameter(data, requires_grad)


__getattr__ = absent(__name__)
