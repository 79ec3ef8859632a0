"""What the converter must know of strides and views, to give results their storage."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from jitloom._capture.front_end import Link
from jitloom._capture.program.numbers import hint_of, is_same, numbers_in, replace_numbers
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.ops import shapes
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor import aliasing
from jitloom._engine.tensor import layout as _layout
from jitloom._engine.tensor.aliasing import base_of
from jitloom._engine.tensor.layout import Layout
from jitloom._engine.tensor.tape import GradNode
from jitloom._engine.tensor.view_ops import ViewOp
from jitloom.torch._tensor import memory_formats
from jitloom.torch._tensor.tensor import Tensor

LABELS = ("_is_on_host",)

# Arguments


def traits(x: Tensor) -> tuple[Any, ...] | None:
    """Its strides decide whether an op gives a view or a copy."""
    layout, strides = x._layout, None
    if layout is not None and not _layout.is_dense(layout.shape, layout.strides):
        strides = layout.strides, layout.is_known
    return (strides, x.is_meta, x._is_on_host) if strides or x.is_meta or x._is_on_host else None


def set_traits(x: Tensor, found: tuple[Any, ...]) -> None:
    layout, is_meta, x._is_on_host = found
    if is_meta:
        raise Uncapturable("it uses a meta tensor")
    if layout is not None:
        shape, (strides, is_known) = x._stored.type.shape, layout
        # Results ask whether a known layout is dense, which would fix the strides that vary.
        x._layout = Layout(shape, strides, 0, is_known and not numbers_in((shape, strides)))


def rebind(x: Tensor, value: Value, record: GradNode) -> None:
    """`x._rebind`, but quicker for parameters and optimiser state."""
    if x._view is None and record.step is None:
        aliasing.rebind(x, value, 0)
    else:
        x._rebind(value, record)


def rebind_counting(writes: int, x: Tensor, value: Value, record: GradNode) -> None:
    """One write that stands for several, or for those through `.data`, which do not count."""
    root = base_of(x)
    counts = root._counts_writes
    root._counts_writes = counts and writes > 0
    try:
        x._rebind(value, record)
    finally:
        root._counts_writes = counts
    root._storage.version += counts * max(writes - 1, 0)


@intrinsic
def places(layout: Layout, rank: int) -> tuple[int, ...]:
    """The order of a result's axes must not turn on whether an extent that varies is 1."""
    shape, strides = (replace_numbers(x, lambda n: max(n.hint, 2)) for x in layout[:2])
    return memory_formats._places(Layout(shape, strides, 0, False), rank)


# Joins


def _arrangement(layout: Layout | None) -> tuple[tuple[int, ...], bool] | None:
    """The order of its axes and whether it has no gaps, at the present sizes. None is row-major."""
    if layout is None:
        return None
    shape, strides = (replace_numbers(tuple(each), hint_of) for each in layout[:2])
    if _layout.is_dense(shape, strides):
        return None
    order = _layout.axis_order(strides)
    return order, _layout.is_dense(shape, strides, order)


def form(structure: Mapping[str, Any]) -> Hashable:
    """Strides with gaps count too, unless they vary: a loop would then never settle."""
    layout = structure.get("_layout")
    arrangement, labels = _arrangement(layout), [bool(structure.get(x)) for x in LABELS]
    strides = layout.strides if layout and arrangement and not arrangement[1] else ()
    return arrangement, tuple([None if numbers_in(each) else each for each in strides]), *labels


def take_form(joined: Tensor, structures: Sequence[Mapping[str, Any]]) -> None:
    first, last = structures[0], structures[-1]
    vars(joined).update({name: True for name in LABELS if first.get(name)})
    if (arrangement := _arrangement(first.get("_layout"))) is None:
        return
    (order, has_no_gaps), shape = arrangement, joined._stored.type.shape
    strides, step = list(first["_layout"].strides), 1
    for axis in reversed(order):
        if has_no_gaps or not is_same(strides[axis], last["_layout"].strides[axis]):
            strides[axis] = step if has_no_gaps else step + 1
        step = strides[axis] * shape[axis]
    joined._layout = Layout(shape, tuple(strides), 0, False)


# Results


def links(handles: Sequence[Tensor], is_out: Callable[[Tensor], bool]) -> list[Link | None]:
    """A view needs its root, unless it has all of a storage that nothing else is given out of."""
    views = [x for x in handles if x._view is not None]
    needed = {id(base_of(x)) for x in views if not _is_all_alone(x, is_out)}
    return [_link(x, lambda y: id(y) in needed or is_out(y)) for x in handles]


def _family(x: Tensor) -> list[Tensor]:
    root = base_of(x)
    return [root] if root._alias_set is None else root._alias_set.living()


def _is_all_alone(x: Tensor, is_out: Callable[[Tensor], bool]) -> bool:
    assert x._view is not None
    is_whole = all(op in (shapes.reshape, shapes.permute) for op, _ in x._view.ops)
    return is_whole and not any(is_out(each) for each in _family(x) if each is not x)


def _link(x: Tensor, is_out: Callable[[Tensor], bool]) -> Link | None:
    root, base, steps = base_of(x), None, None
    marks: tuple[Any, ...] = tuple([(name, True) for name in LABELS if getattr(x, name)])
    arrangement = _arrangement(x._layout)
    layout = x._layout if arrangement and arrangement[1] else None
    if x._view is not None and is_out(root):
        base, steps, layout = root, x._view.ops, x._layout
    elif x._view is None:
        oldest = next(each for each in _family(x) if each._view is None and is_out(each))
        base = None if oldest is x else oldest
    if base is None and layout is None and not marks:
        return None
    return Link(base, (steps, layout, marks, x._counts_writes))


def attach(
    x: Tensor,
    base: Tensor | None,
    steps: tuple[ViewOp, ...] | None,
    layout: Layout | None,
    marks: tuple[tuple[str, bool], ...],
    counts_writes: bool,
) -> Tensor:
    """`x` has the right elements and history, and now gets its place in the storage of `base`."""
    vars(x).update(marks)
    if base is None:
        x._layout = layout
    elif steps is None:
        aliasing.point_at(x, base)
        base_of(x)._counts_writes = counts_writes
    else:
        assert layout is not None
        root = base_of(base)
        if base._view is not None:
            steps = (*base._view.ops, *steps)
            layout = layout._replace(offset=layout.offset + base._strided().offset)
        x._layout = layout
        aliasing.attach_view(x, root, steps)
    return x
