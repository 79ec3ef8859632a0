"""A plan on the GPU. It is launched step by step, or as CUDA graphs once addresses repeat."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby, islice, pairwise
from operator import itemgetter
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from jitloom._engine.backends.base import Commit, Run
from jitloom._engine.backends.compiled import CompiledPlan, report_timings
from jitloom._engine.backends.cuda.cudnn import Convolution
from jitloom._engine.backends.cuda.driver import Driver, Event, NotSupportedError, Resource, driver
from jitloom._engine.backends.cuda.intervals import IntervalAnalysis, Ranges
from jitloom._engine.backends.cuda.memory import Transfers, device_pool
from jitloom._engine.backends.cuda.nccl import collective_step
from jitloom._engine.backends.cuda.nvrtc import CudaBuilder
from jitloom._engine.backends.cuda.row_ops import RowKernel
from jitloom._engine.backends.cuda.steps import (
    CudaLibraryCall,
    KernelStep,
    LibraryStep,
    MarkerStep,
    Prepared,
    external_step,
    nest_step,
)
from jitloom._engine.backends.memory import Arena, Memory
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import interrupts_deferred
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.compiler.loop_passes import simt_schedule
from jitloom._engine.compiler.loop_passes.rounds import LoopMarker, cursor_slots
from jitloom._engine.compiler.nest import Kernel
from jitloom._engine.compiler.pipeline import compile_graph
from jitloom._engine.compiler.target import SimtTarget
from jitloom._engine.counters import COUNTERS
from jitloom._engine.errors import OutOfMemoryError
from jitloom._engine.ir.collective import Start, Wait
from jitloom._engine.ir.dtypes import INT64, DType
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.external import External
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.sizes import compile_sizes


def _step(plan: CompiledPlan, kernel: Kernel) -> KernelStep | LibraryStep | MarkerStep:
    if (extern := kernel.extern) is None:
        return nest_step(cast("simt_schedule.SimtSchedule", kernel.schedule))
    match extern.primitive:
        case CudaLibraryCall() as call:
            return LibraryStep(call, call.addresses(extern.reads, extern.buffer))
        case RowKernel() as call:
            return call.step(extern.reads, extern.buffer)
        case Start() | Wait() as primitive:
            return collective_step(extern, primitive)
        case External() as external:
            has_checks = any(each.nest and each.nest.checks for each in plan.program.kernels)
            return external_step(extern, external, has_checks=has_checks)
        case LoopMarker() as marker:
            return MarkerStep(marker, plan.locate(extern.buffer)[0] + 2)
    raise NotImplementedError(f"The cuda device cannot run {extern.node}.")


MIN_GRAPH_STEPS = 3
MAX_GRAPHS = 16
FAULT_BYTES = 24

Launch = Callable[[], None]


class Runner:
    """What all plans share."""

    def __init__(self) -> None:
        self.pool = device_pool()
        self.arena = Arena(self.pool)
        self.transfers = Transfers()
        self.builder = CudaBuilder()
        self.ranges: WeakKeyDictionary[Memory, tuple[DType, Ranges]] = WeakKeyDictionary()
        """Of the arrays of integers that nothing but a plan can write to."""
        self.returned_loans: list[object] = []
        """Values that another library has released, while its kernels may still be queued."""

    @cached_property
    def fault_record(self) -> Memory:
        return self.pool.allocate(FAULT_BYTES)

    def reclaim_loans(self) -> None:
        if count := len(self.returned_loans):
            driver().cuCtxSynchronize()
            del self.returned_loans[:count]

    def ranges_in(self, input: Any, type: ArrayType) -> Ranges:
        if type.weak:
            return ((input, input),)
        dtype, ranges = self.ranges.get(input, (None, ()))
        return ranges if dtype is type.dtype else ()


class CudaPlan(CompiledPlan):
    def __init__(self, runner: Runner, graph: Graph, target: SimtTarget) -> None:
        super().__init__(graph, program := compile_graph(graph, target, SETTINGS.debug_passes))
        self.runner, self.target = runner, target
        self.steps = [_step(self, kernel) for kernel in program.kernels]
        self.overwrites = any(map(program.overwrites_input, program.kernels))
        self.intervals = IntervalAnalysis(graph)
        donated = [n for n, each in enumerate(graph.inputs) if each.donated]
        self.donated_integers = [n for n in donated if self.input_types[n].dtype.is_integer]

    def texts(self) -> list[str]:
        return [
            step.source.named_text
            if isinstance(step, KernelStep)
            else f"// {step.call if isinstance(step, LibraryStep) else step.marker}\n"
            for step in self.steps
        ]

    @cached_property
    def checked_steps(self) -> int:
        """How many it takes to make every check, in every round."""
        end = 0
        for n, (kernel, step) in enumerate(zip(self.program.kernels, self.steps, strict=True), 1):
            repeats_check = isinstance(step, MarkerStep) and n - step.marker.jump < end
            if repeats_check or (kernel.nest and kernel.nest.checks):
                end = n
        return end

    @cached_property
    def can_be_captured(self) -> list[bool]:
        """For each step. A loop is captured whole or not at all, since its rounds move cursors."""
        found = [not isinstance(x, LibraryStep) or x.call.can_be_captured for x in self.steps]
        for end, step in enumerate(self.steps, 1):
            if isinstance(step, MarkerStep) and (rounds := step.marker.jump):
                loop = slice(end - rounds - 1, end)
                found[loop] = [all(found[loop])] * (rounds + 1)
        return found

    @cached_property
    def compiled(self) -> tuple[dict[Any, Any], list[int], Callable[[Sequence[int]], list[int]]]:
        """The kernels, each argument's source, and their offsets followed by each step's sizes."""
        kernels = [step.source for step in self.steps if isinstance(step, KernelStep)]
        located = [self.locate(each) for step in self.steps for each in step.arguments]
        words: list[Index] = [offset for _, offset in located]
        for step in self.steps:
            if isinstance(step, LibraryStep):
                words += step.call.sizes
            else:
                words.append(step.blocks if isinstance(step, KernelStep) else step.marker.count)
        return self.runner.builder.build(kernels), [s for s, _ in located], compile_sizes(words)

    @cached_property
    def scalars(self) -> _Scalars:
        return _Scalars(self)

    def bind(self, sizes: Sequence[int]) -> Run:
        driver()
        try:
            return _BoundPlan(self, sizes).run
        except OutOfMemoryError:  # loading kernels and starting a library allocate too
            self.runner.pool.release()
            return _BoundPlan(self, sizes).run


class _Scalars:
    """A plan's scalar inputs, kept in GPU memory so that a CUDA graph serves all their values."""

    def __init__(self, plan: CudaPlan) -> None:
        self.positions = [n for n, type in enumerate(plan.input_types) if type.weak]
        weak = set(self.positions)
        codes = (
            ("d" if type.dtype.is_float else "q") if n in weak else "8x"
            for n, type in enumerate(plan.input_types[: max(weak, default=-1) + 1])
        )
        self._format = struct.Struct("8x" + "".join(codes))
        self.memory = plan.runner.pool.allocate(self._format.size)
        self._transfers = plan.runner.transfers
        self._uploaded = b""

    def upload(self, inputs: list[Any]) -> None:
        content = self._format.pack(*[inputs[n] for n in self.positions])
        if self.positions and content != self._uploaded:
            self._uploaded = b""
            self._transfers.upload(self.memory, np.frombuffer(content, np.int64), INT64)
            self._uploaded = content


class _BoundPlan:
    """A plan at exact sizes.

    The steps run in two phases, divided after the last check. Unless the ranges of the inputs show
    that all will pass, the host waits for the first phase, so that a bad index raises from its own
    flush.
    """

    def __init__(self, plan: CudaPlan, sizes: Sequence[int]) -> None:
        self.plan, self.sizes = plan, sizes
        functions, sources, evaluate = plan.compiled
        words = iter(evaluate(sizes))
        self.sources = np.array(sources, np.int64)
        self.offsets = np.array(list(islice(words, len(sources))), np.int64)
        # The last argument is the libraries' workspace.
        self.arguments = np.zeros(len(sources) + 1, np.int64)
        self.pointers = self.arguments.ctypes.data + 8 * np.arange(len(sources), dtype=np.int64)
        self.workspace_bytes = 0
        self.launches = list(self._launches(functions, words))
        self.arena_bytes = plan.temporary_bytes(sizes)
        self.outputs = plan.output_blocks(sizes)
        self.checked_steps = plan.checked_steps
        self.verdict = plan.intervals.bind(sizes)
        self.cursors = (0,) * cursor_slots(plan.program)
        self.frame, self.running = np.zeros(0, np.int64), self.launches
        """Of the present run, for its loops."""
        self.seen_frames: BoundedCache[tuple[int, ...], bool] = BoundedCache(4 * MAX_GRAPHS)
        self.is_all_captured = all(plan.can_be_captured)
        self.graphs: dict[tuple[int, ...], list[list[Launch]]] = {}

    def _launches(self, functions: dict[Any, Any], words: Iterator[int]) -> Iterator[Launch]:
        gpu, first = driver(), 0
        for number, step in enumerate(self.plan.steps):
            last = first + len(step.arguments)
            if isinstance(step, KernelStep):
                grid, parameters = (next(words), 1, 1), self.pointers.ctypes.data + 8 * first
                configuration = (*grid, step.threads, 1, 1, 0, gpu.stream, parameters, 0)
                yield partial(gpu.cuLaunchKernel, functions[step.source], *configuration)
            elif isinstance(step, MarkerStep):
                body = slice(number + 1 - step.marker.jump, number)
                yield partial(self._rounds, step, next(words), slice(first, last), body)
            else:
                call, nbytes = self._prepare(step.call, list(islice(words, len(step.call.sizes))))
                self.workspace_bytes = max(self.workspace_bytes, nbytes)
                yield partial(_call_library, call, self.arguments, first, last)
            first = last

    def _prepare(self, call: CudaLibraryCall, sizes: Sequence[int]) -> Prepared:
        """A convolution that cuDNN refuses is a plan of loop nests, with the workspace as arena."""
        try:
            return call.prepare(sizes)
        except NotSupportedError:
            if not isinstance(call, Convolution):
                raise
        target = replace(self.plan.target, claim=lambda *_: None)
        inner = _BoundPlan(CudaPlan(self.plan.runner, call.decomposed(sizes), target), ())

        def launch_inner(first: int, second: int, result: int, workspace: int) -> None:
            inner._enter((workspace, first, second, result, 0, 0, 0))
            for launch in inner.launches:
                launch()

        return Prepared(launch_inner, inner.arena_bytes)

    def _enter(self, frame: tuple[int, ...]) -> None:
        self.frame = np.array(frame, np.int64)
        self.arguments[:-1] = self.frame[self.sources] + self.offsets
        self.arguments[-1] = frame[0] + self.arena_bytes

    def _rounds(self, step: MarkerStep, count: int, arguments: slice, body: slice) -> None:
        """The first round's launches come in their turn, between the loop's two markers."""
        first, second, strides = self.arguments[arguments].reshape(-1, 3).T.copy()
        masks = np.array([1 if each.alternates else -1 for each in step.marker.cursors], np.int64)
        slots = slice(step.first_slot, step.first_slot + len(masks))
        for n in range(1, count) if step.marker.jump else [0]:
            self.frame[slots] = second + strides * (n - 1 & masks) if n else first
            self.arguments[:-1] = self.frame[self.sources] + self.offsets
            for launch in self.running[body]:
                launch()

    def run(self, inputs: list[Any], commit: Commit) -> None:
        gpu, plan = driver(), self.plan
        runner = plan.runner
        runner.reclaim_loans()
        ranges = [runner.ranges_in(inputs[n], plan.input_types[n]) for n in plan.intervals.inputs]
        checks_pass, output_ranges = self.verdict(*ranges)
        must_wait = self.checked_steps and not checks_pass
        for n in plan.donated_integers:
            runner.ranges.pop(inputs[n], None)
        results = [inputs[n] if n >= 0 else runner.pool.take(size) for n, size in self.outputs]
        frame = (
            runner.arena.address(self.arena_bytes + self.workspace_bytes),
            *[x.address if type(x) is Memory else 0 for x in inputs + results],
            *self.cursors,
            # Counted from the end, these are the sources FAULT, IN_FRAME and LITERAL.
            *(runner.fault_record.address, plan.scalars.memory.address, 0),
        )
        plan.scalars.upload(inputs)
        events: list[tuple[int, Event, Event]] = []
        first, second = self._phases(gpu, frame, events)
        if self.checked_steps:
            gpu.cuMemsetD8Async(runner.fault_record.address, 0, FAULT_BYTES, gpu.stream)
            for launch in first:
                launch()
        if must_wait:
            report = runner.transfers.download(runner.fault_record.address, INT64, 3)
        with interrupts_deferred() if plan.overwrites else nullcontext():
            for launch in second:
                launch()
            fault = report.result().tolist() if must_wait else [0]
            if not fault[0]:
                commit(results)
        COUNTERS.launches += len(self.launches)
        if fault[0]:
            raise plan.fault(*fault)
        for n, each in output_ranges.items():
            runner.ranges[results[n]] = plan.program.outputs[n].dtype, each
        if events:
            events[-1][2].wait()
            times = [0] * len(self.launches)
            for number, start, end in events:
                times[number] += end.nanoseconds_since(start)
            report_timings(plan, self.sizes, times)

    def _phases(
        self, gpu: Driver, frame: tuple[int, ...], events: list[tuple[int, Event, Event]]
    ) -> list[list[Launch]]:
        graphs = self.graphs.get(frame) if SETTINGS.observer is None else None
        if not (graphs and self.is_all_captured):
            self._enter(frame)
        if graphs:
            self.running = self.launches
            return graphs
        launches = self.launches
        if SETTINGS.observer is not None:
            launches = [
                launch if isinstance(step, MarkerStep) else partial(_timed, gpu, launch, n, events)
                for n, (launch, step) in enumerate(zip(launches, self.plan.steps, strict=True))
            ]
        self.running = launches
        phases = [slice(a, b) for a, b in pairwise((0, self.checked_steps, len(launches)))]
        can_be_captured = self.plan.can_be_captured
        is_worthwhile = sum(can_be_captured) >= MIN_GRAPH_STEPS and len(self.graphs) < MAX_GRAPHS
        if launches is self.launches and is_worthwhile:
            if frame in self.seen_frames:
                with suppress(OutOfMemoryError):  # a graph only saves time
                    graphs = [_piecewise(gpu, launches[x], can_be_captured[x]) for x in phases]
                    self.graphs[frame] = graphs
            self.seen_frames.put(frame, True)
        return graphs or [launches[phase] for phase in phases]


def _call_library(call: Callable[..., None], arguments: Any, first: int, last: int) -> None:
    call(*arguments[first:last].tolist(), int(arguments[-1]))


def _timed(
    gpu: Driver, launch: Launch, number: int, events: list[tuple[int, Event, Event]]
) -> None:
    start, end = Event(gpu, timed=True), Event(gpu, timed=True)
    start.record()
    launch()
    events.append((number, start, end.record()))


def _piecewise(gpu: Driver, launches: list[Launch], can_be_captured: list[bool]) -> list[Launch]:
    """With a CUDA graph for each stretch between the steps that the host must run itself."""
    pieces: list[Launch] = []
    for is_graph, pairs in groupby(zip(launches, can_be_captured, strict=True), itemgetter(1)):
        stretch = [launch for launch, _ in pairs]
        pieces += [_captured(gpu, stretch)] if is_graph else stretch
    return pieces


def _captured(gpu: Driver, launches: list[Launch]) -> Launch:
    """Capture `launches`, with their present arguments, as one CUDA graph launch."""
    gpu.cuStreamBeginCapture(gpu.stream, gpu.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        for launch in launches:
            launch()
    finally:
        graph = Resource(gpu, gpu.cuStreamEndCapture(gpu.stream), "cuGraphDestroy")
    ready = Resource(gpu, gpu.cuGraphInstantiate(graph.handle, 0), "cuGraphExecDestroy")
    return lambda: gpu.cuGraphLaunch(ready.handle, gpu.stream)
