"""`torch.compile`, which is `to_static` for Tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from jitloom._capture.front_end import FrontEnd, Traits
from jitloom._capture.function import Options
from jitloom._capture.modules import convert, unconverted
from jitloom._capture.tracer.values import Growing
from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.saved import note_replay
from jitloom._engine.tensor.tape import GradNode
from jitloom.torch import _replayed_storage as storages
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._ops import dispatch, manipulation
from jitloom.torch._tensor import devices, dtypes, memory_formats
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.modules.module import Module

_MODES = None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"
_BACKENDS = {"inductor": None, "cudagraphs": None, "eager": "unfused", "aot_eager": "unfused"}


def _stack(tensors: Any, dim: int = 0) -> Any:
    if not isinstance(tensors, Growing) or tensors.are_numbers:
        return NotImplemented
    if not tensors:
        raise ValueError("stack needs at least one tensor.")
    return tensors.stacked.movedim(0, dim).clone()


def _cat(tensors: Any, dim: int = 0) -> Any:
    if not isinstance(tensors, Growing) or tensors.are_numbers:
        return NotImplemented
    axis = dim % (tensors.stacked.ndim - 1)
    return _stack(tensors, axis).flatten(axis, axis + 1)


def _places(layout: Any, rank: int) -> Any:
    return storages.places(layout, rank)


def _change_device(device: Any) -> None:
    refuse_capture("it changes the default device")


class _PyTorch(FrontEnd):
    handle, module, forward = Tensor, Module, "forward"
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
        devices.set_default_device: _change_device,
    }
    history_queries = frozenset(("requires_grad", "is_leaf", "grad_fn"))
    storage_queries = frozenset(("_base", "as_strided", "storage_offset", "untyped_storage"))
    state_queries = frozenset(("_version", "is_set_to", "is_shared"))
    settings = (
        (dtypes.DEFAULT, "dtype"),
        (CONTEXT, "default_devices"),
        (CONTEXT, "autocast_regions"),
        (dispatch.STATE, "has_modes"),
        (dispatch.STATE, "disabled"),
    )
    constants = dtypes.dtype, dtypes.layout, dtypes.memory_format, devices.device
    structure = frozenset(
        ("_view", "_alias_set", "_layout", "_parts", "_counts_writes", "_is_on_host")
    )
    traits = Traits(storages.traits, storages.set_traits, ("_layout", "is_meta", *storages.LABELS))
    attach, links = staticmethod(storages.attach), staticmethod(storages.links)
    form, take_form = staticmethod(storages.form), staticmethod(storages.take_form)
    tracks_by_default, note_replay = False, staticmethod(note_replay)

    def related(self, handle: Tensor) -> list[Tensor]:
        root = aliasing.base_of(handle)
        return [root] if root._alias_set is None else root._alias_set.living()

    def is_view(self, handle: Tensor) -> bool:
        return handle._view is not None

    def overwrite(self, handle: Tensor, value: Value, record: GradNode) -> None:
        aliasing.rebind(handle, value, 0)
        if record is not handle._grad_fn:
            aliasing.set_grad_fn(handle, record)

    def rebinder(self, proxy: Tensor) -> Any:
        writes = proxy._storage.version
        return storages.rebind if writes == 1 else partial(storages.rebind_counting, writes)

    def has_no_parent(self, handle: str) -> str:
        return f"{handle}._view is None"

    def storage(self, handle: str) -> str:
        return f"({handle} if {handle}._view is None else {handle}._view.base)._storage"

    def converted_members(self, kind: Any) -> dict[str, Any]:
        """PyTorch wraps the module as `_orig_mod`, and so has that prefix in its checkpoints."""

        def load(self: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
            for key in [each for each in state if each.startswith(f"{prefix}_orig_mod.")]:
                state[prefix + key.removeprefix(f"{prefix}_orig_mod.")] = state.pop(key)
            kind._load_from_state_dict(self, state, prefix, *others)

        return {"_orig_mod": property(unconverted), "_load_from_state_dict": load}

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
