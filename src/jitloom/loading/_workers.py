"""Worker processes that load batches ahead of the program, which gets them in order."""

from __future__ import annotations

import faulthandler
import gc
import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakSet

import numpy as np

from jitloom._engine.devices import device_named
from jitloom._engine.devices.host_memory import HostDevice
from jitloom._engine.handles.generator import GENERATOR
from jitloom._engine.handles.handle import Handle, compute
from jitloom._engine.handles.mode import PLACEMENT
from jitloom._engine.handles.upkeep import UPKEEP
from jitloom._engine.runtime.transfer import move
from jitloom.loading._channel import Channel
from jitloom.loading._failures import Failure, WorkerError, death

POLL_SECONDS = 0.5
GRACE_SECONDS = 2.0

_PARENT_ENDS: WeakSet[Connection] = WeakSet()
"""A worker closes its copies of these, or no worker would notice that the parent has gone."""
_STARTING = threading.Lock()


def can_have_workers() -> bool:
    """Not inside a worker, whether ours or a `multiprocessing` pool's."""
    return not multiprocessing.current_process().daemon


def bring_to_host(items: Iterable[Any]) -> None:
    """Compute the arrays among `items` into host memory, the only kind that a fork can read."""
    values = [item._stored for item in items if isinstance(item, Handle)]
    compute(values)
    for value in values:
        if not isinstance(value.device, HostDevice):
            move(value, device_named("cpu"))


class Workers:
    """Yields `load(task)` for each task. Worker n takes every `count`-th task from the n-th.

    The workers are forks that last for one pass, so they see the program as it is now and need
    nothing to be picklable but their results. Their seeds come from jitloom's random stream.
    """

    def __init__(
        self, load: Callable[[Any], Any], tasks: Sequence[Any], count: int, buffer_size: int
    ) -> None:
        self.delivered = 0
        self.total = len(tasks)
        self._owner = os.getpid()
        self._workers: list[_Worker] = []
        key, offset = GENERATOR.take(1)
        seeds = np.random.SeedSequence([key % (1 << 64), offset]).generate_state(count, np.uint64)
        try:
            for number in range(min(count, len(tasks))):
                self._workers.append(worker := _Worker(number, buffer_size))
                worker.start(load, tasks[number::count], int(seeds[number]))
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Workers:
        return self

    def __next__(self) -> Any:
        if self.delivered == self.total:
            raise StopIteration
        if not self._workers:
            raise WorkerError("The loader's workers were terminated in the middle of this pass.")
        result = self._workers[self.delivered % len(self._workers)].receive()
        self.delivered += 1
        return result

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    def close(self) -> None:
        """End the workers. Those that have finished get a moment to flush what they printed."""
        workers, self._workers = self._workers, []
        if os.getpid() != self._owner:
            return
        for worker in workers:
            worker.pipe.close()
        for worker in workers:
            worker.end(GRACE_SECONDS if self.delivered == self.total else 0)


class _Worker:
    def __init__(self, number: int, buffer_size: int) -> None:
        self.number = number
        self.process: Any = None
        self._channel = Channel(buffer_size)
        self._last_words = tempfile.TemporaryFile()  # noqa: SIM115 - closed in `end`
        self.pipe, self._far_end = multiprocessing.Pipe()
        _PARENT_ENDS.add(self.pipe)

    def start(self, load: Callable[[Any], Any], tasks: Sequence[Any], seed: int) -> None:
        process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(load, tasks, seed), daemon=True
        )
        with _STARTING, self._far_end, warnings.catch_warnings():
            # Python warns of any fork beside threads; the engine's own are made safe for it.
            warnings.filterwarnings("ignore", "This process .* multi-threaded", DeprecationWarning)
            process.start()
            self.process = process

    def receive(self) -> Any:
        try:
            # The pipe alone would stay open in any process that the worker has started.
            while not self.pipe.poll(POLL_SECONDS):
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
        result = pickle.loads(payload, buffers=buffers)
        if isinstance(result, Failure):
            raise result.as_error(self.number)
        return result

    def end(self, patience: float) -> None:
        if self.process is not None:
            self.process.join(patience)
            self.process.kill()
            self.process.join()
            self.process.close()
        self._channel.close()
        self._last_words.close()

    def _serve(self, load: Callable[[Any], Any], tasks: Sequence[Any], seed: int) -> None:
        _leave_parent_behind()
        faulthandler.enable(self._last_words, all_threads=False)
        GENERATOR.reseed(seed)
        random.seed(seed)
        np.random.seed([seed >> 32, seed % (1 << 32)])  # noqa: NPY002 - data sets draw from it
        pipe = self._far_end
        with suppress(EOFError, ConnectionError):  # the parent has left
            for task in tasks:
                try:
                    result = load(task)
                except BaseException as error:
                    result = Failure(error)
                self._channel.send(pipe, result)
            while True:  # leaving with unread bytes would reset the pipe under the parent
                pipe.recv_bytes()


def _leave_parent_behind() -> None:
    gc.freeze()  # collecting the parent's objects would copy their pages, and run their finalisers
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for pipe in list(_PARENT_ENDS):
        pipe.close()
    UPKEEP.recent.clear()
    UPKEEP.postpone()
    if not isinstance(PLACEMENT.device, HostDevice):
        PLACEMENT.device = device_named("cpu")  # a GPU's context does not survive a fork
