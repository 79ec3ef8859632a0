"""`profile`, its schedule, and the labels of `record_function`."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any, Self

from jitloom._engine.backends import gpu_count
from jitloom._engine.ir.capture import capturing
from jitloom._engine.purity import intrinsic
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom.insight._profile import Launch, Profile
from jitloom.torch._compat.absent import publish_module, unsupported
from jitloom.torch.profiler._events import EventList, FunctionEvent, nest


class ProfilerActivity(Enum):
    CPU = 0
    XPU = 1
    CUDA = 2


class ProfilerAction(Enum):
    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


RECORDING: list[profile] = []


def kineto_available() -> bool:
    """Libraries ask this to learn whether `profile` can be used."""
    return True


def supported_activities() -> set[ProfilerActivity]:
    return {ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (gpu_count() > 0)}


@contextmanager
def record_function(name: str, args: str | None = None) -> Iterator[None]:
    """A block or a decorator that is a row of any profile that is recording.

    Only then is pending work computed at its ends, so that it is charged with what it records.
    """
    start = _begin_block()
    try:
        yield
    finally:
        _end_block(name, start)


@intrinsic
def _begin_block() -> int | None:
    if not RECORDING or capturing():
        return None
    LIVE_TENSORS.flush_all()
    return time.perf_counter_ns()


@intrinsic
def _end_block(name: str, start: int | None) -> None:
    if start is not None:
        for each in RECORDING:
            each._add_block(name, start)


def schedule(
    *,
    wait: int,
    warmup: int,
    active: int,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Callable[[int], ProfilerAction]:
    """After `skip_first` steps come `repeat` cycles, or endless ones, of wait, warmup, active."""
    if min(wait, warmup, repeat, skip_first, active - 1) < 0:
        raise ValueError("A schedule needs an active step, and no negative count.")

    def action(step: int) -> ProfilerAction:
        since = step - skip_first + (wait if skip_first_wait else 0)
        cycle, place = divmod(since, wait + warmup + active)
        if step < skip_first or 0 < repeat <= cycle or place < wait:
            return ProfilerAction.NONE
        if place < wait + warmup:
            return ProfilerAction.WARMUP
        is_last = place == wait + warmup + active - 1
        return ProfilerAction.RECORD_AND_SAVE if is_last else ProfilerAction.RECORD

    return action


def _default_schedule_fn(step: int) -> ProfilerAction:
    return ProfilerAction.RECORD


def tensorboard_trace_handler(
    dir_name: str, worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[profile], None]:
    """For `on_trace_ready`: writes each cycle's Chrome trace into a folder."""

    def write(profiler: profile) -> None:
        Path(dir_name).mkdir(parents=True, exist_ok=True)
        worker = worker_name or f"{socket.gethostname()}_{os.getpid()}"
        name = f"{worker}.{time.time_ns()}.pt.trace.json{'.gz' * use_gzip}"
        profiler.export_chrome_trace(Path(dir_name, name))

    return write


class profile:  # noqa: N801
    """Times the kernels that a block records, and its `record_function` blocks.

    A kernel is named for its main op, and its stack is the one line that called that op.
    `with_modules` concerns TorchScript alone, so as in eager PyTorch it adds nothing.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[Any], Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: Any = None,
        execution_trace_observer: Any = None,
        acc_events: bool = False,
    ) -> None:
        if experimental_config is not None or execution_trace_observer is not None:
            raise unsupported("the profiler's experimental_config and execution_trace_observer")
        self.activities = set(activities or ProfilerActivity)
        self.schedule, self.record_steps = schedule or _default_schedule_fn, schedule is not None
        self.on_trace_ready, self.acc_events = on_trace_ready, acc_events
        self.record_shapes, self.profile_memory = record_shapes, profile_memory
        self.with_stack, self.with_flops = with_stack, with_flops
        self.step_num = 0
        self.current_action = self.schedule(0)
        self._metadata: dict[str, Any] = {}
        self._events: EventList | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        if self._should_record() and self not in RECORDING:
            LIVE_TENSORS.flush_all()
            self._kernels, self._blocks = Profile(), list[FunctionEvent]()
            self._kernels._enable(True)
            self._began = time.perf_counter_ns()
            RECORDING.append(self)
        self._step_began = time.perf_counter_ns()

    def stop(self) -> None:
        self._end_step()
        self._end_cycle()

    def step(self) -> None:
        """Go on to the next step of the schedule."""
        self._end_step()
        self.step_num += 1
        ended, self.current_action = self.current_action, self.schedule(self.step_num)
        if ended is ProfilerAction.RECORD_AND_SAVE or not self._should_record():
            self._end_cycle()
        self.start()

    def events(self) -> EventList:
        """Those of the last finished cycle, or with `acc_events` of all."""
        if self._events is None:
            raise RuntimeError("The profiler has not finished recording any step.")
        return self._events

    def key_averages(
        self, group_by_input_shape: bool = False, group_by_stack_n: int = 0
    ) -> EventList:
        return self.events().key_averages(group_by_input_shape, group_by_stack_n)

    def export_chrome_trace(self, path: Any) -> None:
        self.events().export_chrome_trace(path, self._metadata)

    def export_stacks(self, path: Any, metric: str = "self_cpu_time_total") -> None:
        if not self.with_stack:
            raise RuntimeError("export_stacks needs a profile with with_stack=True.")
        self.events().export_stacks(path, metric)

    def add_metadata(self, key: str, value: str) -> None:
        self._metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        self._metadata[key] = json.loads(value)

    preset_metadata_json = add_metadata_json

    def _should_record(self) -> bool:
        return self.current_action in (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)

    def _end_step(self) -> None:
        if self.record_steps and self in RECORDING:
            self._add_block(f"ProfilerStep#{self.step_num}", self._step_began)
        elif self.current_action is ProfilerAction.WARMUP:
            LIVE_TENSORS.flush_all()  # so that the kernels of a recorded step are compiled now

    def _end_cycle(self) -> None:
        if self not in RECORDING:
            return
        try:
            LIVE_TENSORS.flush_all()
        finally:
            RECORDING.remove(self)
            self._kernels._enable(False)
        events = [*self._blocks, *self._kernel_events(self._kernels._launches)]
        earlier = self._events if self.acc_events and self._events else []
        self._events = EventList([*earlier, *nest(events)])
        if self.on_trace_ready is not None:
            self.on_trace_ready(self)

    def _add_block(self, name: str, start: int) -> None:
        LIVE_TENSORS.flush_all()
        start = max(start, self._began)
        duration = (time.perf_counter_ns() - start) / 1e3
        event = FunctionEvent(name, start / 1e3, duration, threading.current_thread().name, True)
        if ProfilerActivity.CPU in self.activities:
            event.cpu_time_total = event.self_cpu_time_total = duration
        self._blocks.append(event)

    def _kernel_events(self, launches: Iterable[Launch]) -> Iterator[FunctionEvent]:
        on_gpu = PLACEMENT.device.name == "cuda"
        if (ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU) not in self.activities:
            return
        for kernel, thread, start, nanoseconds in launches:
            duration = nanoseconds / 1e3
            written = kernel.bytes_written // kernel.count * self.profile_memory
            event = FunctionEvent(kernel.op, start / 1e3, duration, thread)
            if on_gpu:
                event.device_time_total = event.self_device_time_total = duration
                event.device_memory_usage = event.self_device_memory_usage = written
            else:
                event.cpu_time_total = event.self_cpu_time_total = duration
                event.cpu_memory_usage = event.self_cpu_memory_usage = written
            event.flops = kernel.operations // kernel.count * self.with_flops
            if self.record_shapes or self.with_flops:
                shapes = kernel.signature.removeprefix(kernel.op).split()
                event.input_shapes = [json.loads(shape) for shape in shapes]
            event.stack = [kernel.line] if self.with_stack and kernel.line else []
            yield event


publish_module(globals())
