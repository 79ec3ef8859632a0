"""The graph that composite bodies build and the compiler reads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from operator import attrgetter
from typing import Any, ClassVar, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from jitloom._engine.ir.dtypes import DType, Scalar
from jitloom._engine.ir.expr import Index, as_index, product
from jitloom._engine.ir.sizes import as_size, specialize_zero_one
from jitloom._engine.purity import opaque

T = TypeVar("T")
_ARGS = attrgetter("args")

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Node | Scalar"
Gradients: TypeAlias = Sequence["Node | None"]
Batches: TypeAlias = Sequence["Node | None"]
"""For each argument, itself with a batch axis in front, or None if all slices share it."""


@opaque
class ArrayType:
    """Extents and dtype. Equal types are one object, so they hash and compare by identity.

    A `weak` type is that of a Python number, which yields to the arrays it is combined with.
    `shape` is for bodies, where comparisons leave guards; `extents` is for the compiler.
    """

    __slots__ = ("__weakref__", "dtype", "erased", "extents", "shape", "size", "weak")
    _interned: ClassVar[WeakValueDictionary[object, ArrayType]] = WeakValueDictionary()

    extents: tuple[Index, ...]
    shape: Shape
    size: Index
    dtype: DType
    weak: bool
    erased: tuple[int, DType, bool]
    """The type without its extents: rank, dtype and weakness."""

    def __new__(cls, shape: Iterable[Index], dtype: DType, weak: bool = False) -> ArrayType:
        extents = tuple(map(as_index, shape))
        self = cls._interned.get((extents, dtype, weak))
        if self is None:
            self = super().__new__(cls)
            self.extents, self.dtype, self.weak = extents, dtype, weak
            self.shape = tuple(map(as_size, extents))
            self.size, self.erased = product(extents), (len(extents), dtype, weak)
            self = cls._interned.setdefault((extents, dtype, weak), self)
        return self

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def batched(self, size: Index) -> ArrayType:
        return ArrayType((size, *self.extents), self.dtype, self.weak)


concrete_type = lru_cache(maxsize=4096)(ArrayType)
"""`ArrayType` for a tuple of ints. It is quicker, and keeps recent types from being made anew."""


def specialized_extents(shape: Iterable[Index]) -> tuple[Index, ...]:
    return tuple([specialize_zero_one(as_index(extent)) for extent in shape])


@opaque
class Primitive:
    """One of the few operations that everything else is written in."""

    def gradient(self, grad: Node, out: Node, *args: Node) -> Gradients:
        """The gradient for each argument, as ordinary ops. Trailing Nones may be left out."""
        return ()

    def tangent(self, tangents: Gradients, out: Node, *args: Node) -> Node | None:
        """The tangent of `out`. Without a rule of its own, that of `gradient` is transposed."""
        return NotImplemented  # type: ignore[no-any-return]

    def batched(self, batches: Batches, out: Node, *args: Node) -> Node:
        """`out` for all slices, along a new first axis."""
        raise NotImplementedError(f"vmap cannot map the primitive {type(self).__name__}.")


def batch_size(batches: Batches) -> Index:
    return next(batch.extents[0] for batch in batches if batch is not None)


@dataclass(frozen=True)
class Parameter(Primitive):
    """An input of the graph."""

    position: int


@dataclass(frozen=True)
class Constant(Primitive):
    """One value at every position."""

    value: Scalar = field(compare=False)
    text: str = field(init=False)
    """Compared in place of the value, which would confuse 0.0 with -0.0."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", repr(self.value))


@dataclass(frozen=True)
class Stored(Primitive):
    """Its argument, in memory with the axes in `order` from outermost to innermost.

    Without an order it is a barrier: the layout is the compiler's, and nothing is fused across.
    """

    order: tuple[int, ...] | None = None

    def gradient(self, grad: Node, out: Node, *args: Node) -> Gradients:
        return (grad,)

    def batched(self, batches: Batches, out: Node, *args: Node) -> Node:
        assert batches[0] is not None
        return stored(batches[0], None if self.order is None else [0, *[n + 1 for n in self.order]])


class LibraryCall(Primitive):
    """A device's own kernel, such as a GEMM. It reads stored operands and writes row-major."""

    @property
    def epilogue_space(self) -> tuple[Index, ...] | None:
        """The loops of an epilogue over the result, if this call can run one."""
        return None

    @property
    def operations(self) -> Index:
        """The arithmetic that it does, for reports."""
        return 0


def _operator(name: str, *, reflected: bool = False) -> Callable[[Node, Operand], Node]:
    def method(self: Node, other: Operand) -> Node:
        op = elementwise.OPS[name]
        return op(other, self) if reflected else op(self, other)

    return method


_next_serial = count().__next__


@opaque
class Node:
    """A primitive applied to other nodes. `==` is identity; `eq` and `ne` compare elements."""

    __slots__ = ("args", "origin", "primitive", "serial", "type")

    def __init__(
        self, primitive: Primitive, args: tuple[Node, ...], type: ArrayType, origin: int = -1
    ) -> None:
        self.primitive = primitive
        self.args = args
        self.type = type
        self.serial = _next_serial()
        self.origin = origin
        """In a plan, the position of the recorded call that this node came from."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def extents(self) -> tuple[Index, ...]:
        return self.type.extents

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.extents)

    @property
    def size(self) -> int:
        return as_size(self.type.size)

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.type}>"

    def __bool__(self) -> bool:
        raise TypeError("A traced array has no truth value; use `where` to choose by its elements.")

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Node:
        return elementwise.NEG(self)

    def __abs__(self) -> Node:
        return elementwise.ABS(self)

    def __invert__(self) -> Node:
        return elementwise.INVERT(self)

    def cast(self, dtype: DType) -> Node:
        return elementwise.cast(self, dtype)


def stored(x: Node, order: Sequence[int] | None = None) -> Node:
    return Node(Stored(None if order is None else tuple(order)), (x,), x.type)


def topological(roots: Iterable[T], inputs: Callable[[T], Iterable[T]] = _ARGS) -> list[T]:
    """Every node that `roots` depend on, each after its inputs."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        node, remaining = stack[-1]
        for child in remaining:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(inputs(child))))
                break
        else:
            stack.pop()
            order.append(node)
    return order[:-1]


# A node's operators are element-wise ops, which are themselves built of nodes.
from jitloom._engine.ir import elementwise  # noqa: E402
