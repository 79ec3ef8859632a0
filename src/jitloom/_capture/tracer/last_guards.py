"""The guards that are known to be needed only once the function has ended."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from types import FunctionType, MethodType, ModuleType
from typing import Any

from numpy.lib.array_utils import byte_bounds

from jitloom._capture.program.guards import Guards, listed
from jitloom._capture.program.program import Rebind, Write
from jitloom._capture.tracer.trace import Trace
from jitloom._engine.purity import is_jitloom_module
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.storage import Storage
from jitloom._engine.tensor.tape import STOPPED, GradNode, ancestry


def guard_classes(trace: Trace) -> None:
    """Of jitloom's own, only those count that the program has an instance of, without mixins."""
    guards, front_end = trace.outside.guards, trace.front_end
    kinds = {front_end.handle, *[type(real) for real, _ in trace.outside.objects()]}
    mixins = {*front_end.module.__mro__[1:], *front_end.handle.__mro__[1:]}
    held = {base for kind in kinds for base in kind.__mro__} - mixins
    for kind, names in trace.absent_names.items():
        if is_jitloom_module(kind.__module__) and kind not in held:
            continue
        own = trace.class_dict(kind)
        test = " and ".join(f"{guards.constant(name)} not in {own}" for name in sorted(names))
        guards.require(test, f"the class {kind.__name__} has gained an attribute")


def guard_histories(trace: Trace) -> None:
    """A backward pass inside the function ends at its inputs, and so must have no more to do."""
    guards, inputs = trace.outside.guards, trace.outside.arrays
    names = {edge.grad_fn: edge.array.grad_fn_name for edge in inputs.values()}
    for behind, wanted in trace.recorder.passes:
        named = "".join(f"{names[each]}, " for each in wanted or () if each in names)
        targets = "None" if wanted is None else f"({named})"
        for source, (array, record) in inputs.items():
            if record in behind and record is not STOPPED:
                name = array.grad_fn_name
                is_leaf = f"{name}.step is None and {name}.hook is None and not {name}.parents"
                guards.require(
                    f"{is_leaf} or {guards.constant(_ends_a_pass)}({name}, {targets})",
                    f"a gradient would go on through the history or a hook of {source.description}",
                )


def _ends_a_pass(record: GradNode, targets: tuple[GradNode, ...] | None) -> bool:
    """Whether a backward pass that reaches `record` has nothing to do behind it."""
    if record.hook is not None:
        return False
    if targets is None:
        return record.step is None and record.inputs is not None
    oldest = min([target.serial for target in targets], default=record.serial)
    return set(targets).isdisjoint(ancestry(record.parents, oldest))


def compares_arrays(trace: Trace) -> bool:
    return bool(trace.recorder.passes) or any(
        issubclass(x, TensorBase) for x in trace.outside.compared
    )


def guard_distinctness(trace: Trace, rebinds: list[Rebind], writes: list[Write]) -> None:
    """Objects that were two in the capture must not be one in a replay, where that could show."""
    outside, guards = trace.outside, trace.outside.guards
    arrays = [each.source for each in outside.proxies]
    if compares_arrays(trace):
        _require_distinct(guards, "arrays", [f"id({each.name})" for each in arrays])
    changed, storage = {each.tensor for each in rebinds}, trace.front_end.storage
    if changed:
        written = listed(storage(each.name) for each in arrays if each in changed)
        read = listed(storage(each.name) for each in arrays if each not in changed)
        _require_own_memory(guards, written, read, listed(x.name for x in outside.uploads))

    kinds = {
        source: type(real)
        for real, source in outside.objects()
        if not isinstance(real, TensorBase | FunctionType | ModuleType | MethodType)
    }
    assigned = {kinds[write.owner] for write in writes if write.owner in kinds}
    chosen = [each for each, kind in kinds.items() if kind in outside.compared | assigned]
    found = [f"id({source.name})" for source in chosen if not source.is_root]
    fixed = [str(source.path[0]) for source in chosen if source.is_root]
    _require_distinct(guards, "objects", found, fixed)


def _require_own_memory(guards: Guards, written: str, read: str, uploads: str) -> None:
    """The arguments are lists in code: of cells, of cells, and of NumPy's arrays."""
    reason = "two of the arrays that it uses share their elements"
    guards.run(f"written = [{written}]", reason)
    guards.require(f"len(set(written).difference([{read}])) == len(written)", reason)
    backing = guards.constant(attrgetter("backing"))
    is_apart = f"{guards.constant(_is_writable_alone)}(written, [{read}], [{uploads}])"
    guards.require(f"not any(map({backing}, written)) or {is_apart}", reason)


def _is_writable_alone(written: list[Storage], read: list[Storage], uploads: list[Any]) -> bool:
    """Different cells share bytes only if they borrow them."""
    targets = [x.array for x in written if x.array is not None and x.backing.writes_through]
    others = [*uploads, *[x.array for x in read if x.array is not None]]
    spans = [(*byte_bounds(each), True) for each in targets if each.size]
    spans += [(*byte_bounds(each), False) for each in others if each.size]
    end_of_any = end_of_written = 0
    for start, end, is_written in sorted(spans):
        if start < (end_of_any if is_written else end_of_written):
            return False
        end_of_any = max(end_of_any, end)
        end_of_written = end if is_written else end_of_written
    return all(each.flags.writeable for each in targets)


def _require_distinct(
    guards: Guards, what: str, items: list[str], others: Sequence[str] = ()
) -> None:
    """No two of `items` may be one, nor one of them and one of the `others`."""
    if items and len(items) + len(others) > 1:
        distinct = "{" + ", ".join(items) + "}"
        apart = f"{distinct}.difference([{', '.join(others)}])" if others else distinct
        guards.require(
            f"len({apart}) == {len(items)}", f"two of the {what} that it uses share their elements"
        )
