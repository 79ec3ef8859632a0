"""The `Tensor` class: its state. Its operations are added by `_ops/registry.py`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, ClassVar, Self
from weakref import ref

import numpy as np

from jitloom._engine.backends.base import META, no_data
from jitloom._engine.errors import DTypeError, GradientError, ShapeError
from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.ops.shapes import identity, overwrite
from jitloom._engine.purity import impure
from jitloom._engine.runtime.value import Value, meta_value, next_serial
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor.aliasing import ComplexOperandError, StridedTensor
from jitloom._engine.tensor.base import apply, new_tensor
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.tape import STOPPED, GradNode, Leaf
from jitloom.torch._compat.absent import declare_absent
from jitloom.torch._tensor import devices, dtypes
from jitloom.torch._tensor.size import Size

if TYPE_CHECKING:
    from jitloom.torch._ops.methods import TensorMethods  # a stub of what the op registry adds
else:
    TensorMethods = StridedTensor


def is_internal(name: object) -> bool:
    """Whether an instance attribute is the tensor's own state rather than the user's."""
    return type(name) is str and name.startswith("_") and hasattr(Tensor, name)


class _UserAttributes(MutableMapping[str, Any]):
    """A tensor's `__dict__`, which libraries copy to other tensors and pass as keywords."""

    def __init__(self, x: Tensor) -> None:
        self._all = x._instance_dict

    def __getitem__(self, name: str) -> Any:
        if is_internal(name):
            raise KeyError(name)
        return self._all[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._all[name] = value

    def __delitem__(self, name: str) -> None:
        if is_internal(name):
            raise KeyError(name)
        del self._all[name]

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._all if not is_internal(name)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())


def _set_user_attributes(x: Tensor, given: Mapping[str, Any]) -> None:
    attributes, own = dict(given), _UserAttributes(x)
    own.clear()
    own.update(attributes)


class Tensor(TensorMethods):
    """An array that is computed when something needs its elements, and behaves as PyTorch's."""

    __module__ = "jitloom.torch"
    __array_priority__ = 1000  # so that `ndarray + Tensor` is a Tensor
    __hash__ = object.__hash__
    __dict__ = property(_UserAttributes, _set_user_attributes)
    _tracks_by_default = False
    _saves_storages = True
    _front_end_path = "jitloom.torch._compat.compile:PYTORCH"

    _pairs: Tensor | None = None
    """The real tensor that `view_as_complex` made it of."""
    _leaf: Leaf | None = None
    """Kept while `requires_grad` is off, along with its hooks."""
    _grad: Tensor | None = None
    _retains_grad = False
    _is_on_host = False
    """Whether it was asked to be on the CPU, in a process that computes on the GPU."""
    _is_inference = False
    """Of a base: whether its storage was made in inference mode."""

    layout = dtypes.strided
    is_sparse = is_sparse_csr = is_quantized = is_nested = is_mkldnn = is_mps = is_xpu = False

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        """`Tensor(2, 3)` or `Tensor(data)`, in the default dtype."""
        made = cls._legacy(dtypes.DEFAULT.dtype, *args, **keywords)
        return made if cls is Tensor else made.as_subclass(cls)  # type: ignore[no-any-return]

    _legacy: ClassVar[Any]
    _unpickled: ClassVar[Any]
    _unpickled_meta: ClassVar[Any]

    @classmethod
    def _of(cls, value: Value, node: GradNode) -> Self:
        """Unlike a Var, a new tensor is never a leaf that requires grad unasked."""
        if node.step is not None:
            return new_tensor(cls, value, node)  # type: ignore[no-any-return]
        made: Self = new_tensor(cls, value, STOPPED)
        if CONTEXT.inference:
            made._is_inference = True
        return made

    @classmethod
    def _operand(cls, operand: Any) -> Any:
        if isinstance(operand, np.generic):
            operand = operand.item()
        if isinstance(operand, complex):
            raise ComplexOperandError("jitloom does not have this operation for complex numbers.")
        for number in (bool, int, float):
            if isinstance(operand, number):
                return number(operand)
        if isinstance(operand, np.ndarray):
            return cls._legacy(dtypes.from_numpy_dtype(operand.dtype), operand)
        raise TypeError(f"Expected a Tensor or a number, but got {type(operand).__name__}.")

    @staticmethod
    def _make_subclass(cls: Any, data: Tensor, require_grad: bool = False) -> Any:
        """A leaf of the class `cls` that shares the elements of `data`."""
        if not isinstance(data, Tensor):
            raise TypeError(f"{cls.__name__} takes a Tensor, but got {type(data).__name__}.")
        if data._parts is None:
            made = aliasing.detached(data, cls)
        else:
            made = cls._from_parts(*[aliasing.detached(part, Tensor) for part in data._parts])
        first = data._parts[0] if data._parts else data
        if (first if first._view is None else first._view.base)._is_inference:
            made._bases()[0]._is_inference = True
        if data._is_on_host:
            made._is_on_host = True
        if require_grad:
            made.requires_grad = True
        return made

    def _write(self, result: Tensor) -> Self:
        """Take the elements of `result` and, in grad mode, its `grad_fn`. Aliases see them."""
        old, new = self._storage.stored.type, result._storage.stored.type
        if old.shape != new.shape:
            raise ShapeError(
                f"A result of shape {list(new.shape)} cannot be written in place to a tensor of "
                f"shape {list(old.shape)}."
            )
        if result.dtype._category > self.dtype._category:
            raise DTypeError(
                f"A result of {result.dtype} cannot be written in place to a tensor of "
                f"{self.dtype}.",
                hint="Use the operation that returns a new tensor.",
            )
        if self._parts is not None:
            parts = result._parts or (result, result.new_zeros(new.shape))
            for own, part in zip(self._parts, [part.clone() for part in parts], strict=True):
                own._write(part)
            return self
        if META.is_in_use:
            result = self._fitted_to_device(result)
        aliasing.check_writable(self)
        aliasing.check_no_overlap(self)
        node = result._grad_node()
        since = 0 if node.step is None else node.serial
        if CONTEXT.grad_enabled and node.stopped and self.requires_grad:
            result = apply(Tensor, overwrite, (self, result))
        elif old.dtype is not new.dtype:
            result = result.to(self.dtype)
        elif CONTEXT.grad_enabled and type(node) is Leaf:
            result = apply(Tensor, identity, (result,))
        aliasing.store(self, result, since)
        return self

    def _fitted_to_device(self, result: Tensor) -> Tensor:
        """What is written to a meta tensor is dropped, and nothing can be taken from one."""
        if result.is_meta == self.is_meta:
            return result
        if result.is_meta:
            no_data()
        return result.to(devices.META)

    def _rebind(self, value: Value, node: GradNode) -> None:
        """The engine's way to write, as in an optimiser's step. A leaf stays the leaf it is."""
        if value.device is META and not self.is_meta:
            no_data()
        enabled, CONTEXT.grad_enabled = CONTEXT.grad_enabled, node.step is not None
        try:
            if self._view is None and not CONTEXT.grad_enabled:
                aliasing.rebind(self, value)
            else:
                aliasing.store(self, Tensor._of(value, node))
        finally:
            CONTEXT.grad_enabled = enabled

    def _on_new_grad_fn(self, node: GradNode) -> None:
        if self._retains_grad:
            self.retain_grad()

    def _detached(self) -> Tensor:
        """For `detach` and `.data`."""
        alias: Tensor = Tensor._make_subclass(Tensor, self)
        if not self._storage.detached_at:
            self._storage.detached_at = next_serial()
        return alias

    @property
    def shape(self) -> Size:
        return Size(self._storage.stored.type.shape)

    @property
    def ndim(self) -> int:
        return len(self._storage.stored.type.shape)

    @property
    def dtype(self) -> dtypes.dtype:
        names = dtypes.REAL if self._parts is None else dtypes.COMPLEX
        return names[self._storage.stored.type.dtype]

    @property
    def is_meta(self) -> bool:
        return META.is_in_use and self._bases()[0]._storage.stored.device is META

    @property
    def device(self) -> devices.device:
        if META.is_in_use and self.is_meta:
            return devices.META
        return devices.CPU if self._is_on_host else devices.current()

    def _label(self, place: devices.device) -> None:
        """Put a new tensor on `place`. Apart from meta, that only changes what it reports."""
        if place is devices.META:
            refuse_capture("it makes a meta tensor")
            for base in self._bases():
                base._storage.value = meta_value(base._stored.type)
        elif META.is_in_use and self.is_meta:
            no_data()
        elif place is not devices.current():
            self._is_on_host = True

    @property
    def is_cuda(self) -> bool:
        return self.device is devices.GPU

    @property
    def is_cpu(self) -> bool:
        return self.device is devices.CPU

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.itemsize

    @property
    def _base(self) -> Tensor | None:
        return None if self._view is None else self._view.base

    @property
    def _version(self) -> int:
        return self._bases()[0]._storage.version

    @property
    def data(self) -> Tensor:
        """The same elements, detached. Writes to them do not count in `_version`."""
        alias = self._detached()
        for each in alias._bases():
            each._counts_writes = False
        return alias

    @data.setter
    def data(self, source: Tensor) -> None:
        if not isinstance(source, Tensor):
            raise TypeError(f"data must be a Tensor, but got {type(source).__name__}.")
        if self.requires_grad and not source._stored.type.dtype.is_float:
            raise DTypeError(f"A tensor that requires grad cannot take data of {source.dtype}.")
        if self._parts is not None and source._parts is not None:
            for own, part in zip(self._parts, source._parts, strict=True):
                own.data = part
            self._storage.stored = source._stored
        elif self._parts is not None or source._parts is not None:
            raise DTypeError(f"A tensor of {self.dtype} cannot take data of {source.dtype}.")
        elif source._storage is not self._storage:
            aliasing.set_data(self, source)
            self._is_on_host = source._is_on_host

    @property
    def requires_grad(self) -> bool:
        if self._parts is not None:
            return self._parts[0].requires_grad or self._parts[1].requires_grad
        return not self._grad_node().stopped

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not isinstance(wanted, bool):
            raise DTypeError(f"requires_grad must be True or False, but got {wanted!r}.")
        if wanted == self.requires_grad:
            return
        if not self.is_leaf:
            raise GradientError(
                "Only a leaf can be told not to require grad.", hint="Use detach() instead."
            )
        if not self._stored.type.dtype.is_float:
            raise DTypeError(f"Only floats can require grad, but this tensor is {self.dtype}.")
        for each in self._parts or (self,):
            if each._leaf is None:
                each._leaf = Leaf()
                each._leaf.owner = ref(each)
            each._grad_fn = each._leaf if wanted else STOPPED

    @property
    def is_leaf(self) -> bool:
        node = self._grad_node()
        return node.stopped or type(node) is Leaf

    @property
    @impure
    def retains_grad(self) -> bool:
        return self._retains_grad

    @property
    @impure
    def grad(self) -> Tensor | None:
        if self._parts is None:
            return self._grad
        if all(part._grad is None for part in self._parts):
            return None
        grads = [x.new_zeros(x.shape) if x._grad is None else x._grad for x in self._parts]
        return Tensor._from_parts(*grads)

    @grad.setter
    @impure
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            if not isinstance(grad, Tensor):
                raise TypeError(f"grad must be a Tensor or None, but got {type(grad).__name__}.")
            if grad._stored.type is not self._stored.type or grad.dtype is not self.dtype:
                raise ShapeError(
                    f"grad must be {self.dtype} of shape {list(self.shape)}, but got "
                    f"{grad.dtype} of shape {list(grad.shape)}."
                )
        if self._parts is None:
            self._grad = grad
        else:
            for n, part in enumerate(self._parts):
                part._grad = None if grad is None or grad._parts is None else grad._parts[n]

    @grad.deleter
    @impure
    def grad(self) -> None:
        self.grad = None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.__dict__]  # the default reads only a real dict

    def __len__(self) -> int:
        shape = self._storage.stored.type.shape
        if not shape:
            raise TypeError("A 0-d tensor has no len().")
        return int(shape[0])


Tensor._plain = Tensor
declare_absent(
    Tensor,
    "as_strided_ chalf coalesce col_indices crow_indices dense_dim dequantize "
    "dim_order indices int_repr is_coalesced "
    "map_ module_load "
    "qscheme record_stream sparse_dim sparse_mask storage to_mkldnn "
    "values xpu",
)
