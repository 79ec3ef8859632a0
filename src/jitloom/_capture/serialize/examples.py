"""Capture a function for saving, on examples that fit its specs and as generally as it can be."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from jitloom._capture.capture import CaptureResult, capture
from jitloom._capture.front_end import FrontEnd
from jitloom._capture.program.instructions import Op, walk
from jitloom._capture.program.numbers import BindingTime
from jitloom._capture.program.program import Program
from jitloom._capture.spec import InputSpec, matched
from jitloom._capture.tracer.environment import Policy, ValueProfile
from jitloom._capture.tracer.values import FirstUse
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.dtypes import dtype_named
from jitloom._engine.layers.trees import tree_map
from jitloom._engine.ops import creation
from jitloom._engine.tensor.base import apply
from jitloom._engine.tensor.context import CONTEXT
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
    only_results: bool = False
    """Whether nothing else matters, as for an export. The function may then store tensors in places
    that it has not read, and have gradients in Python, in which case it is saved without any."""
    bounds: Mapping[str, tuple[int | None, int | None]] = field(default_factory=dict)
    """By the name of an extent, the least and the greatest value that a call may have."""


def captured(function: Any, signature: Signature, front_end: FrontEnd) -> tuple[Program, Signature]:
    """Also gives the signature that the program has. Raises `GraphBreak`."""
    try:
        return _most_general(function, signature, front_end), signature
    except GraphBreak:
        if not (signature.may_specialize and signature.examples):
            raise
    specs = [signature.args, signature.keywords]
    args, keywords = tree_map(partial(_fixed, 0, signature.examples), specs)
    fixed = replace(signature, args=args, keywords=keywords, examples={})
    return _most_general(function, fixed, front_end), fixed


def _most_general(function: Any, signature: Signature, front_end: FrontEnd) -> Program:
    """A test of an extent is a branch. Where that cannot be captured, the program checks that the
    test has the outcome that it has for the examples.
    """
    refusals: list[CaptureResult] = []
    grad_modes = (True, False) if signature.only_results else (True,)
    for binding_time, grad_mode in product((BindingTime.BRANCHED, BindingTime.GUARDED), grad_modes):
        programs, outer, CONTEXT.grad_enabled = [], CONTEXT.grad_enabled, grad_mode
        try:
            for size, named in _sizes(signature, binding_time):
                outcome = _attempt(function, signature, front_end, binding_time, size, named)
                if outcome.program is None:
                    refusals.append(outcome)
                elif not signature.examples or not _has_unit_size(outcome.program):
                    programs = [outcome.program]
                    break
                else:
                    programs.append(outcome.program)
                if not outcome.had_numbers:
                    break
        finally:
            CONTEXT.grad_enabled = outer
        if programs and binding_time is BindingTime.GUARDED and not signature.may_specialize:
            warnings.warn(
                "The graph refuses sizes at which the function takes other branches than for its "
                f"examples, in which no dynamic extent is 1, because {refusals[0].reason}, at "
                f"{refusals[0].where or 'the call'}.",
                stacklevel=2,
            )
        if programs:
            return programs[0]
    error = (FirstUse if refusals[0].is_first_use else GraphBreak)(refusals[0].reason)
    error.where = refusals[0].where
    raise error from refusals[0].cause


def _sizes(
    signature: Signature, binding_time: BindingTime
) -> Iterator[tuple[int, Mapping[str, int]]]:
    """For the extents that have no example, and for the others."""
    examples = signature.examples
    if signature.may_specialize and binding_time is BindingTime.GUARDED:
        yield EXAMPLE_SIZES[0], examples  # whatever is fixed must be fixed at these
        return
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
    args, keywords = tree_map(lambda x: _example(front_end, _fixed(size, named, x)), specs)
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


def _fixed(size: int, named: Mapping[str, int], spec: Any) -> Any:
    if not isinstance(spec, InputSpec):
        return spec
    shape = [n if isinstance(n, int) else named.get(n or "", size) for n in spec.named_shape]
    return InputSpec(shape, spec.dtype, spec.name)


def _example(front_end: FrontEnd, spec: Any) -> Any:
    if not isinstance(spec, InputSpec):
        return spec
    attributes = ("shape", spec.shape), ("dtype", dtype_named(spec.dtype))
    return apply(front_end.tensor_class, creation.full, (0,), attributes)
