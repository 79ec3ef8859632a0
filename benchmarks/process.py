"""A worker in a fresh process, which is suspended between requests so that no thread can spin."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

_worker = None


def _create(environment, kind, *arguments):
    global _worker
    os.environ.update(environment)
    _worker = kind(*arguments)


def _call(method, *arguments):
    return method(_worker, *arguments)


class WorkerProcess:
    def __init__(self):
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._id = self._executor.submit(os.getpid).result()

    def create(self, environment, kind, *arguments):
        self._run(_create, environment, kind, *arguments)

    def call(self, method, *arguments):
        """`method` is one of the worker's."""
        return self._run(_call, method, *arguments)

    def close(self):
        self._send(signal.SIGCONT)
        self._executor.shutdown()

    def _run(self, function, *arguments):
        self._send(signal.SIGCONT)
        result = self._executor.submit(function, *arguments).result()
        self._send(signal.SIGSTOP)
        return result

    def _send(self, number):
        with suppress(ProcessLookupError):  # it crashed, which the executor reports
            os.kill(self._id, number)
