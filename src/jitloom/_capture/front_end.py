"""The interface through which the converter handles a front end's tensors, ops and modules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, cast

from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.storage import Backing, Storage
from jitloom._engine.tensor.tape import GradNode


class Metadata(NamedTuple):
    """Access to what ops read of a tensor besides its value and grad_fn, such as its strides."""

    get: Callable[[Any], Any]
    """Gives plain data, or None if the tensor has the default metadata."""
    set: Callable[[Any, Any], None]
    attributes: tuple[str, ...]
    """What `get` reads. A guard need not call it while these are the same objects."""


class ViewLink(NamedTuple):
    """The place of a result in its base's storage: the arguments of `FrontEnd.attach`."""

    base: TensorBase | None
    """The tensor whose elements it shares."""
    details: tuple[Any, ...]
    """Nested tuples of constants and numbers."""


class TensorState(NamedTuple):
    """A snapshot of a tensor, from which a capture can restore it."""

    storage: Storage
    backing: Backing | None
    value: Value
    version: int
    grad_fn: GradNode
    is_stopped: bool
    view_info: dict[str, Any]

    def differs_from(self, other: TensorState) -> bool:
        return self.value is not other.value or self.grad_fn is not other.grad_fn


class FrontEnd:
    tensor_class: ClassVar[type[TensorBase]]
    module: ClassVar[type]
    forward: ClassVar[str]
    """The method that a module defines."""
    mode: ClassVar[str]
    """The attribute that says whether a module is training."""

    op_modules: ClassVar[tuple[str, ...]] = ()
    """The modules that publish its ops. These and the tensor's methods are pure unless marked."""
    uploaders: ClassVar[tuple[Any, ...]] = ()
    """The functions that copy a NumPy array into a tensor. The array becomes a program input."""
    substitutes: ClassVar[Mapping[Any, Callable[..., Any]]] = {}
    """By function, a substitute to interpret. It returns `NotImplemented` to decline."""
    grad_queries: ClassVar[frozenset[str]] = frozenset()
    """The names of its functions that tell whether their argument has a gradient."""
    storage_queries: ClassVar[frozenset[str]] = frozenset()
    """The names of those that depend on their argument's whole storage."""
    state_queries: ClassVar[frozenset[str]] = frozenset()
    """The names of those that read a storage's version or its sharing."""
    settings: ClassVar[tuple[tuple[object, str], ...]] = ()
    """The global attributes that pure functions read."""
    setters: ClassVar[tuple[tuple[object, str], ...]] = ()
    """The properties that change the settings, and so break the graph when they are set."""
    constants: ClassVar[tuple[type, ...]] = ()
    """Classes whose instances never change."""
    view_info: ClassVar[frozenset[str]] = frozenset()
    """The attributes of a tensor that describe its layout, its base and its aliases."""
    metadata: ClassVar[Metadata | None] = None
    """If its tensors have any."""
    attach: ClassVar[Any]
    """`attach(tensor, base, *details)` makes a new tensor the view that a `ViewLink` describes."""
    note_replay: ClassVar[Any] = None
    """Gets a taped replay's inputs, their values and nodes, and the nodes that it returns."""
    has_rows: ClassVar[bool] = False
    """Whether its views are rows of their base, the only kind that a saved graph can hold."""
    tracks_by_default: ClassVar[bool] = True
    """Whether float tensors require a gradient by default, as in Jittor.

    A grad_fn then promises no backward pass, a leaf is nothing special, and a gradient that is not
    reached is zero.
    """

    @staticmethod
    def of(value: object) -> FrontEnd | None:
        """That of a module or a tensor, whose class says where it is defined."""
        home = getattr(type(value), "_front_end_path", None)
        return None if home is None else cast("FrontEnd", resolve_name(home))

    def in_job(self, arguments: Any) -> AbstractContextManager[None]:
        """Around each capture and replay in a job of several ranks."""
        return nullcontext()

    def aliases_of(self, tensor: Any) -> Iterable[TensorBase]:
        """The other tensors that a write to `tensor` may change."""
        return ()

    def is_view(self, tensor: Any) -> bool:
        """Whether its value is derived from that of its base."""
        return False

    def overwrite(self, tensor: Any, value: Value, grad_fn: GradNode) -> None:
        """Bind a tensor that is not a view to the value and grad_fn of a phi."""
        tensor._storage.value, tensor._grad_fn = value, grad_fn

    def count_writes(self, tensor: Any, states: Sequence[TensorState]) -> None:
        """After `overwrite`: advance its version if either arm has written it."""
        tensor._storage.version = max(each.version for each in states)

    def rebinder(self, proxy: Any) -> Callable[[Any, Value, GradNode], None] | None:
        """What repeats the writes to `proxy` on the real tensor, unless one `_rebind` does."""
        return None

    def signature(self, view_info: Mapping[str, Any]) -> Hashable:
        """Equal for tensors whose `view_info` can be merged."""
        return None

    def merge_view_info(self, merged: Any, view_infos: Sequence[Mapping[str, Any]]) -> None:
        """Give a phi's tensor the layout of the tensors that it merges."""

    def links(
        self, tensors: Sequence[Any], escapes: Callable[[Any], bool]
    ) -> list[ViewLink | None]:
        """A link for each tensor that is returned, or None if it needs no base or layout."""
        raise NotImplementedError

    def storage(self, tensor: str) -> str:
        """Guard code for the storage that a tensor's aliases share."""
        return f"{tensor}._storage"

    def has_written_through(self, tensor: Any) -> bool:
        """Whether a tensor's writes would reach its base. Rebinding it does not."""
        return False

    def has_no_parent(self, tensor: str) -> str:
        """Guard code that tests that a tensor is not a view."""
        raise NotImplementedError

    def has_parent(self, tensor: Any) -> bool:
        raise NotImplementedError

    def converted_members(self, kind: Any) -> dict[str, Any]:
        """Extra class attributes for the converted form of a module of this class."""
        return {}

    def weights(self, module: Any) -> dict[str, tuple[TensorBase, bool]]:
        """Its tensors by name, each with whether it is trained."""
        raise NotImplementedError
