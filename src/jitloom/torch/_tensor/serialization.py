"""Tensors to and from the form in which checkpoints hold them: views of storages."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.ir.node import ArrayType, Shape
from jitloom._engine.tensor import layout
from jitloom._engine.tensor.aliasing import negations
from jitloom._engine.tensor.layout import Layout, span
from jitloom._engine.tensor.numpy_views import numpy_view
from jitloom._engine.tensor.tape import STOPPED
from jitloom.checkpoint import _tensor as stored
from jitloom.checkpoint._errors import CheckpointError, brief, damaged
from jitloom.checkpoint._export import ForeignGlobal, Reduce
from jitloom.checkpoint._file_values import Loader
from jitloom.checkpoint._torch_format import Subclassed
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._ops import creation
from jitloom.torch._ops.dispatch import DisableTorchFunction
from jitloom.torch._tensor import devices, dtypes, storages
from jitloom.torch._tensor.copying import own_attributes
from jitloom.torch._tensor.exchange import elements, shared_array
from jitloom.torch._tensor.shared_bytes import SharedBytes, shared_bytes
from jitloom.torch._tensor.tensor import Tensor, is_internal
from jitloom.torch.nn.parameter import Parameter, is_lazy
from jitloom.torch.storage import untyped_storage

_PARAMETER = ForeignGlobal("torch._utils", "_rebuild_parameter")
_PARAMETER_WITH_STATE = ForeignGlobal("torch._utils", "_rebuild_parameter_with_state")
_ON_META = ForeignGlobal("torch._utils", "_rebuild_meta_tensor_no_storage")


# Saving


def row_major(x: Tensor) -> stored.FileTensor:
    plain = Tensor._make_subclass(Tensor, x)
    return stored.FileTensor(plain.dtype._numpy, tuple(plain.shape), lambda: elements(plain))


class Saver:
    """Gives the tensors of one file their storages, each of which is written once."""

    def __init__(self) -> None:
        self._storages: dict[tuple[Any, ...], stored.FileTensor] = {}
        """By the storages that hold them."""

    def recipe(self, x: Tensor) -> Any:
        """What to pickle for `x`, as PyTorch would."""
        kind = type(x)
        if kind.__reduce_ex__ is not Tensor.__reduce_ex__:
            return x
        state = _state(x)
        with DisableTorchFunction():
            if is_lazy(x):
                return Reduce(kind, (x.requires_grad,))
            if issubclass(kind, Parameter):
                arguments: Any = Tensor._make_subclass(Tensor, x), x.requires_grad, OrderedDict()
                if state:
                    return Reduce(_PARAMETER_WITH_STATE, (*arguments, state))
                return Reduce(_PARAMETER, arguments)
            if x.is_meta:
                data: Any = Reduce(_ON_META, (x.dtype, tuple(x.shape), x.stride(), x.requires_grad))
            else:
                data = replace(row_major(x), requires_grad=x.requires_grad, view=self._view(x))
        return data if kind is Tensor and not state else Subclassed(data, kind, state)

    def _view(self, x: Tensor) -> stored.View | None:
        shape, strides, offset, _ = x._strided()
        if 0 in shape:
            return None
        if (group := shared_bytes(x)) and not negations(x):
            return self._view_of_bytes(x, group)
        parts, bases = x._parts or (x,), x._bases()
        if not all(map(_lies_at_its_strides, parts)) or (x._parts and not _is_planar(x, *bases)):
            is_compact = layout.is_compact(shape, strides)
            return stored.View(_stored(x), 0, strides) if is_compact else None
        key = tuple(base._storage for base in bases)
        if key not in self._storages:
            self._storages[key] = _stored(Tensor._from_parts(*bases) if x._parts else bases[0])
        return stored.View(self._storages[key], offset, strides)

    def _view_of_bytes(self, x: Tensor, group: SharedBytes) -> stored.View | None:
        array = shared_array(x)
        size, nbytes = array.itemsize, group.stop - group.start

        def read() -> NDArray[Any]:  # `array` keeps the bytes alive
            return group.read() if nbytes % size else group.read().view(array.dtype)

        dtype = np.dtype(np.uint8) if nbytes % size else array.dtype
        own = stored.FileTensor(dtype, (nbytes // dtype.itemsize,), read)
        whole = self._storages.setdefault((group,), own)
        offset, is_misaligned = divmod(array.ctypes.data - group.start, size)
        strides = tuple(step // size for step in array.strides)
        return None if is_misaligned else stored.View(whole, offset, strides)


def _is_planar(x: Tensor, real: Tensor, imaginary: Tensor) -> bool:
    """Whether each part of a complex tensor is the same view of a dense base of its own."""
    assert x._parts is not None
    whole = real._strided()[:3]
    is_alike = all(part._strided()[:3] == x._strided()[:3] for part in x._parts)
    return is_alike and whole == imaginary._strided()[:3] and layout.is_compact(*whole[:2])


def _lies_at_its_strides(x: Tensor) -> bool:
    """`view` is lenient with strides that are only assumed, and those of its result are made up."""
    shape, strides, offset, _ = x._strided()
    if x._view is None:
        return offset == 0
    whole = x._view.base._strided()
    untouched = np.empty(span(whole.shape, whole.strides), np.uint8)
    found = numpy_view(np.ndarray(whole.shape, np.uint8, untouched, 0, whole.strides), x._view.ops)
    if found is None or found.ctypes.data - untouched.ctypes.data != offset:
        return False
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, found.strides, strict=True))


def _stored(base: Tensor) -> stored.FileTensor:
    """The elements of `base` at its strides, with zeros in any gaps."""
    shape, strides, *_ = base._strided()
    whole, count = row_major(base), span(shape, strides)

    def read() -> NDArray[Any]:
        if layout.is_compact(shape, strides):
            return whole.read().transpose(layout.axis_order(strides)).reshape(count)
        flat = np.zeros(count, whole.dtype)
        steps = [stride * flat.itemsize for stride in strides]
        np.ndarray(shape, flat.dtype, flat, 0, steps)[...] = whole.read()
        return flat

    return stored.FileTensor(whole.dtype, (count,), read)


def _state(x: Tensor) -> Any:
    has_own = type(x).__getstate__ is not Tensor.__getstate__
    state = x.__getstate__() if has_own else own_attributes(x)
    if type(state) is not dict:
        return state
    return {k: each for k, each in state.items() if not is_internal(k)}


# Loading


class Builder:
    """Makes the tensors of one load."""

    def __init__(self, map_location: Any) -> None:
        if isinstance(map_location, str | devices.device):
            map_location = devices.use(map_location)
        elif not (map_location is None or callable(map_location) or isinstance(map_location, dict)):
            raise TypeError(
                f"map_location is a device, a dict or a function, but got {map_location!r}."
            )
        self._map_location = map_location
        self._loader = Loader()
        self._wholes: dict[stored.FileTensor, Tensor] = {}
        """For each storage, a base that has all of it."""

    def construct(self, tensor: stored.FileTensor) -> Tensor:
        with DisableTorchFunction():
            if self._place(tensor.location) is devices.META:
                return _without_elements(tensor)
            if tensor.view is None:
                data = self._relocated(self._base(tensor), tensor.location)
            else:
                data = self._placed(tensor, *tensor.view)
            requires_grad = tensor.requires_grad and data.dtype._engine.is_float
            made: Tensor = Tensor._make_subclass(Tensor, data, requires_grad)
        return made

    def finish(self, *, is_lazy: bool) -> None:
        self._wholes.clear()  # each refers to its file
        if not is_lazy:
            self._loader.read_all()

    def _placed(
        self, tensor: stored.FileTensor, storage: stored.FileTensor, offset: int, strides: Shape
    ) -> Tensor:
        """A weight that fills its storage is the base, since a view costs an op at each use."""
        shape, dtype = tensor.shape, _dtype(tensor)
        if storage not in self._wholes:
            fills = tensor.nbytes == storage.nbytes and layout.is_compact(shape, strides)
            base = self._base(tensor, strides) if fills else self._base(storage)
            self._wholes[storage] = self._relocated(base, tensor.location)
        whole = self._wholes[storage]
        if whole.dtype is dtype and whole._strided()[:3] == (shape, strides, offset):
            return whole
        vector = storages.flat(whole)
        if vector.dtype is not dtype:
            spare = vector.nbytes % dtype.itemsize // vector.itemsize
            vector = vector[: len(vector) - spare].view(dtype)
        return storages.view_of(vector, shape, strides, offset)

    def _place(self, location: str) -> Any:
        """The device that a dict or a device as `map_location` gives, or else that itself."""
        if not isinstance(self._map_location, dict):
            return self._map_location
        place = self._map_location.get(location)
        return None if place is None else devices.use(place)

    def _relocated(self, base: Tensor, location: str) -> Tensor:
        place = self._place(location)
        if place is not None:
            base._label(devices.CPU if callable(place) else place)
        if not callable(place):
            return base
        given = untyped_storage(base)
        moved = place(given, location)
        if moved is None or moved is given:
            return base
        return storages.view_of(moved._bytes().view(base.dtype), *base._strided()[:2], 0)

    def _base(self, tensor: stored.FileTensor, strides: Shape | None = None) -> Tensor:
        dtype = _dtype(tensor)
        if dtype.is_complex:
            base = creation.from_array(tensor.read(), dtype)
        else:
            value = self._loader.value(tensor.read_into, ArrayType(tensor.shape, dtype._engine))
            base = Tensor._of(value, STOPPED)
        if strides is not None and strides != base._strided().strides:
            for each in (base, *(base._parts or ())):
                each._layout = Layout(tensor.shape, strides, 0, True)
        return base


def _dtype(tensor: stored.FileTensor) -> dtypes.dtype:
    if tensor.dtype.name not in dtypes.NAMED:
        raise unsupported(f"the dtype {tensor.dtype.name}, which the file holds,")
    return dtypes.NAMED[tensor.dtype.name]


def on_meta(dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> Tensor:
    shape, strides = stored.checked_shape(shape), stored.counts("strides", strides)
    if not isinstance(dtype, dtypes.dtype):
        raise damaged("a meta tensor has no dtype")
    with DisableTorchFunction():
        vector = creation.empty(span(shape, strides), dtype=dtype, device="meta")
        view = storages.view_of(vector, shape, strides, 0)
        view._label(vector.device)
        made: Tensor = Tensor._make_subclass(Tensor, view, requires_grad is True)
    return made


def _without_elements(tensor: stored.FileTensor) -> Tensor:
    strides = tensor.view.strides if tensor.view else stored.row_major_strides(tensor.shape)
    return on_meta(_dtype(tensor), tensor.shape, strides, tensor.requires_grad)


def restore(x: Any, kind: Any, state: Any) -> Any:
    """`x` in the class `kind`, unless that is None, and with the attributes in `state`."""
    if not isinstance(x, Tensor) or not (kind is None or issubclass(kind, Tensor)):
        raise damaged("its pickle gives a tensor's attributes to something else")
    if kind not in (None, type(x)):
        x = Tensor._make_subclass(kind, x, x.requires_grad)
    if hasattr(type(x), "__setstate__"):
        x.__setstate__(state)
        return x
    for attributes in state if type(state) is tuple else (state,):  # the second are its slots
        for name, each in (attributes or {}).items():
            if is_internal(name) or name == "is_meta":
                raise CheckpointError(f"A tensor has the attribute {brief(name)}, a name in use.")
            setattr(x, name, each)
    return x
