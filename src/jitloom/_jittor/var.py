"""The `Var` class, and the helpers of `methods.base` with `Var` as their result type."""

# ruff: noqa: N805, PLC0415 - Jittor's names for `self`; what the GPU needs is imported on first use

from __future__ import annotations

import re
import shlex
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jitloom._engine.errors import GradientError
from jitloom._engine.purity import impure
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.function import fitted, tensor_for
from jitloom._engine.tensor.tape import GradNode, Tracked
from jitloom._engine.tensor.vmap import level_among, read_slices
from jitloom._jittor import execution, mpi
from jitloom._jittor.arguments import DTypeLike, index_dtype, shape_and_dtype
from jitloom._jittor.flags import compiler_options, enable_grad, flags, is_gpu
from jitloom._jittor.methods import base
from jitloom._jittor.methods.inplace import InPlace

if TYPE_CHECKING:
    from jitloom._engine.backends.cuda.exchange import DeviceArray

VarLike: TypeAlias = "Var | ArrayLike"
Hook: TypeAlias = "Callable[[Var], Var | None]"
_HOW_TO_DIFFERENTIATE = (
    "Use jt.grad(loss, x), or optimizer.backward(loss) and then x.opt_grad(optimizer)."
)
_HOST = 1, 0
"""DLPack's device type and number for ordinary memory."""
_GPU_TYPE = 2
_DEVICE = re.compile(r"(cpu|cuda)(:0)?")
_ONLY_TUNING = "-O", "-W", "-g", "-march", "-mtune", "-fopenmp", "-funroll"
_CANDIDATE_SOURCE = """@alias(x, in0)
using namespace std;
typedef in0_type Tx;
@for(axis, 0, in0_dim, const index_t xshape@axis = in0_shape@axis;)
index_t kept = 0;
for (index_t i = 0; i < in0_shape0; i++) {
    bool fails = false;
    for (index_t k = 0; k < kept && !fails; k++) { index_t j = @out(k); fails = (CONDITION); }
    if (!fails) out_p[kept++] = i;
}
out->set_shape({kept});
"""


class _NoGradAttribute(GradientError, AttributeError):  # noqa: N818
    """Also an `AttributeError`, so that `hasattr` and debuggers can look at a Var."""


def summary(x: Any) -> str:
    """The dtype and shape of a Var, or of each one in nested containers. Computes nothing."""
    if isinstance(x, Var | np.ndarray):
        return f"{x.dtype}{list(x.shape)}"
    if isinstance(x, dict):
        return "{" + ", ".join(f"{key}: {summary(value)}" for key, value in x.items()) + "}"
    return f"[{', '.join(map(summary, x))}]" if isinstance(x, list | tuple) else repr(x)


class Var(InPlace["Var"]):
    """A name for an immutable array, which is computed when something needs its elements.

    `assign`, `+=` and the like rebind it to a new array; earlier results keep the old one.
    """

    __array_priority__ = 100  # so that `ndarray + Var` is a Var

    def new_full(x: Var, size: Any, val: Any) -> Var:
        """`full` in the dtype of `x`."""
        return filled(size, val, x.dtype)

    def new_zeros(x: Var, *size: Any) -> Var:
        """`zeros` in the dtype of `x`."""
        shape, dtype = shape_and_dtype("zeros", size, x.dtype)
        return filled(shape, 0, dtype)

    def new_ones(x: Var, *size: Any) -> Var:
        """`ones` in the dtype of `x`."""
        shape, dtype = shape_and_dtype("ones", size, x.dtype)
        return filled(shape, 1, dtype)

    new_empty = new_zeros

    def new(x: Var, *args: Any) -> Var:
        """A Var in the dtype of `x`: `empty` for extents, and otherwise an `array` of the data."""
        if len(args) == 1 and not isinstance(args[0], Integral):
            return x.dtype(args[0])
        return x.new_zeros(args or (0,))

    def sync(self, device_sync: bool = False, weak_sync: bool = True) -> Self:
        """Compute this Var now; see `jitloom.sync`."""
        if device_sync or self._storage.stored.call is not None:
            execution.sync(self, device_sync, weak_sync)
        return self

    fetch, fetch_sync = execution.fetch, execution.fetch_sync
    mpi_all_reduce, mpi_broadcast = mpi.mpi_all_reduce, mpi.mpi_broadcast
    mpi_reduce, mpi_all_gather = mpi.mpi_reduce, mpi.mpi_all_gather
    peek = summary

    def attrs(var: Var) -> dict[str, Any]:
        """The shape, the dtype, and whether fusion and gradients stop here."""
        return {
            "is_stop_fuse": var.is_stop_fuse(),
            "is_stop_grad": var.is_stop_grad(),
            "shape": var.shape,
            "dtype": var.dtype,
        }

    def location(x: Var) -> str:
        """Where the elements are: "cpu", "device" for the GPU, or "none" while pending."""
        if x._stored.call is not None:
            return "none"
        return "device" if is_gpu(x._stored.device) else "cpu"

    @property
    def grad(self) -> NoReturn:
        """Raises: use `jitloom.grad`, or `opt_grad`."""
        raise _NoGradAttribute("A Var keeps no gradient.", hint=_HOW_TO_DIFFERENTIATE)

    def backward(self, *args: Any, **keywords: Any) -> NoReturn:
        """Raises: use `jitloom.grad`, or `optimizer.backward`."""
        raise GradientError("A Var keeps no gradient.", hint=_HOW_TO_DIFFERENTIATE)

    def opt_grad(x: Var, opt: Any) -> Var:
        """The gradient that the optimiser has gathered for this parameter."""
        found: Var = opt.find_grad(x)
        return found

    @impure
    def tape(x: Var) -> Var:
        """A clone, to pass to `tape_together`."""
        return x.clone()

    @impure
    def register_hook(v: Var, hook: Hook) -> Var:
        """Call `hook` on the gradient that flows back from later uses of `v`, and return `v`.

        If the hook returns a Var, that is the gradient instead. A parameter keeps its hooks when it
        is updated.
        """
        if not callable(hook):
            raise TypeError(f"register_hook takes a function, but got a {type(hook).__name__}.")
        if v.is_stop_grad():
            raise GradientError("register_hook got a stopped Var, which no gradient reaches.")
        hooks, is_leaf = _Hooks(hook), v._grad_fn.step is None
        if isinstance(earlier := v._on_new_grad_fn, _HookInstaller):
            hooks, is_leaf = _Hooks(hook, *earlier.hooks.hooks), is_leaf or earlier.was_leaf
        v._on_new_grad_fn = _HookInstaller(hooks, is_leaf)
        if is_leaf:
            v._grad_fn.hook = hooks
        else:
            with enable_grad():
                v.assign(v)  # a node that only later uses reach
            v._grad_fn.hook = _Hooks(hook)
        return v

    @impure
    def cpu(x: Var) -> Var:
        """A clone: a Var has no device of its own."""
        return x.clone()

    @impure
    def cuda(x: Var) -> Var:
        """Set `flags.use_cuda`, which holds for all Vars, and return `x`."""
        flags.use_cuda = 1
        return x

    @impure
    def to(x: Var, *args: Any, **keywords: Any) -> Var:
        """Cast to a dtype, or to that of a Var. A device of "cuda" sets `flags.use_cuda`."""
        if unknown := keywords.keys() - {"dtype", "device", "other", "non_blocking", "copy"}:
            raise TypeError(f"to got the unknown keyword {min(unknown)!r}.")
        result, devices = x.clone(), []
        for given in (*args, *keywords.values()):
            if given is None or isinstance(given, bool):  # non_blocking and copy: both always hold
                continue
            if isinstance(given, Var):
                result = x.cast(given.dtype)
            elif device := _DEVICE.fullmatch(str(given)):
                devices.append(device[1])
            elif str(given).startswith("cuda"):
                raise ValueError(f"to got {given!r}, but a process uses one GPU, which is 'cuda'.")
            else:
                result = x.cast(given)
        return Var.cuda(result) if "cuda" in devices else result

    @property
    @impure
    def compile_options(x: Var) -> Any:
        """Keys of the form "FLAGS: -O2" reach the compiler of any `code` that is given this Var."""
        return vars(x).setdefault("_compile_options", {})

    @compile_options.setter
    @impure
    def compile_options(x: Var, options: Mapping[str, Any]) -> None:
        used = vars(x).get("_compiled_with")
        late = [word for word in compiler_options(options) if used is not None and word not in used]
        if late:
            message = (
                f"This Var's code has already been compiled, without {shlex.join(late)}. "
                "Put the FLAGS on an input, or call it inside flag_scope(compile_options=...)."
            )
            if not all(word.startswith(_ONLY_TUNING) for word in late):
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
        vars(x)["_compile_options"] = dict(options)

    def candidate(x: VarLike, fail_cond: str, dtype: DTypeLike = "int32") -> Var:
        """The rows `i`, taken in order, for which `fail_cond` holds with no row `j` taken before.

        `fail_cond` is C++ that reads elements, of type `Tx`, as `@x(j, 0)`. It runs at once.
        """
        code = import_module("jitloom").code  # which needs this class
        x = as_var(x)
        name = index_dtype("candidate", dtype, len(x)).name
        kept: Var = code(
            [-len(x)], name, [x], cpu_src=_CANDIDATE_SOURCE.replace("CONDITION", fail_cond)
        )
        return kept

    @impure
    def __dlpack_device__(x: Var) -> tuple[int, int]:
        if not is_gpu(x._stored.device):
            return _HOST
        from jitloom._engine.backends.cuda import exchange

        return exchange.dlpack_device()

    @impure
    def __dlpack__(x: Var, **options: Any) -> Any:
        """A capsule of the Var's memory, whose writes the Var sees until it is assigned."""
        must_copy, wanted = options.pop("copy", None), options.get("dl_device")
        if wanted not in (None, _HOST, own := x.__dlpack_device__()):
            raise BufferError(f"A Var on the DLPack device {own} cannot be exported to {wanted}.")
        if is_gpu(x._stored.device) and wanted != _HOST:
            return _exported(x.detach() if must_copy else x).capsule()  # it is ready for any stream
        if x.dtype == "bfloat16":
            raise BufferError("A Var of bfloat16 cannot be exported. Cast it to float32 first.")
        given = {name: value for name, value in options.items() if value is not None}
        return (x.numpy() if must_copy else x.data).__dlpack__(**given)

    @property
    @impure
    def __cuda_array_interface__(x: Var) -> dict[str, Any]:
        """Describes the Var's GPU memory, whose writes the Var sees until it is assigned."""
        if not is_gpu(x._stored.device) or x.dtype == "bfloat16":
            raise AttributeError(
                "Only a Var on the GPU, not of bfloat16, has a CUDA array interface."
            )
        shared = _exported(x)
        return shared.interface(shared.dtype.numpy.str)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"requires_grad": self.requires_grad, "_name": self._name}
        return type(self), (self.numpy(), str(self.dtype)), (None, state)

    def __repr__(self) -> str:
        is_batched = level_among([self]) is not None
        opening = "jt.BatchedVar(" if is_batched else "jt.Var("
        elements = read_slices(self._stored) if is_batched else self.numpy()
        body = np.array2string(elements, separator=" ", prefix=opening)
        return f"{opening}{body}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __contains__(self, value: Any) -> bool:
        return bool(self.equal(value).any())

    def __eq__(self, other: object) -> Var:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.equal(other)

    def __ne__(self, other: object) -> Var:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.not_equal(other)

    __hash__ = object.__hash__


base.VarBase._Var = Var
as_var: Callable[[VarLike], Var] = base.as_var
record: Callable[..., Var] = base.record
record_all: Callable[..., tuple[Var, ...]] = base.record_all
copy_of: Callable[..., Var] = base.copy_of
filled: Callable[[Any, Any, DTypeLike], Var] = base.filled
draw: Callable[..., Var] = base.draw


def _exported(x: Var) -> DeviceArray:
    from jitloom._engine.tensor.gpu_exchange import exported

    shared = exported(x, vars(x).get("_export"))
    vars(x)["_export"] = shared.owner  # the CUDA array interface has no other way to keep it alive
    return shared


@impure
def from_dlpack(x: Any) -> Var:
    """A copy, in its own dtype, of an array with `__dlpack__` or `__cuda_array_interface__`."""
    if isinstance(x, Var):
        return x.detach()
    has_dlpack = hasattr(x, "__dlpack__")
    if has_dlpack and x.__dlpack_device__()[0] != _GPU_TYPE:
        array = np.from_dlpack(x)
        return Var(array, array.dtype)
    if not has_dlpack and not hasattr(x, "__cuda_array_interface__"):
        raise TypeError(f"from_dlpack takes an array with __dlpack__, but got {type(x).__name__}.")
    from jitloom._engine.tensor.gpu_exchange import imported

    return imported(Var, x)


@impure
def from_torch(x: Any) -> Var:
    """A copy of a PyTorch tensor, narrowed as by `array`."""
    x = x.detach().cpu()
    if str(x.dtype) == "torch.bfloat16":
        return Var(x.float().numpy(), "bfloat16")
    return Var(x.numpy())


class _Hooks:
    """The newest runs first, as the gradient meets it first."""

    def __init__(self, *hooks: Hook) -> None:
        self.hooks = hooks

    def __call__(self, grad: Tracked) -> Tracked:
        for hook in self.hooks:
            result = hook(given := tensor_for(Var, grad))
            if result is not None and not isinstance(result, TensorBase):
                raise TypeError(f"A hook must return a Var or None, not a {type(result).__name__}.")
            grad = fitted("A hook's gradient", given if result is None else result, grad[0].type)
        return grad


class _HookInstaller:
    """Puts a Var's hooks on its later autograd nodes, so that they outlast updates."""

    def __init__(self, hooks: _Hooks, was_leaf: bool) -> None:
        self.hooks, self.was_leaf = hooks, was_leaf

    def __call__(self, node: GradNode) -> None:
        # After `y *= 2`, the hooks of an activation stay with the earlier value alone.
        if self.was_leaf or node.step is None:
            node.hook = self.hooks
