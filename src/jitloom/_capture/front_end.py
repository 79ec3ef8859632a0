"""What a front end tells the converter about itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import GradNode


class Traits(NamedTuple):
    """What ops ask of a handle besides its value and its history, such as its strides."""

    get: Callable[[Any], Any]
    """As plain data, or None for a handle that is as a new one."""
    set: Callable[[Any, Any], None]
    attributes: tuple[str, ...]
    """What `get` reads. A guard need not call it while these are the same objects."""


class Link(NamedTuple):
    """Where a result lies, in terms for `FrontEnd.attach`."""

    base: TensorBase | None
    """The handle whose elements it shares."""
    details: tuple[Any, ...]
    """Nested tuples of constants and numbers."""


class Writes(NamedTuple):
    """How often a handle has been changed."""

    version: int
    structure: Mapping[str, Any]


class FrontEnd:
    handle: ClassVar[type[TensorBase]]
    module: ClassVar[type]
    forward: ClassVar[str]
    """The method that a module defines."""
    mode: ClassVar[str]
    """The attribute that says whether a module is training."""

    op_modules: ClassVar[tuple[str, ...]] = ()
    """The modules that publish its ops. These and the tensor's methods are pure unless marked."""
    uploaders: ClassVar[tuple[Any, ...]] = ()
    """The functions that make a copy of a NumPy array, which is then an input like any other."""
    substitutes: ClassVar[Mapping[Any, Callable[..., Any]]] = {}
    """What is interpreted in place of a function."""
    history_queries: ClassVar[frozenset[str]] = frozenset()
    """The names of its functions that tell whether their argument has a gradient."""
    storage_queries: ClassVar[frozenset[str]] = frozenset()
    """Those that look at the storage around their argument, which is all of it unless a view."""
    state_queries: ClassVar[frozenset[str]] = frozenset()
    """Those that tell what has been done to a storage, or who else has it."""
    settings: ClassVar[tuple[tuple[object, str], ...]] = ()
    """The global attributes that pure functions read."""
    setters: ClassVar[tuple[tuple[object, str], ...]] = ()
    """The properties that change those, and so cannot be set in a capture either."""
    constants: ClassVar[tuple[type, ...]] = ()
    """Classes whose instances never change."""
    structure: ClassVar[frozenset[str]] = frozenset()
    """The attributes of a handle that say which others share its elements."""
    traits: ClassVar[Traits | None] = None
    """If its handles have any."""
    attach: ClassVar[Any]
    """A function of a new handle, a link's base and its details, which returns the handle."""
    note_replay: ClassVar[Any] = None
    """Gets a taped replay's inputs, their values and nodes, and the nodes that it gives out."""
    has_rows: ClassVar[bool] = False
    """Whether its links are those of rows, the only kind that a file holds."""
    tracks_by_default: ClassVar[bool] = True
    """Whether arrays have gradients unasked. A history then promises no backward pass, a leaf is
    nothing special, and a gradient that is not reached is zero."""

    def in_job(self, arguments: Any) -> AbstractContextManager[None]:
        """Around each capture and replay in a job of several ranks."""
        return nullcontext()

    def related(self, handle: Any) -> Iterable[TensorBase]:
        """The other handles that a write to `handle` may change."""
        return ()

    def is_view(self, handle: Any) -> bool:
        """Whether its value follows from that of another handle."""
        return False

    def overwrite(self, handle: Any, value: Value, record: GradNode) -> None:
        """Give a handle that is no view the state in which two paths join."""
        handle._storage.value, handle._grad_fn = value, record

    def count_writes(self, handle: Any, states: Sequence[Writes]) -> None:
        """After `overwrite`: it counts as written if any path has written it."""
        handle._storage.version = max(each.version for each in states)

    def rebinder(self, proxy: Any) -> Callable[[Any, Value, GradNode], None] | None:
        """What repeats the writes to `proxy` on the real handle, unless one `_rebind` does."""
        return None

    def form(self, structure: Mapping[str, Any]) -> Hashable:
        """Equal for handles whose structures can be joined."""
        return None

    def take_form(self, joined: Any, structures: Sequence[Mapping[str, Any]]) -> None:
        """Make a new handle like those that it joins."""

    def links(self, handles: Sequence[Any], is_out: Callable[[Any], bool]) -> list[Link | None]:
        """For each handle that is given out, unless it is as a new one."""
        raise NotImplementedError

    def storage(self, handle: str) -> str:
        """Code for the object that the aliases of a handle have in common."""
        return f"{handle}._storage"

    def has_written_through(self, handle: Any) -> bool:
        """Whether what was done to a handle would reach its parent, as rebinding it does not."""
        return False

    def has_no_parent(self, handle: str) -> str:
        """Code that tests it."""
        raise NotImplementedError

    def has_parent(self, handle: Any) -> bool:
        raise NotImplementedError

    def converted_members(self, kind: Any) -> dict[str, Any]:
        """What a converted module of this class has besides."""
        return {}

    def weights(self, module: Any) -> dict[str, tuple[TensorBase, bool]]:
        """Its arrays by name, each with whether it is trained."""
        raise NotImplementedError
