"""Capture a function for saving, on examples that fit its specs and as generally as it can be."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jitloom._capture.capture import CaptureResult, capture
from jitloom._capture.front_end import FrontEnd
from jitloom._capture.program.instructions import Op, walk
from jitloom._capture.program.numbers import BindingTime
from jitloom._capture.program.program import Program
from jitloom._capture.spec import InputSpec, matched
from jitloom._capture.tracer.environment import Policy, ValueProfile
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.dtypes import dtype_named
from jitloom._engine.layers.trees import tree_map
from jitloom._engine.ops import creation
from jitloom._engine.tensor.base import apply
from jitloom._pickle_paths import stored

EXAMPLE_SIZES = 224, 64, 32, 12, 4, 2
"""Tried in turn for the extents that may vary, until the function's ops accept one. The largest
comes first, since an extent that shrinks to 1 on the way would be taken to be always 1."""


@stored
@dataclass(frozen=True)
class Signature:
    """What a function is saved for: nests of `InputSpec`s and plain values."""

    args: list[Any]
    keywords: dict[str, Any] = field(default_factory=dict)
    examples: Mapping[str, int] = field(default_factory=dict)
    """By the name of an extent, a value that the function accepts."""
    may_specialize: bool = False
    """Whether an extent is fixed at that value if Python needs it. Otherwise that is an error."""
    bounds: Mapping[str, tuple[int | None, int | None]] = field(default_factory=dict)
    """By the name of an extent, the least and the greatest value that a call may have."""


def captured(function: Any, signature: Signature, front_end: FrontEnd) -> Program:
    """Raises `GraphBreak`.

    A test of an extent is a branch. Where that cannot be captured, the program checks that the
    test has the outcome that it has for the examples.
    """
    refusals: list[CaptureResult] = []
    for binding_time in (BindingTime.BRANCHED, BindingTime.GUARDED):
        programs = []
        for size, named in _sizes(signature.examples):
            outcome = _attempt(function, signature, front_end, binding_time, size, named)
            if outcome.program is None:
                refusals.append(outcome)
            elif not signature.examples or not _has_unit_size(outcome.program):
                return outcome.program
            else:
                programs.append(outcome.program)
            if not outcome.had_numbers:
                break
        if programs:
            return programs[0]
        if not refusals[-1].had_numbers:
            break
    error = GraphBreak(refusals[0].reason)
    error.where = refusals[0].where
    raise error from refusals[0].cause


def _sizes(examples: Mapping[str, int]) -> Iterator[tuple[int, Mapping[str, int]]]:
    """For the extents that have no example, and for the others."""
    if not examples:
        yield from ((size, examples) for size in EXAMPLE_SIZES)
        return
    given = {name: max(size, 2) for name, size in examples.items()}
    larger = {name: size * 4 if size >= 8 else size + 8 for name, size in given.items()}
    yield from ((EXAMPLE_SIZES[0], each) for each in (given, larger))
    if given != (partly := {k: given[k] if given[k] < 8 else larger[k] for k in given}) != larger:
        yield EXAMPLE_SIZES[0], partly  # a few channels must stay as they are


def _has_unit_size(program: Program) -> bool:
    ops = (each for each in walk(program.block) if type(each) is Op)
    return any(abs(size.hint) < 2 for op in ops for size in op.sizes())


def _attempt(
    function: Any,
    signature: Signature,
    front_end: FrontEnd,
    binding_time: BindingTime,
    size: int,
    named: Mapping[str, int],
) -> CaptureResult:
    specs = [signature.args, signature.keywords]
    args, keywords = tree_map(partial(_example, front_end, size, named), specs)
    pairs = list(matched("save", "args", specs, [args, keywords]))
    declared = {id(x): spec.dynamic_axes for spec, x in pairs}
    names = {(id(x), n): name for spec, x in pairs for n, name in enumerate(spec.names) if name}
    outcomes = []
    for peels in (False, True):
        policy = Policy(
            binding_time,
            declared,
            peels=peels,
            is_for_saving=True,
            extent_names=names,
            may_specialize=signature.may_specialize and binding_time is BindingTime.GUARDED,
        )
        outcomes.append(capture(function, tuple(args), keywords, front_end, ValueProfile(), policy))
        if outcomes[-1].program is not None:
            return outcomes[-1]
    return outcomes[0]


def _example(front_end: FrontEnd, size: int, named: Mapping[str, int], spec: Any) -> Any:
    if not isinstance(spec, InputSpec):
        return spec
    shape = tuple([n if isinstance(n, int) else named.get(n or "", size) for n in spec.named_shape])
    attributes = ("shape", shape), ("dtype", dtype_named(spec.dtype))
    return apply(front_end.tensor_class, creation.full, (0,), attributes)
