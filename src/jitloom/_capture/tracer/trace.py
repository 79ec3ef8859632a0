"""One capture, with all of its state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, Protocol

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.program.instructions import Warn
from jitloom._capture.tracer.aliases import Aliases, Origins
from jitloom._capture.tracer.environment import Outside
from jitloom._capture.tracer.guarded_dict import OutsideDict
from jitloom._capture.tracer.policy import Experience, Policy
from jitloom._capture.tracer.recorder import Recorder
from jitloom._capture.tracer.side_effects import Journal
from jitloom._capture.tracer.values import Internal, is_constant, is_engine_object
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.runtime.call_sites import Site
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import modes
from jitloom._engine.tensor.generator import Generator


class CallFrame(Protocol):
    """What the trace needs of an interpreter frame, to attribute ops and errors to a line."""

    function: FunctionType
    code: CodeType
    line: int
    is_library: bool
    is_the_users: bool


class Trace(Internal, ABC):
    def __init__(self, front_end: FrontEnd, experience: Experience, policy: Policy) -> None:
        self.front_end = front_end
        self.modes = modes()
        """The thread's, as the capture starts."""
        self.frames: list[CallFrame] = []
        """The interpreter's, outermost first."""
        self.recorder = Recorder(self.where, self._site, policy)
        self.journal = Journal(front_end)
        self.recorder.draw, self.recorder.touch = self._draw, self.journal.touch
        self.recorder.warn = self._warn
        self.recorder.stack = lambda: [frame.code for frame in self.frames]
        self.outside = Outside(self.recorder, self.journal, experience, policy)
        self.doubts = self.outside.doubts
        self.aliases = Aliases()
        self.origins = Origins(self.journal)
        self.class_attributes: dict[tuple[type, str, type | None], Any] = {}
        """What `attributes.of_class` has found and guarded."""
        self.absent_names: dict[type, set[str]] = defaultdict(set)
        """By class, the attributes that it was found not to define."""
        self._class_dicts: dict[type, Mapping[str, Any]] = {}
        self.cells: set[tuple[int, str]] = set()
        """The variables of closures that have been guarded, by function and name."""
        self.advanced: list[Iterator[Any]] = []
        """For each item that was taken from an iterator which the code holds, that iterator."""

    @abstractmethod
    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        """Call anything, as interpreted code would."""

    @abstractmethod
    def inline(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        """Interpret a polyfill or a substitute, whatever its purity."""

    def is_constant(self, value: object) -> bool:
        return is_constant(value, self.front_end.constants)

    def class_dict(self, kind: type) -> str:
        """Code for its `__dict__`."""
        return self.outside.guards.constant(self._class_dicts.setdefault(kind, vars(kind)))

    @property
    def is_in_library(self) -> bool:
        """Whether the code that is being interpreted is jitloom's own, or Python's."""
        return bool(self.frames) and not self.frames[-1].is_the_users

    def _user_frame(self) -> CallFrame | None:
        own = (frame for frame in reversed(self.frames) if frame.is_the_users)
        return next(own, self.frames[0] if self.frames else None)

    def where(self) -> str:
        frame = self._user_frame()
        return "the call" if frame is None else f"{frame.code.co_filename}:{frame.line}"

    def _site(self) -> Site | None:
        frame = self._user_frame()
        return None if frame is None else _site_of(frame.code, frame.line)

    def _warn(self, message: str) -> None:
        frame = self._user_frame()
        warning = Warn(message, "<to_static>", 1, {"__name__": "jitloom"})
        if frame is not None:
            warning = Warn(message, frame.code.co_filename, frame.line, frame.function.__globals__)
        if self.recorder.is_for_saving:
            warning.give()
        else:
            self.recorder.emit(warning)

    def _draw(self, generator: Generator, count: Any) -> tuple[Any, Any]:
        state = self.outside.namespace(self.outside.take_root(generator, "the random stream"))
        key, offset = state["key"], state["offset"]
        state["offset"] = self.recorder.calculate("add", offset, count)
        return key, offset

    # What is new, and what changes

    def born(self, value: Any) -> Any:
        """Note the objects in `value` that have not been seen before."""
        stack = [value]
        while stack:
            each = stack.pop()
            if isinstance(each, tuple):
                stack.extend(each)
            elif not is_constant(each) and self.journal.birth(each) is None:
                self.journal.born(each)
                if isinstance(each, TensorBase):
                    self.keep_joined_relatives(each)
                    stack += [*self.front_end.related(each), vars(each)]
                elif type(each) in (list, dict):
                    stack += each.values() if type(each) is dict else each
                elif type(each).__dictoffset__ and not is_engine_object(each):
                    self.journal.born(object.__getattribute__(each, "__dict__"))
        return value

    def keep_joined_relatives(self, handle: TensorBase) -> None:
        """A write to `handle` reaches the arrays that those may be, though no name holds them."""
        for each in self.front_end.related(handle):
            if each is not handle and self.origins.of_join(each) is not None:
                self.aliases.keep(each)

    def touch(self, place: Any) -> None:
        """Call this before a container or an object's attributes are changed."""
        self.doubts.before_change(place)
        self.journal.touch(place.writes if type(place) is OutsideDict else place)

    def touch_handle(self, handle: TensorBase) -> list[TensorBase]:
        """Call this before it is changed. Gives it, and those that may change with it."""
        handles = [handle, *self.front_end.related(handle)]
        for each in handles:
            self.journal.touch(each)
        return handles

    def may_be_another(self, value: Any) -> bool:
        """Whether it stands for one of several objects, and so has no identity of its own."""
        if isinstance(value, TensorBase):
            return self.aliases.is_joined(value)
        return self.doubts.is_copy(value)

    def check_resumable(self, value: Any) -> None:
        """For an object whose state cannot be put back, such as an iterator."""
        if self.journal.is_older_than_branch(value):
            raise Uncapturable(f"a {type(value).__name__} would move on along one path only")


@lru_cache(maxsize=4096)
def _site_of(code: CodeType, line: int) -> Site | None:
    for start, _, own in code.co_lines():
        if own == line:
            return code, start
    inner = (_site_of(each, line) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, inner), None)
