"""`torch.compile`, and the `FrontEnd` that describes Tensors, with their strides and views."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from jitloom._capture.front_end import FrontEnd, Metadata, ViewLink
from jitloom._capture.function import Options, convert, unconverted
from jitloom._capture.program.numbers import hint_of, is_same, numbers_in, replace_numbers
from jitloom._capture.tracer.values import TensorList
from jitloom._engine.ir.capture import GraphBreak, refuse_capture
from jitloom._engine.ops import shapes
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor import layout as _layout
from jitloom._engine.tensor.aliasing import base_of
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.layout import Layout
from jitloom._engine.tensor.numpy_views import ViewOp
from jitloom._engine.tensor.saved import note_replay
from jitloom._engine.tensor.tape import GradNode
from jitloom._pickle_paths import stored
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._ops import dispatch, manipulation
from jitloom.torch._tensor import devices, dtypes, memory_formats
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.modules.module import Module

# Arguments


def metadata(x: Tensor) -> tuple[Any, ...] | None:
    """The strides, which decide whether an op gives a view or a copy, and the device flags."""
    layout, strides = x._layout, None
    if layout is not None and not _layout.is_dense(layout.shape, layout.strides):
        strides = layout.strides, layout.is_known
    return (strides, x.is_meta, x._is_on_host) if strides or x.is_meta or x._is_on_host else None


def set_metadata(x: Tensor, found: tuple[Any, ...]) -> None:
    layout, is_meta, x._is_on_host = found
    if is_meta:
        raise GraphBreak("it uses a meta tensor")
    if layout is not None:
        shape, (strides, is_known) = x._stored.type.shape, layout
        # Results ask whether a known layout is dense, which would fix the strides that vary.
        x._layout = Layout(shape, strides, 0, is_known and not numbers_in((shape, strides)))


def rebind(x: Tensor, value: Value, grad_fn: GradNode) -> None:
    """`x._rebind`, but quicker for parameters and optimiser state."""
    if x._view is None and grad_fn.step is None:
        aliasing.rebind(x, value, 0)
    else:
        x._rebind(value, grad_fn)


def rebind_counting(writes: int, x: Tensor, value: Value, grad_fn: GradNode) -> None:
    """One write that stands for several, or for those through `.data`, which do not count."""
    base = base_of(x)
    counts = base._counts_writes
    base._counts_writes = counts and writes > 0
    try:
        x._rebind(value, grad_fn)
    finally:
        base._counts_writes = counts
    base._storage.version += counts * max(writes - 1, 0)


@intrinsic
def places(layout: Layout, rank: int) -> tuple[int, ...]:
    """The order of a result's axes must not depend on whether a symbolic extent is 1."""
    shape, strides = (replace_numbers(x, lambda n: max(n.hint, 2)) for x in layout[:2])
    return memory_formats._places(Layout(shape, strides, 0, False), rank)


# Phis


def _arrangement(layout: Layout | None) -> tuple[tuple[int, ...], bool] | None:
    """The order of its axes and whether it has no gaps, at the present sizes. None is row-major."""
    if layout is None:
        return None
    shape, strides = (replace_numbers(tuple(each), hint_of) for each in layout[:2])
    if _layout.is_dense(shape, strides):
        return None
    order = _layout.axis_order(strides)
    return order, _layout.is_dense(shape, strides, order)


def signature(view_info: Mapping[str, Any]) -> Hashable:
    """Strides with gaps count too, unless they are symbolic: a loop would reach no fixed point."""
    layout = view_info.get("_layout")
    arrangement, is_on_host = _arrangement(layout), bool(view_info.get("_is_on_host"))
    strides = layout.strides if layout and arrangement and not arrangement[1] else ()
    return arrangement, tuple([None if numbers_in(each) else each for each in strides]), is_on_host


def merge_view_info(merged: Tensor, view_infos: Sequence[Mapping[str, Any]]) -> None:
    first, last = view_infos[0], view_infos[-1]
    if first.get("_is_on_host"):
        merged._is_on_host = True
    if (arrangement := _arrangement(first.get("_layout"))) is None:
        return
    (order, has_no_gaps), shape = arrangement, merged._stored.type.shape
    strides, step = list(first["_layout"].strides), 1
    for axis in reversed(order):
        if has_no_gaps or not is_same(strides[axis], last["_layout"].strides[axis]):
            strides[axis] = step if has_no_gaps else step + 1
        step = strides[axis] * shape[axis]
    merged._layout = Layout(shape, tuple(strides), 0, False)


# Results


def links(tensors: Sequence[Tensor], escapes: Callable[[Tensor], bool]) -> list[ViewLink | None]:
    """A view needs its base, unless it covers a storage of which nothing else is returned."""
    views = [x for x in tensors if x._view is not None]
    needed = {id(base_of(x)) for x in views if not _owns_storage(x, escapes)}
    return [_link(x, lambda y: id(y) in needed or escapes(y)) for x in tensors]


def _alias_set(x: Tensor) -> list[Tensor]:
    base = base_of(x)
    return [base] if base._alias_set is None else base._alias_set.living()


def _owns_storage(x: Tensor, escapes: Callable[[Tensor], bool]) -> bool:
    assert x._view is not None
    is_whole = all(op in (shapes.reshape, shapes.permute) for op, _ in x._view.ops)
    return is_whole and not any(escapes(each) for each in _alias_set(x) if each is not x)


def _link(x: Tensor, escapes: Callable[[Tensor], bool]) -> ViewLink | None:
    root, base, view_ops = base_of(x), None, None
    arrangement = _arrangement(x._layout)
    layout = x._layout if arrangement and arrangement[1] else None
    if x._view is not None and escapes(root):
        base, view_ops, layout = root, x._view.ops, x._layout
    elif x._view is None:
        oldest = next(each for each in _alias_set(x) if each._view is None and escapes(each))
        base = None if oldest is x else oldest
    if base is None and layout is None and not x._is_on_host:
        return None
    return ViewLink(base, (view_ops, layout, x._is_on_host, x._counts_writes))


def attach(
    x: Tensor,
    base: Tensor | None,
    view_ops: tuple[ViewOp, ...] | None,
    layout: Layout | None,
    is_on_host: bool,
    counts_writes: bool,
) -> Tensor:
    """`x` has the right elements and grad_fn, and now gets its place in the storage of `base`."""
    if is_on_host:
        x._is_on_host = True
    if base is None:
        x._layout = layout
    elif view_ops is None:
        aliasing.share_storage(x, base)
        base_of(x)._counts_writes = counts_writes
    else:
        assert layout is not None
        root = base_of(base)
        if base._view is not None:
            view_ops = (*base._view.ops, *view_ops)
            layout = layout._replace(offset=layout.offset + base._strided().offset)
        x._layout = layout
        aliasing.attach_view(x, root, view_ops)
    return x


_MODES = None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"
_BACKENDS = {
    **dict.fromkeys(("inductor", "cudagraphs", "jitloom")),
    **dict.fromkeys(("eager", "aot_eager"), "unfused"),
}


def _stack(tensors: Any, dim: int = 0) -> Any:
    if not isinstance(tensors, TensorList) or tensors.are_numbers:
        return NotImplemented
    if not tensors:
        raise ValueError("stack needs at least one tensor.")
    return tensors.stacked.movedim(0, dim).clone()


def _cat(tensors: Any, dim: int = 0) -> Any:
    if not isinstance(tensors, TensorList) or tensors.are_numbers:
        return NotImplemented
    axis = dim % (tensors.stacked.ndim - 1)
    return _stack(tensors, axis).flatten(axis, axis + 1)


def _places(layout: Any, rank: int) -> Any:
    return places(layout, rank)


def _change_device(device: Any) -> None:
    refuse_capture("it changes the default device")


def _make_meta_default(*args: Any) -> None:
    refuse_capture("it uses a meta tensor")


@stored
class _PyTorch(FrontEnd):
    tensor_class, module, forward = Tensor, Module, "forward"
    mode = "training"
    op_modules = (
        "jitloom.torch",
        "jitloom.torch.nn.functional",
        "jitloom.torch.linalg",
        "jitloom.torch.special",
    )
    substitutes = {  # noqa: RUF012
        manipulation.stack: _stack,
        manipulation.cat: _cat,
        memory_formats._places: _places,
        devices.device.__enter__: _change_device,
        devices.MetaDefault.__init__: _make_meta_default,
        devices.set_default_device: _change_device,
    }
    grad_queries = frozenset(("requires_grad", "is_leaf", "grad_fn"))
    storage_queries = frozenset(("_base", "as_strided", "storage_offset", "untyped_storage"))
    state_queries = frozenset(("_version", "is_set_to", "is_shared"))
    settings = (
        (dtypes.DEFAULT, "dtype"),
        (CONTEXT, "default_devices"),
        (CONTEXT, "autocast_regions"),
        (CONTEXT, "saved_hooks"),
        (dispatch.STATE, "has_modes"),
        (dispatch.STATE, "disabled"),
    )
    constants = dtypes.dtype, dtypes.layout, dtypes.memory_format, devices.device
    view_info = frozenset(
        ("_view", "_alias_set", "_layout", "_parts", "_counts_writes", "_is_on_host")
    )
    metadata = Metadata(
        metadata, set_metadata, ("_layout", "_storage.stored.device", "_is_on_host")
    )
    attach, links = staticmethod(attach), staticmethod(links)
    signature, merge_view_info = staticmethod(signature), staticmethod(merge_view_info)
    tracks_by_default, note_replay = False, staticmethod(note_replay)

    def aliases_of(self, tensor: Tensor) -> list[Tensor]:
        return _alias_set(tensor)

    def is_view(self, tensor: Tensor) -> bool:
        return tensor._view is not None

    def overwrite(self, tensor: Tensor, value: Value, grad_fn: GradNode) -> None:
        aliasing.rebind(tensor, value, 0)
        if grad_fn is not tensor._grad_fn:
            aliasing.set_grad_fn(tensor, grad_fn)

    def rebinder(self, proxy: Tensor) -> Any:
        writes = proxy._storage.version
        return rebind if writes == 1 else partial(rebind_counting, writes)

    def has_no_parent(self, tensor: str) -> str:
        return f"{tensor}._view is None"

    def storage(self, tensor: str) -> str:
        return f"({tensor} if {tensor}._view is None else {tensor}._view.base)._storage"

    def converted_members(self, kind: Any) -> dict[str, Any]:
        """PyTorch wraps the module as `_orig_mod`, and so has that prefix in its checkpoints."""

        def load(self: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
            for key in [each for each in state if each.startswith(f"{prefix}_orig_mod.")]:
                state[prefix + key.removeprefix(f"{prefix}_orig_mod.")] = state.pop(key)
            kind._load_from_state_dict(self, state, prefix, *others)

        return {"_orig_mod": property(unconverted), "_load_from_state_dict": load}

    def weights(self, module: Module) -> dict[str, tuple[Any, bool]]:
        named = (*module.named_parameters(), *module.named_buffers())
        return {name: (x, x.requires_grad) for name, x in named}

    def __reduce__(self) -> str:
        return "PYTORCH"


PYTORCH = _PyTorch()


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """`jitloom.to_static`. Every `mode` is the same, and sizes that vary become dynamic."""
    if mode not in _MODES or dynamic not in (None, True, False):
        raise ValueError(f"compile got mode={mode!r} and dynamic={dynamic!r}.")
    if options:
        raise unsupported(f"the option {next(iter(options))!r} of compile")
    if backend not in _BACKENDS:
        raise unsupported(f"backend={backend!r} in compile")
    if disable:
        return (lambda function: function) if model is None else model
    return convert(model, PYTORCH, Options(None, fullgraph, _BACKENDS[backend]))
