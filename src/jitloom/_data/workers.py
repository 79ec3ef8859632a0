"""Worker processes that load batches ahead of the program, which gets them in order."""

from __future__ import annotations

import enum
import faulthandler
import gc
import math
import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import threading
import time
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

from jitloom._data.channel import Channel
from jitloom._data.failures import Failure, WorkerError, death
from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import HostDevice
from jitloom._engine.runtime.transfer import move
from jitloom._engine.runtime.turns import collective_outputs
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._engine.tensor.handle import TensorBase
from jitloom._engine.tensor.mode import PLACEMENT
from jitloom._engine.tensor.upkeep import LIVE_TENSORS, compute

POLL_SECONDS = 0.5
GRACE_SECONDS = 2.0

_PARENT_ENDS: WeakSet[Connection] = WeakSet()
"""A worker closes its copies of these, or no worker would notice that the parent has gone."""
_STARTING = threading.Lock()


def can_have_workers() -> bool:
    """Not inside a worker, whether ours or a `multiprocessing` pool's."""
    return not multiprocessing.current_process().daemon


def bring_to_host(items: Iterable[Any]) -> None:
    """Compute the arrays among `items` into host memory, the only kind that a fork can read.

    Nor can a fork run a collective, so those that are pending run too.
    """
    values = [item._stored for item in items if isinstance(item, TensorBase)]
    compute([*values, *collective_outputs()])
    for value in values:
        if not isinstance(value.device, HostDevice):
            move(value, device_named("cpu"))


def arrays_within(dataset: object, kind: type) -> Iterator[Any]:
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
        """Who has each task that has been handed out, oldest first."""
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
        """`load(task)` for each task, in order. The workers take turns. Ends any earlier pass."""
        while self._busy:
            self._busy.popleft().receive(self._timeout)
        self._busy = busy = deque[_Worker]()
        waiting = iter(tasks)

        def hand_out(worker: _Worker) -> None:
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
                    hand_out(worker)
                    yield result

        for worker in self._workers * self._ahead:
            hand_out(worker)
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


class Workers(WorkerPool):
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
        self._channel = Channel(buffer_size, slots)
        self._last_words = tempfile.TemporaryFile()  # noqa: SIM115 - closed in `end`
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
            self._last_words.seek(0)
            words = self._last_words.read().decode(errors="replace")
            raise death(self.number, self.process.exitcode, words) from None
        return pickle.loads(payload, buffers=buffers)

    def end(self, patience: float) -> None:
        if self.process is not None:
            self.process.join(patience)
            self.process.kill()
            self.process.join()
            self.process.close()
        self._channel.close()
        self._last_words.close()

    def _serve(self, load: Callable[[Any], Any], seed: int, prepare: Any) -> None:
        _leave_parent_behind()
        faulthandler.enable(self._last_words, all_threads=False)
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


def _leave_parent_behind() -> None:
    gc.freeze()  # collecting the parent's objects would copy their pages, and run their finalisers
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for pipe in list(_PARENT_ENDS):
        pipe.close()
    LIVE_TENSORS.recent.clear()
    LIVE_TENSORS.postpone()
    if not isinstance(PLACEMENT.device, HostDevice):
        PLACEMENT.device = device_named("cpu")  # a GPU's context does not survive a fork
