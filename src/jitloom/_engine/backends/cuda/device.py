"""The CUDA device. A plan is launched step by step, or as a graph once addresses repeat."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK, Commit, Device, Download, Plan, Run
from jitloom._engine.backends.compiled import CompiledPlan, report_timings
from jitloom._engine.backends.cuda import cublas
from jitloom._engine.backends.cuda.driver import Driver, Event, Resource, driver
from jitloom._engine.backends.cuda.memory import Transfers, device_pool
from jitloom._engine.backends.cuda.nccl import collective_step
from jitloom._engine.backends.cuda.nvrtc import CudaBuilder
from jitloom._engine.backends.cuda.steps import (
    CudaLibraryCall,
    KernelStep,
    LibraryStep,
    MarkerStep,
    external_step,
    nest_step,
    row_op_step,
)
from jitloom._engine.backends.memory import Arena, Memory
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.backends.signals import interrupts_deferred
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.compiler.loop_passes import simt_schedule
from jitloom._engine.compiler.loop_passes.rounds import LoopMarker, cursor_slots
from jitloom._engine.compiler.nest import Kernel, LoopProgram
from jitloom._engine.compiler.pipeline import compile_graph
from jitloom._engine.compiler.target import SimtTarget
from jitloom._engine.counters import COUNTERS
from jitloom._engine.errors import OutOfMemoryError
from jitloom._engine.ir.collective import Start, Wait
from jitloom._engine.ir.dtypes import INT64, DType
from jitloom._engine.ir.expr import Index
from jitloom._engine.ir.external import External
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.row_ops import ArgSort, PrefixReduce
from jitloom._engine.ir.sizes import compile_sizes

TARGET = SimtTarget(
    lanes=8,  # one sector of memory, the least that an access fetches
    recompute_limit=48,
    claim=cublas.claim,
    reduction_splits=simt_schedule.reduction_splits,
)


class CudaDevice(Device):
    """It plans without a GPU, so that `explain` works anywhere."""

    name = "cuda"

    def __init__(self) -> None:
        self.runner = Runner()
        self.pool = self.runner.pool

    def check_available(self) -> None:
        self.count = driver().count

    def plan(self, graph: Graph) -> Plan:
        target = replace(TARGET, deterministic=SETTINGS.deterministic)
        return CudaPlan(self.runner, graph, compile_graph(graph, target, SETTINGS.debug_passes))

    def upload(self, array: NDArray[Any], dtype: DType) -> Memory:
        memory = self.pool.allocate(array.size * dtype.itemsize)
        with LOCK:
            self.runner.transfers.upload(memory, array, dtype)
        return memory

    def read(self, memory: Memory, dtype: DType, count: int) -> NDArray[Any]:
        return self.read_async(memory, dtype, count).result()

    def read_async(self, memory: Memory, dtype: DType, count: int) -> Download:
        with LOCK:
            return self.runner.transfers.download(memory.address, dtype, count)

    def synchronize(self) -> None:
        with LOCK:
            driver().synchronize()

    def release_cache(self) -> None:
        self.runner.arena.drop()
        super().release_cache()


def _step(plan: CompiledPlan, kernel: Kernel) -> KernelStep | LibraryStep | MarkerStep:
    if (extern := kernel.extern) is None:
        return nest_step(cast("simt_schedule.SimtSchedule", kernel.schedule))
    match extern.primitive:
        case CudaLibraryCall() as call:
            return LibraryStep(call, call.addresses(extern.reads, extern.buffer))
        case PrefixReduce() | ArgSort() as primitive:
            return row_op_step(extern, primitive)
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

    @cached_property
    def fault_record(self) -> Memory:
        return self.pool.allocate(FAULT_BYTES)


class CudaPlan(CompiledPlan):
    def __init__(self, runner: Runner, graph: Graph, program: LoopProgram) -> None:
        super().__init__(graph, program)
        self.runner = runner
        self.steps = [_step(self, kernel) for kernel in program.kernels]
        self.overwrites = any(map(program.overwrites_input, program.kernels))
        calls = [step.call for step in self.steps if isinstance(step, LibraryStep)]
        self.can_be_captured = all(call.can_be_captured for call in calls)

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

    The steps run in two phases, divided after the last index check. The host waits for the
    first alone, so a bad index raises from its own flush while the GPU is kept busy.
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
        self.cursors = (0,) * cursor_slots(plan.program)
        self.frame, self.running = np.zeros(0, np.int64), self.launches
        """Of the present run, for its loops."""
        self.seen_frames: BoundedCache[tuple[int, ...], bool] = BoundedCache(4 * MAX_GRAPHS)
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
                call, nbytes = step.call.prepare(list(islice(words, len(step.call.sizes))))
                self.workspace_bytes = max(self.workspace_bytes, nbytes)
                yield partial(_call_library, call, self.arguments, first, last)
            first = last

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
            report = runner.transfers.download(runner.fault_record.address, INT64, 3)
        with interrupts_deferred() if plan.overwrites else nullcontext():
            for launch in second:
                launch()
            fault = report.result().tolist() if self.checked_steps else [0]
            if not fault[0]:
                commit(results)
        COUNTERS.launches += len(self.launches)
        if fault[0]:
            raise plan.fault(*fault)
        if events:
            events[-1][2].wait()
            times = [0] * len(self.launches)
            for number, start, end in events:
                times[number] += end.nanoseconds_since(start)
            report_timings(plan, self.sizes, times)

    def _phases(
        self, gpu: Driver, frame: tuple[int, ...], events: list[tuple[int, Event, Event]]
    ) -> list[list[Launch]]:
        if SETTINGS.observer is None and (graphs := self.graphs.get(frame)):
            return graphs
        self.frame = np.array(frame, np.int64)
        self.arguments[:-1] = self.frame[self.sources] + self.offsets
        self.arguments[-1] = frame[0] + self.arena_bytes
        launches = self.launches
        if SETTINGS.observer is not None:
            launches = [
                launch if isinstance(step, MarkerStep) else partial(_timed, gpu, launch, n, events)
                for n, (launch, step) in enumerate(zip(launches, self.plan.steps, strict=True))
            ]
        self.running = launches
        phases = [launches[a:b] for a, b in pairwise((0, self.checked_steps, len(launches)))]
        is_worthwhile = len(launches) >= MIN_GRAPH_STEPS and len(self.graphs) < MAX_GRAPHS
        if launches is self.launches and is_worthwhile and self.plan.can_be_captured:
            if frame in self.seen_frames:
                with suppress(OutOfMemoryError):  # a graph only saves time
                    phases = self.graphs[frame] = [_captured(gpu, each) for each in phases]
            self.seen_frames.put(frame, True)
        return phases


def _call_library(call: Callable[..., None], arguments: Any, first: int, last: int) -> None:
    call(*arguments[first:last].tolist(), int(arguments[-1]))


def _timed(
    gpu: Driver, launch: Launch, number: int, events: list[tuple[int, Event, Event]]
) -> None:
    start, end = Event(gpu, timed=True), Event(gpu, timed=True)
    start.record()
    launch()
    events.append((number, start, end.record()))


def _captured(gpu: Driver, launches: list[Launch]) -> list[Launch]:
    """Capture `launches`, with their present arguments, as one CUDA graph launch."""
    if not launches:
        return []
    gpu.cuStreamBeginCapture(gpu.stream, gpu.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        for launch in launches:
            launch()
    finally:
        graph = Resource(gpu, gpu.cuStreamEndCapture(gpu.stream), "cuGraphDestroy")
    ready = Resource(gpu, gpu.cuGraphInstantiate(graph.handle, 0), "cuGraphExecDestroy")
    return [lambda: gpu.cuGraphLaunch(ready.handle, gpu.stream)]
