"""Worker processes that load batches ahead of the program, which gets them in order.

Each has a pipe for messages and shared memory for their arrays. A worker's exception or death
reaches the program as a `WorkerError`.
"""

from __future__ import annotations

import enum
import faulthandler
import gc
import math
import mmap
import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

import numpy as np

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import HostDevice
from jitloom._engine.errors import JitloomError
from jitloom._engine.runtime.collectives import collective_outputs
from jitloom._engine.runtime.value import move
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import LIVE_TENSORS, compute
from jitloom._engine.tensor.generator import GENERATOR


class WorkerError(JitloomError):
    """A loader's worker raised or died. Where it raised, this is also of that exception's class."""


class Failure:
    """An exception on its way out of a worker. Only its class and its traceback are sent."""

    def __init__(self, error: BaseException) -> None:
        self.text = "".join(traceback.format_exception(error))
        self.kind = next(filter(_is_picklable, type(error).__mro__), Exception)

    def as_error(self, worker: int) -> WorkerError:
        message = f"Loader worker {worker} raised:\n{self.text}"
        members = {"__init__": RuntimeError.__init__, "__str__": RuntimeError.__str__}
        try:
            both: Any = type(WorkerError.__name__, (WorkerError, self.kind), members)
            both.__module__ = WorkerError.__module__
            error: WorkerError = both(message)
        except TypeError:  # the class admits no such subclass
            return WorkerError(message)
        return error


def _is_picklable(kind: type) -> bool:
    # A StopIteration would pass for the end of the data.
    if not issubclass(kind, Exception) or issubclass(kind, StopIteration):
        return False
    try:
        pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def _death_error(worker: int, code: int | None, fault_log: str) -> WorkerError:
    if code is not None and code < 0:
        cause = f"was killed by signal {-code} ({signal.strsignal(-code)})"
    else:
        cause = f"exited with code {code}"
    hint = "The system may have run out of memory." if code == -signal.SIGKILL else ""
    return WorkerError(f"Loader worker {worker} died: it {cause}.\n{fault_log}".strip(), hint=hint)


class _Channel:
    """Made before the fork. The memory has no name, so nothing is left behind by a crash.

    Its pages cost nothing until they are written. An array that finds no room takes the pipe.
    No more than `slots` messages may be waiting at a time.
    """

    def __init__(self, size: int, slots: int) -> None:
        self._slots, self._slot_size = slots, max(size // slots, 1)
        self.memory = mmap.mmap(-1, slots * self._slot_size)
        self._count = 0

    def send(self, pipe: Connection, message: Any) -> None:
        try:
            packed = self._pack(message)
        except Exception as error:  # it cannot be pickled, or holds an array that fails to compute
            packed = self._pack(Failure(error))
        pipe.send(packed)
        self._count += 1

    def _pack(self, message: Any) -> tuple[bytes, list[tuple[int, int]]]:
        free = self._count % self._slots * self._slot_size
        end = free + self._slot_size
        spans: list[tuple[int, int]] = []

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            nonlocal free
            raw = buffer.raw()
            if free + raw.nbytes > end:
                return True
            spans.append((free, free + raw.nbytes))
            self.memory[free : free + raw.nbytes] = raw
            free += raw.nbytes
            return False

        return pickle.dumps(message, protocol=5, buffer_callback=stays_in_band), spans

    def receive(self, pipe: Connection) -> tuple[bytes, list[bytearray]]:
        """A pickle and its buffers. Raises `EOFError` or `OSError` if the worker has gone."""
        payload, spans = pipe.recv()
        with memoryview(self.memory) as memory:
            buffers = [bytearray(memory[start:end]) for start, end in spans]
        return payload, buffers


POLL_SECONDS = 0.5
GRACE_SECONDS = 2.0

_PARENT_ENDS: WeakSet[Connection] = WeakSet()
"""A worker closes its copies of these, or no worker would notice that the parent has gone."""
_STARTING = threading.Lock()


def can_have_workers() -> bool:
    """Not inside a worker, whether ours or a `multiprocessing` pool's."""
    return not multiprocessing.current_process().daemon


def bring_to_host(items: Iterable[Any]) -> None:
    """Compute the tensors among `items` into host memory, the only kind that a fork can read.

    Nor can a fork run a collective, so those that are pending run too.
    """
    values = [item._stored for item in items if isinstance(item, TensorBase)]
    compute([*values, *collective_outputs()])
    for value in values:
        if not isinstance(value.device, HostDevice):
            move(value, device_named("cpu"))


def tensors_within(dataset: object, kind: type) -> Iterator[Any]:
    """Those among its attributes, in their containers, and in the data sets of `kind` there."""
    waiting, seen = [dataset], {id(dataset)}
    for holder in waiting:
        for member in getattr(holder, "__dict__", {}).values():
            items = list(member.values()) if isinstance(member, dict) else member
            items = items if isinstance(items, list | tuple) else [items]
            for item in items if items and isinstance(items[0], TensorBase | kind) else ():
                if isinstance(item, kind) and id(item) not in seen:
                    seen.add(id(item))
                    waiting.append(item)
                elif isinstance(item, TensorBase):
                    yield item


class _Signal(enum.Enum):
    EXHAUSTED = enum.auto()


EXHAUSTED = _Signal.EXHAUSTED
"""What `load` returns when its worker has no more to give in this pass."""


class WorkerPool:
    """Forks that call `load`, so they see the program as it is now. Tasks and results are pickled.

    `entropy` is a place in a random stream, which gives their seeds. Each calls
    `prepare(number, seed)` first, and then works at most `ahead` tasks in advance.
    """

    def __init__(
        self,
        load: Callable[[Any], Any],
        count: int,
        buffer_size: int,
        entropy: tuple[int, int],
        *,
        ahead: int = 2,
        prepare: Callable[[int, int], None] | None = None,
        timeout: float = 0,
    ) -> None:
        self._ahead, self._timeout, self._owner = ahead, timeout, os.getpid()
        self._workers: list[_Worker] = []
        self._busy: deque[_Worker] = deque()
        """The worker of each task in flight, oldest first."""
        seeds = np.random.SeedSequence([entropy[0] % (1 << 64), entropy[1]])
        try:
            for number, seed in enumerate(seeds.generate_state(count, np.uint64).tolist()):
                self._workers.append(worker := _Worker(number, buffer_size, ahead))
                worker.start(load, seed, prepare)
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    def map(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """`load(task)` for each task, in order, dealt round-robin. Ends any earlier pass."""
        while self._busy:
            self._busy.popleft().receive(self._timeout)
        self._busy = busy = deque[_Worker]()
        waiting = iter(tasks)

        def submit(worker: _Worker) -> None:
            for task in islice(waiting, 1):
                worker.ask(task)
                busy.append(worker)

        def results() -> Iterator[Any]:
            while busy:
                if not self._workers:
                    raise WorkerError(
                        "The loader's workers were terminated in the middle of this pass."
                    )
                result = (worker := busy.popleft()).receive(self._timeout)
                if isinstance(result, Failure):
                    raise result.as_error(worker.number)
                if result is not EXHAUSTED:
                    submit(worker)
                    yield result

        for worker in self._workers * self._ahead:
            submit(worker)
        return results()

    def map_and_close(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """The workers end with the pass, or when its iterator is dropped."""

        def results() -> Iterator[Any]:
            try:
                started = self.map(tasks)
                yield
                yield from started
            finally:
                self.close()

        primed = results()
        next(primed)
        return primed

    def close(self) -> None:
        """End the workers. Those that have finished get a moment to flush what they printed."""
        workers, self._workers = self._workers, []
        if os.getpid() != self._owner:
            return
        for worker in workers:
            worker.pipe.close()
        for worker in workers:
            worker.end(0 if self._busy else GRACE_SECONDS)


class EpochWorkers(WorkerPool):
    """One pass over tasks that are known before the fork, and so need not be picklable."""

    def __init__(
        self, load: Callable[[Any], Any], tasks: Sequence[Any], count: int, buffer_size: int
    ) -> None:
        self.delivered, self.total = 0, len(tasks)
        count = min(count, len(tasks))
        super().__init__(lambda number: load(tasks[number]), count, buffer_size, GENERATOR.take(1))

    def __iter__(self) -> Iterator[Any]:
        for result in self.map(range(self.total)):
            self.delivered += 1
            yield result


class _Worker:
    def __init__(self, number: int, buffer_size: int, slots: int) -> None:
        self.number = number
        self.process: Any = None
        self._channel = _Channel(buffer_size, slots)
        self._fault_log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in `end`
        self.pipe, self._far_end = multiprocessing.Pipe()
        _PARENT_ENDS.add(self.pipe)

    def start(self, load: Callable[[Any], Any], seed: int, prepare: Any) -> None:
        process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(load, seed, prepare), daemon=True
        )
        with _STARTING, self._far_end, warnings.catch_warnings():
            # Python warns of any fork beside threads; the engine's own are made safe for it.
            warnings.filterwarnings("ignore", "This process .* multi-threaded", DeprecationWarning)
            process.start()
            self.process = process

    def ask(self, task: Any) -> None:
        with suppress(ConnectionError):  # `receive` will say how it died
            self.pipe.send(task)

    def receive(self, timeout: float) -> Any:
        deadline = time.monotonic() + (timeout or math.inf)
        try:
            # The pipe alone would stay open in any process that the worker has started.
            while not self.pipe.poll(min(POLL_SECONDS, timeout or math.inf)):
                if time.monotonic() >= deadline:
                    raise WorkerError(f"Loader worker {self.number} timed out after {timeout} s.")
                if not self.process.is_alive() and not self.pipe.poll():
                    raise EOFError
            payload, buffers = self._channel.receive(self.pipe)
        except (EOFError, OSError) as error:
            if isinstance(error, TimeoutError):  # raised by the program's own alarm
                raise
            self.process.join(GRACE_SECONDS)
            self._fault_log.seek(0)
            words = self._fault_log.read().decode(errors="replace")
            raise _death_error(self.number, self.process.exitcode, words) from None
        return pickle.loads(payload, buffers=buffers)

    def end(self, timeout: float) -> None:
        if self.process is not None:
            self.process.join(timeout)
            self.process.kill()
            self.process.join()
            self.process.close()
        self._channel.memory.close()
        self._fault_log.close()

    def _serve(self, load: Callable[[Any], Any], seed: int, prepare: Any) -> None:
        _reset_after_fork()
        faulthandler.enable(self._fault_log, all_threads=False)
        GENERATOR.reseed(seed)
        random.seed(seed)
        np.random.seed([seed >> 32, seed % (1 << 32)])  # noqa: NPY002 - data sets draw from it
        # A thread reads the tasks, or both sides could be stuck writing long messages.
        tasks: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._listen, args=(tasks,), daemon=True).start()
        with suppress(ConnectionError):  # the parent has left
            for task in iter(tasks.get, b""):
                try:
                    if prepare is not None:
                        prepare(self.number, seed)
                        prepare = None
                    result = load(pickle.loads(task))
                except BaseException as error:
                    result = Failure(error)
                self._channel.send(self._far_end, result)

    def _listen(self, tasks: SimpleQueue[bytes]) -> None:
        with suppress(EOFError, OSError):
            while True:
                tasks.put(self._far_end.recv_bytes())
        tasks.put(b"")


def _reset_after_fork() -> None:
    gc.freeze()  # collecting the parent's objects would copy their pages, and run their finalisers
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for pipe in list(_PARENT_ENDS):
        pipe.close()
    LIVE_TENSORS.recent.clear()
    LIVE_TENSORS.postpone()
    if not isinstance(PLACEMENT.device, HostDevice):
        PLACEMENT.device = device_named("cpu")  # a GPU's context does not survive a fork
