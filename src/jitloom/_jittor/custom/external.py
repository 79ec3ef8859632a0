"""`jt.code` as a composite, and as the external function that a plan calls.

Jittor lets C++ write to its inputs, but here other Vars and pending work may share a value. So an
input is either `const` to the compiler, or is copied into one more result, on which the code works.
"""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import islice
from typing import Any, NamedTuple

from jitloom._engine.backends import device_named
from jitloom._engine.backends.kernel_cache import digest
from jitloom._engine.errors import CompileError, DeviceError, GradientError, ShapeError
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT64, INT64, DType
from jitloom._engine.ir.expr import hint
from jitloom._engine.ir.external import call_external
from jitloom._engine.ir.node import ArrayType, Gradients, Node, Shape
from jitloom._engine.purity import opaque
from jitloom._jittor.custom import frame
from jitloom._jittor.custom.code import Code, HostRunner, Operand, Signature, const_inputs
from jitloom._jittor.custom.cuda import DEVICE_TO_HOST, HOST_TO_DEVICE, GpuRunner, gpu_runner
from jitloom._jittor.custom.frame import MAX_RANK, Array


@opaque
class Sources(NamedTuple):
    """Each text is a pair: for the CPU, and for CUDA."""

    bodies: tuple[str, str]
    headers: tuple[str, str]
    gradients: tuple[tuple[str, str], ...]
    options: tuple[tuple[str, ...], tuple[str, ...]]
    keys: tuple[str, ...]
    """Of `data`."""
    prefers_gpu: bool

    def code(self, bodies: tuple[str, str], label: str, aliases: Mapping[str, str]) -> Code:
        kind = "cuda" if (on_gpu := self.prefers_gpu and bool(bodies[1])) else "cpu"
        if not bodies[on_gpu]:
            raise DeviceError(
                f"code has only cuda_{label}, but the device is not the GPU.",
                hint=f"Set flags.use_cuda = 1 on a machine with a GPU, or give cpu_{label}.",
            )
        texts = bodies[on_gpu], f"{kind}_{label}", self.headers[on_gpu], f"{kind}_header"
        return Code(*texts, self.options[on_gpu], tuple(aliases.items()))


@opaque
class Wiring(NamedTuple):
    """Which of a call's distinct arrays each input is, and each output that was given."""

    inputs: tuple[int, ...]
    given: tuple[int, ...] = ()
    bounded: tuple[bool, ...] | None = None
    """If the code may set shapes: whether each output's first extent is only an upper bound."""


@composite(sizes=["shapes"])
def code_call(
    *operands: Node,
    sources: Sources,
    wiring: Wiring,
    shapes: tuple[Shape, ...],
    dtypes: tuple[DType, ...],
) -> tuple[Node | None, ...]:
    """Operands are a number that tells calls apart, those of `data`, and the arrays.

    It gives the new outputs, then each array as the code leaves it or None if it is only read, and
    last a table of ranks and shapes if the code may set them.
    """
    code = sources.code(sources.bodies, "src", {})
    return _call(code, sources, wiring, operands, [*map(ArrayType, shapes, dtypes)])


code_call.runs_once = True


@composite
def code_gradient(
    *operands: Node, sources: Sources, inputs: int, position: int, number: int
) -> Node:
    """For input `position`, from output `number`. The arrays are inputs, `dout` and outputs."""
    arrays = operands[1 + len(sources.keys) :]
    aliases = {f"pout{n - inputs - 1}": f"in{n}" for n in range(inputs + 1, len(arrays))}
    aliases |= {"dout": f"in{inputs}", "pout": aliases[f"pout{number}"]}
    code = sources.code(sources.gradients[position], f"grad_src[{position}]", aliases)
    wiring, wanted = Wiring(tuple(range(len(arrays)))), arrays[position].type
    result = _call(code, sources, wiring, operands, [wanted], dout=inputs)[0]
    assert result is not None
    return result


def _call(
    code: Code,
    sources: Sources,
    wiring: Wiring,
    operands: Sequence[Node],
    new: list[ArrayType],
    dout: int | None = None,
) -> tuple[Node | None, ...]:
    first = 1 + len(sources.keys)
    serial, numbers, arrays = operands[0], operands[1:first], operands[first:]
    types = [*(x.type for x in arrays), *new]
    index = frame.index_type([tuple(map(hint, each.extents)) for each in types])
    kinds = tuple([(len(each.extents), each.dtype) for each in types])
    function = _function(code, sources, wiring, kinds, len(new), index, dout)
    results = [*new, *(arrays[n].type for n in function.copied)]
    if wiring.bounded is not None:
        results.append(ArrayType((len(wiring.bounded), 1 + MAX_RANK), INT64))
    found = call_external(function, [serial, *(x.cast(FLOAT64) for x in numbers), *arrays], results)
    copies = dict(zip(function.copied, found[len(new) :], strict=False))
    return (
        *found[: len(new)],
        *map(copies.get, range(len(arrays))),
        *found[len(new) + len(copies) :],
    )


@lru_cache(maxsize=1024)
def _function(
    code: Code,
    sources: Sources,
    wiring: Wiring,
    kinds: tuple[tuple[int, DType], ...],
    new: int,
    index: str,
    dout: int | None,
) -> CodeFunction:
    """Compiled, with as many inputs `const` as can be."""
    arrays = len(kinds) - new
    outputs = [*range(arrays, len(kinds)), *wiring.given]
    named = [Operand(f"in{n}", *kinds[each]) for n, each in enumerate(wiring.inputs)]
    named += [Operand(f"out{n}", *kinds[each]) for n, each in enumerate(outputs)]
    signature = Signature(tuple(named), index)
    runner, const = _runner(code), const_inputs(code, signature)
    if isinstance(runner, GpuRunner) and "template" in code.body + code.header:
        const = set()  # only a launch would show what its kernel writes
    try:
        runner.prepare(guarded := replace(code, const=frozenset(const)), signature)
        code = guarded
    except CompileError:
        if not const:
            raise
        runner.prepare(code, signature)  # it writes to one of them
    written = [each for n, each in enumerate(wiring.inputs) if f"in{n}" not in code.const]
    copied = tuple(sorted({*written, *wiring.given}))
    return CodeFunction(code, sources, wiring, kinds[:arrays], kinds[arrays:], copied, dout)


def _runner(code: Code) -> HostRunner | GpuRunner:
    return gpu_runner() if code.label.startswith("cuda") else HostRunner()


class _Borrowed(NamedTuple):
    """Memory that the running plan holds."""

    address: int


@dataclass(frozen=True, eq=False)
class CodeFunction:
    """Its results are the `new` outputs, the `copied` arrays, and any table of shapes."""

    code: Code
    sources: Sources
    wiring: Wiring
    arrays: tuple[tuple[int, DType], ...]
    """The rank and the dtype of each, as in `new`."""
    new: tuple[tuple[int, DType], ...]
    copied: tuple[int, ...]
    dout: int | None
    """In a gradient source, the one array that may serve as scratch memory."""

    @property
    def name(self) -> str:
        return self.code.label

    @property
    def source(self) -> str:
        return self.code.body

    @cached_property
    def key(self) -> int:
        code = replace(self.code, const=frozenset())  # a set's order differs between processes
        return int(digest(repr(replace(self, code=code)))[:15], 16)

    def _as_seen(self, arrays: Sequence[Any], results: Sequence[Any]) -> tuple[list[Any], ...]:
        """The source's inputs and outputs."""
        own = dict(enumerate(arrays)) | dict(
            zip(self.copied, results[len(self.new) :], strict=False)
        )
        outputs = [*results[: len(self.new)], *(own[n] for n in self.wiring.given)]
        return [own[n] for n in self.wiring.inputs], outputs

    def gradient(
        self, seeds: Mapping[int, Node], operands: Sequence[Node], results: Sequence[Node]
    ) -> Gradients:
        if self.dout is not None:
            raise GradientError(
                "The gradient of code cannot be differentiated again.",
                hint="Wrap it in a Function whose grad is written in differentiable ops.",
            )
        wiring, first = self.wiring, 1 + len(self.sources.keys)
        numbers, arrays = operands[:first], operands[first:]
        inputs, outputs = self._as_seen(arrays, results)
        for position, n in enumerate(wiring.inputs):  # an output's earlier elements were the input
            inputs[position] = arrays[n] if n in wiring.given else inputs[position]
        _, places = self._as_seen(arrays, range(len(results)))
        terms: list[list[Node]] = [[] for _ in operands]
        for position, bodies in enumerate(self.sources.gradients):
            for number, place in enumerate(places if any(bodies) else ()):
                if place in seeds and inputs[position].dtype.is_float:
                    which = {"inputs": len(inputs), "position": position, "number": number}
                    given = *numbers, *inputs, seeds[place], *outputs
                    term = code_gradient(*given, sources=self.sources, **which)
                    terms[first + wiring.inputs[position]].append(term)
        return [reduce(operator.add, each) if each else None for each in terms]

    def run(self, addresses: Sequence[int], extents: Sequence[int], *, on_gpu: bool) -> None:
        first, remaining = 1 + len(self.sources.keys), iter(extents)
        numbers = [_number_at(each, on_gpu) for each in addresses[1:first]]
        kinds = [*self.arrays, *self.new, *(self.arrays[n] for n in self.copied), (2, INT64)]
        placed: list[Any] = list(map(_Borrowed, addresses[first:]))
        arrays = [
            Array(memory, tuple(islice(remaining, rank)), dtype)
            for memory, (rank, dtype) in zip(placed, kinds, strict=False)
        ]
        data, count = dict(zip(self.sources.keys, numbers, strict=True)), len(self.arrays)
        if isinstance(_runner(self.code), GpuRunner) == on_gpu:
            return self._run(arrays[:count], arrays[count:], data)
        pool = device_named("cpu" if on_gpu else "cuda").pool  # the plan is on the other device
        there, back = (DEVICE_TO_HOST, HOST_TO_DEVICE)[:: 1 if on_gpu else -1]
        staged = [each._replace(memory=pool.allocate(each.nbytes)) for each in arrays]
        _transfer(staged[:count], arrays[:count], there)
        self._run(staged[:count], staged[count:], data)
        return _transfer(arrays[count:], staged[count:], back)

    def _run(self, arrays: list[Array], results: list[Array], data: dict[str, float]) -> None:
        runner, bounded = _runner(self.code), self.wiring.bounded
        for each in results[: len(self.new)]:
            runner.fill(each.memory.address, 0, each.nbytes)
        copies = dict(zip(self.copied, results[len(self.new) :], strict=False))
        for n, copy in copies.items():
            runner.copy(copy.memory.address, arrays[n].memory.address, copy.nbytes)
        inputs, outputs = self._as_seen(arrays, results)
        for n, each in enumerate(outputs):
            if bounded and bounded[n]:
                outputs[n] = each._replace(shape=(-each.shape[0], *each.shape[1:]))
        shapes = [each.shape for each in runner.run(self.code, inputs, outputs, data)]
        if bounded is not None:
            _write_shapes(runner, results[-1], shapes)
        elif shapes != [each.shape for each in outputs]:
            raise ShapeError(f"{self.name} may call set_shape only in its own text or its header.")
        guarded = () if self.dout is None else copies.keys() - {self.dout}
        if any(runner.differs(copies[n], arrays[n]) for n in guarded):
            raise GradientError(
                f"code's {self.name} wrote to an input or an output of the forward pass.",
                hint="A gradient source may write only to `out` and `dout`.",
            )


def _number_at(address: int, on_gpu: bool) -> float:
    if not on_gpu:
        return ctypes.c_double.from_address(address).value
    number = ctypes.c_double()
    gpu_runner().copy(ctypes.addressof(number), address, 8, DEVICE_TO_HOST)
    return number.value


def _transfer(targets: Sequence[Array], sources: Sequence[Array], kind: int) -> None:
    for target, source in zip(targets, sources, strict=True):
        gpu_runner().copy(target.memory.address, source.memory.address, source.nbytes, kind)


def _write_shapes(runner: HostRunner | GpuRunner, table: Array, shapes: list[Shape]) -> None:
    words = [n for x in shapes for n in (len(x), *x, *[0] * (MAX_RANK - len(x)))]
    rows = (ctypes.c_int64 * len(words))(*words)
    arguments = table.memory.address, ctypes.addressof(rows), table.nbytes
    if isinstance(runner, GpuRunner):
        runner.copy(*arguments, HOST_TO_DEVICE)
    else:
        runner.copy(*arguments)
