"""Record a call of `jt.code`, and give Vars what it writes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from jitloom._engine.ir.capture import capturing
from jitloom._engine.ir.node import Shape
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.function import with_backward, with_partials
from jitloom._engine.tensor.tape import STOPPED
from jitloom._jittor.custom.external import Sources, Wiring, code_call, code_gradient
from jitloom._jittor.custom.frame import OutputType
from jitloom._jittor.var import Var, record, record_all

_SERIALS = itertools.count()
"""Code may have state, such as a random generator, so two calls are never merged."""


@intrinsic
def record_code(
    sources: Sources,
    numbers: Sequence[Any],
    inputs: Sequence[Var],
    new: Sequence[OutputType],
    given: Sequence[Var],
    bounded: Sequence[bool],
) -> list[Var]:
    """The results for the `new` outputs or the `given` ones, where `bounded` has a flag each."""
    arrays = list({id(each): each for each in (*inputs, *given)}.values())
    place = {id(each): n for n, each in enumerate(arrays)}
    sets_shapes = any(bounded) or "set_shape" in "".join((*sources.bodies, *sources.headers))
    positions = (tuple([place[id(each)] for each in side]) for side in (inputs, given))
    wiring = Wiring(next(positions), next(positions), tuple(bounded) if sets_shapes else None)
    types = {"shapes": tuple([x for x, _ in new]), "dtypes": tuple([x for _, x in new])}
    numbers = next(_SERIALS), *numbers
    found = record_all(code_call, *numbers, *arrays, sources=sources, wiring=wiring, **types)
    copies = found[len(new) :]
    outputs = [*found[: len(new)], *(copies[n] for n in wiring.given)]
    if sets_shapes:
        rows = found[-1].tolist()
        outputs = [
            _cut(x, tuple(row[1 : 1 + row[0]])) for x, row in zip(outputs, rows, strict=True)
        ]
    for n, array in enumerate(arrays):
        if copies[n] is not None and n not in wiring.given:
            _take_writes(array, copies[n])
    if not any(map(any, sources.gradients)):
        outputs = with_backward("code", Var, inputs, outputs, None)
    elif sets_shapes:  # the gradient sources must see the final shapes
        rule = partial(_gradient, sources, numbers)
        partials = [partial(rule, n) if any(x) else None for n, x in enumerate(sources.gradients)]
        values = [each._storage.value for each in outputs]
        outputs = with_partials("code", Var, [each._tracked() for each in inputs], values, partials)
    for output in outputs:
        vars(output)["_compiled_with"] = sources.options[0]
    return outputs


def _cut(x: Var, shape: Shape) -> Var:
    return x.reshape(-1)[: math.prod(shape)].reshape(shape) if shape != x.shape else x


def _take_writes(array: Var, copy: Var) -> None:
    """As in Jittor, autograd does not notice. Memory that NumPy shares stays so if unwritten."""
    is_shared = array._storage.backing is not None and not capturing()
    if not is_shared or copy.numpy().tobytes() != array.numpy().tobytes():
        array._rebind(copy._storage.value, array._grad_fn)


def _gradient(
    sources: Sources,
    numbers: Sequence[Any],
    position: int,
    inputs: list[Value],
    outputs: list[Value],
    number: int,
    seed: Value,
) -> Value:
    arrays = [Var._of(value, STOPPED) for value in (*inputs, seed, *outputs)]
    which = {"inputs": len(inputs), "position": position, "number": number}
    return record(code_gradient, *numbers, *arrays, sources=sources, **which)._storage.value
