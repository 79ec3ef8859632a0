"""Composites: functions of nodes that are recorded as one call, and expanded when planned."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar, overload

from jitloom._engine.ir.autodiff import WithGradient, backpropagate, value_inputs
from jitloom._engine.ir.capture import SymbolicNumber
from jitloom._engine.ir.elementwise import as_node
from jitloom._engine.ir.node import ArrayType, Gradients, Node, Parameter, topological
from jitloom._engine.purity import opaque

P = ParamSpec("P")
R = TypeVar("R")

Attributes: TypeAlias = tuple[tuple[str, Any], ...]
OperandTypes: TypeAlias = tuple["ArrayType | None", ...]


@opaque
@dataclass(frozen=True)
class Body:
    """A composite traced for certain operand types."""

    nodes: list[Node]
    """What the outputs' values depend on, in the order in which the body made them."""
    outputs: tuple[Node | None, ...]
    returns_tuple: bool

    @classmethod
    def of(cls, result: Node | tuple[Node | None, ...] | None) -> Body:
        outputs = result if isinstance(result, tuple) else (result,)
        nodes = topological((output for output in outputs if output is not None), value_inputs)
        return cls(sorted(nodes, key=attrgetter("serial")), outputs, isinstance(result, tuple))


@opaque
class Composite(Generic[P, R]):
    """A pure function from nodes to a node or a tuple of them.

    Operands are positional: nodes, or None for an absent one. A Python number arrives as a weak
    0-d node, so changing it costs nothing. Attributes are keywords and must be hashable, and
    never floats. Each new value of an attribute means a new trace, except for those named in
    `sizes`, whose ints may become symbols.
    """

    runs_once = False
    """Whether its results are stored while anything reaches them, since it may not be pure."""

    def __init__(
        self, function: Callable[P, R], sizes: Sequence[str] = (), name: str | None = None
    ) -> None:
        self.function = function
        self.sizes = frozenset(sizes)
        self.name = name or function.__name__
        self.__doc__ = function.__doc__
        self._rule: Callable[..., Gradients] | None = None
        self._derivatives: dict[object, Composite[..., Any]] = {}

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: P.args, **attributes: P.kwargs) -> R:
        """Use this composite inside another's body."""
        operands: Any = [arg if arg is None else as_node(arg) for arg in args]  # type: ignore[arg-type]
        result: Any = self.function(*operands, **attributes)
        if self._rule is not None:
            first, *residuals = result if isinstance(result, tuple) else (result,)
            rule = partial(self._declared, [x is not None for x in operands], attributes)
            present = [x for x in operands if x is not None]
            first = Node(WithGradient(rule), (first, *present, *residuals), first.type)
            result = (first, *residuals) if isinstance(result, tuple) else first
        return result  # type: ignore[no-any-return]

    def gradient(self, rule: Callable[..., Gradients]) -> Callable[..., Gradients]:
        """Declare the first output's gradient, in place of the one that the body implies.

        `rule(grad, out, *operands, *other_outputs, **attributes)` returns one for each operand.
        """
        self._rule = rule
        return rule

    def _declared(
        self, present: list[bool], attributes: Mapping[str, Any], grad: Node, out: Node, *args: Node
    ) -> Gradients:
        assert self._rule is not None
        remaining = iter(args)
        operands = [next(remaining) if is_present else None for is_present in present]
        grads = self._rule(grad, out, *operands, *remaining, **attributes)
        return [grad for grad, is_present in zip(grads, present, strict=False) if is_present]

    def trace(self, types: OperandTypes, attributes: Attributes) -> Body:
        operands: Any = [
            None if type is None else Node(Parameter(position), (), type)
            for position, type in enumerate(types)
        ]
        result: Any = self(*operands, **dict(attributes))
        return Body.of(result)

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[bool, ...]) -> Composite[..., Any]:
        """The composite that computes the gradients of the `wanted` operands.

        It takes this one's operands, its outputs, and a gradient for each `seeded` output. It
        returns a tuple, or the only gradient alone; one that nothing reaches is None.
        """
        if (wanted, seeded) not in self._derivatives:
            body = partial(self._differentiate, wanted, seeded)
            derived = Composite(body, tuple(self.sizes), f"{self.name}.grad")
            self._derivatives[wanted, seeded] = derived
        return self._derivatives[wanted, seeded]

    def _differentiate(
        self, wanted: tuple[bool, ...], seeded: tuple[bool, ...], *args: Any, **attributes: Any
    ) -> Any:
        operands, rest = args[: len(wanted)], args[len(wanted) :]
        given, seeds = rest[: len(seeded)], rest[len(seeded) :]
        result: Any = self(*operands, **attributes)
        outputs = result if isinstance(result, tuple) else (result,)
        grads = backpropagate(
            list(zip(compress(outputs, seeded), seeds, strict=True)),
            list(compress(operands, wanted)),
            {out: saved for out, saved in zip(outputs, given, strict=True) if out is not None},
        )
        return grads[0] if len(grads) == 1 else tuple(grads)

    def erase_sizes(self, attributes: Attributes) -> tuple[Attributes, list[int]]:
        """The attributes with `int` itself in place of each size, and those sizes."""
        found: list[int] = []
        if self.sizes:
            erased = [(k, _erased(v, found) if k in self.sizes else v) for k, v in attributes]
            attributes = tuple(erased)
        return attributes, found

    def with_sizes(self, erased: Attributes, sizes: Iterator[int]) -> Attributes:
        """The inverse of `erase_sizes`."""
        return tuple([(k, _restored(v, sizes) if k in self.sizes else v) for k, v in erased])


def _erased(value: Any, found: list[Any]) -> Any:
    if type(value) is int or isinstance(value, SymbolicNumber):
        found.append(value)
        return int
    return tuple([_erased(each, found) for each in value]) if isinstance(value, tuple) else value


def _restored(value: Any, sizes: Iterator[int]) -> Any:
    if value is int:
        return next(sizes)
    return tuple([_restored(each, sizes) for each in value]) if isinstance(value, tuple) else value


@overload
def composite(function: Callable[P, R], /) -> Composite[P, R]: ...
@overload
def composite(*, sizes: Sequence[str]) -> Callable[[Callable[P, R]], Composite[P, R]]: ...
def composite(function: Any = None, /, *, sizes: Sequence[str] = ()) -> Any:
    """Make a function a `Composite`."""
    return Composite(function) if function else partial(Composite, sizes=sizes)
