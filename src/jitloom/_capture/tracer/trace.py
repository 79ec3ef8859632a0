"""`Trace`: the state of one capture, which the interpreter passes everywhere."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.tracer.aliases import Aliases, Origins
from jitloom._capture.tracer.environment import Environment, Policy, ValueProfile
from jitloom._capture.tracer.guarded_dict import GuardedDict
from jitloom._capture.tracer.recorder import Recorder
from jitloom._capture.tracer.side_effects import SideEffects
from jitloom._capture.tracer.values import Internal, is_constant, is_engine_object
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.tensor.aliasing import instance_dict
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import modes
from jitloom._engine.tensor.generator import Generator


class Trace(Internal, ABC):
    def __init__(self, front_end: FrontEnd, profile: ValueProfile, policy: Policy) -> None:
        self.front_end = front_end
        self.modes = modes()
        """The thread's modes at the start of the capture."""
        self.recorder = Recorder(policy.is_for_saving, policy.item_hint)
        self.recorder.may_specialize |= policy.may_specialize
        self.frames = self.recorder.frames
        self.effects = SideEffects(front_end)
        self.recorder.draw, self.recorder.will_mutate = self._draw, self.effects.will_mutate
        self.env = Environment(self.recorder, self.effects, profile, policy)
        self.poison = self.env.poison
        self.aliases = Aliases()
        self.origins = Origins(self.effects)
        self.class_attributes: dict[tuple[type, str, type | None], Any] = {}
        """What `attributes.of_class` has found and guarded."""
        self.absent_names: dict[type, set[str]] = defaultdict(set)
        """By class, the attributes that it was found not to define."""
        self._class_dicts: dict[type, Mapping[str, Any]] = {}
        self.cells: set[tuple[int, str]] = set()
        """The variables of closures that have been guarded, by function and name."""
        self.advanced: list[Iterator[Any]] = []
        """The iterators that interpreted code has advanced, once for each item."""
        self.cleanups = 0
        """How many `with` and `finally` blocks have yet to end."""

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
        return self.env.guards.constant(self._class_dicts.setdefault(kind, vars(kind)))

    @property
    def is_in_library(self) -> bool:
        """Whether the code that is being interpreted is jitloom's own, or Python's."""
        return bool(self.frames) and not self.frames[-1].is_user_code

    def _draw(self, generator: Generator, count: Any) -> tuple[Any, Any]:
        state = self.env.namespace(self.env.wrap_root(generator, "the random stream"))
        key, offset = state["key"], state["offset"]
        state["offset"] = self.recorder.calculate("add", offset, count)
        return key, offset

    # Creation and mutation

    def track_new(self, value: Any) -> Any:
        """Register the objects in `value` that have not been seen before as newly created."""
        stack = [value]
        while stack:
            each = stack.pop()
            if isinstance(each, tuple):
                stack.extend(each)
            elif not is_constant(each) and self.effects.created_at(each) is None:
                self.effects.register(each)
                if isinstance(each, TensorBase):
                    self.keep_phi_aliases(each)
                    stack += [*self.front_end.aliases_of(each), instance_dict(each)]
                elif type(each) in (list, dict):
                    stack += each.values() if type(each) is dict else each
                elif type(each).__dictoffset__ and not is_engine_object(each):
                    self.effects.register(object.__getattribute__(each, "__dict__"))
        return value

    def keep_phi_aliases(self, tensor: TensorBase) -> None:
        """Keep alive the phis that alias `tensor`, since a write to it reaches their sources."""
        for each in self.front_end.aliases_of(tensor):
            if each is not tensor and self.origins.of_phi(each) is not None:
                self.aliases.keep(each)

    def will_mutate(self, place: Any) -> None:
        """Call this before a container or an object's attributes are changed."""
        self.poison.before_change(place)
        self.effects.will_mutate(place.writes if type(place) is GuardedDict else place)

    def will_mutate_tensor(self, tensor: TensorBase) -> list[TensorBase]:
        """Call this before a tensor is mutated. Gives the tensor and its aliases."""
        tensors = [tensor, *self.front_end.aliases_of(tensor)]
        for each in tensors:
            self.effects.will_mutate(each)
        return tensors

    def check_resumable(self, value: Any) -> None:
        """Break the graph if an arm advances an older iterator, which cannot be rolled back."""
        if self.effects.is_older_than_branch(value):
            raise GraphBreak(f"a {type(value).__name__} would move on along one path only")
