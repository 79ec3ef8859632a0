"""An array from outside is an input of the program. The interpreter gets a proxy in its place."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from jitloom._capture.marks import dynamic_axes
from jitloom._capture.program.guards import Source
from jitloom._capture.program.instructions import Array, Edge
from jitloom._capture.program.numbers import BindingTime, DynamicType, array_type, numbers_in
from jitloom._capture.tracer.recorder import opaque_history
from jitloom._engine.ir.capture import Uncapturable, reporting_to
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.storage import Storage
from jitloom._engine.tensor.tape import STOPPED, GradNode

if TYPE_CHECKING:
    from jitloom._capture.tracer.outside import Outside


class Proxied(NamedTuple):
    """A proxy, with the state that it began in."""

    proxy: TensorBase
    real: TensorBase
    source: Source
    cell: Storage
    value: Value
    record: GradNode
    was_stopped: bool


def proxied(outside: Outside, real: TensorBase, source: Source) -> Proxied:
    name, what = source.name, source.description
    try:
        with reporting_to(None):  # a view may take its steps only now, outside the program
            value, record = real._tracked()
    except NotImplementedError as error:
        raise Uncapturable(f"{what} is an array of a kind that is not supported") from error
    shape = [_extent(outside, real, source, *each) for each in enumerate(value.type.shape)]
    type = array_type(shape, value.type.dtype, value.type.weak)
    stand_in, array = outside.recorder.placeholder(type)
    outside.guards.run(
        f"held = {name}._storage; {array.grad_fn_name} = {name}._grad_fn; "
        f"{array.name} = held.stored if held.backing is None else held.value",
        f"{what} has changed",
    )
    _guard_type(outside, array, source)
    history = _history(outside, record, array, what) if type.dtype.is_float else STOPPED
    outside.recorder.name_history(history, stand_in, array)
    outside.arrays[source] = Edge(array, history)

    proxy = object.__new__(real.__class__)
    proxy._storage, proxy._grad_fn = Storage(stand_in), history
    TensorBase._rebind(proxy, stand_in, history)
    proxy._storage.version = 0
    _copy_traits(outside, real, source, proxy)
    return Proxied(proxy, real, source, proxy._storage, stand_in, history, history.stopped)


def _extent(outside: Outside, real: TensorBase, source: Source, axis: int, size: int) -> Any:
    policy = outside.policy
    has_changed = outside.experience.has_changed((*source.path, ("extent", axis)), size)
    if policy.binding_time is None:
        return size
    if axis in policy.declared.get(id(real), dynamic_axes(real)):
        return outside.recorder.number(max(size, policy.least_hint), BindingTime.BRANCHED)
    return outside.recorder.number(size, policy.binding_time) if has_changed and size > 1 else size


def _guard_type(outside: Outside, array: Array, source: Source) -> None:
    guards, what = outside.guards, source.description
    wanted: ArrayType = array.type
    found = f"{array.name}.type"
    if not isinstance(wanted, DynamicType):
        guards.require(f"{found} is {guards.constant(wanted)}", f"{what} is no longer {wanted}")
        return
    dynamic: dict[int, Any] = {
        axis: size for axis, size in enumerate(wanted.shape) if numbers_in(size)
    }
    tests = [
        f"len({found}.shape) == {len(wanted.shape)}",
        f"{found}.dtype is {guards.constant(wanted.dtype)}",
        *[
            f"{found}.shape[{n}] == {size}"
            for n, size in enumerate(wanted.shape)
            if n not in dynamic
        ],
    ]
    guards.require(" and ".join(tests), f"{what} is no longer like {wanted}")
    for axis, size in dynamic.items():
        extent = guards.fetch(source, ("extent", axis), f"{found}.shape[{axis}]", what)
        extent.axis = axis
        outside.numbers[extent] = size


def _history(outside: Outside, record: GradNode, array: Array, what: str) -> GradNode:
    guards, tracks_by_default = outside.guards, outside.front_end.tracks_by_default
    if outside.policy.is_for_saving:  # whoever loads it decides what is trained
        return GradNode() if tracks_by_default else opaque_history()
    changed = f"whether {what} has a gradient has changed"
    guards.require(f"{array.grad_fn_name}.stopped is {record.stopped}", changed)
    if record.stopped:
        return STOPPED
    if tracks_by_default:
        return GradNode()
    guards.require(f"type({array.grad_fn_name}) is {guards.constant(type(record))}", changed)
    return opaque_history() if type(record) is GradNode else type(record)()


def _copy_traits(outside: Outside, real: TensorBase, source: Source, proxy: TensorBase) -> None:
    if (traits := outside.front_end.traits) is None:
        return
    constant, what = outside.guards.constant, f"the layout or device of {source.description}"
    code = f"{constant(traits.get)}({source.name})"
    if (found := traits.get(real)) is not None:
        traits.set(proxy, outside.take(found, outside.guards.fetch(source, "traits", code, what)))
        return
    tests = [f"{source.name}.{x} is {constant(getattr(real, x))}" for x in traits.attributes]
    outside.guards.require(f"{' and '.join(tests)} or {code} is None", f"{what} has changed")
