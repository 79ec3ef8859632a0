"""Collectives as commands of a CPU plan, which call back into Python and so reach mpi4py."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from jitloom._engine.backends.cpu.callbacks import callback_launch, command_source, provide
from jitloom._engine.backends.cpu.launch import Launch
from jitloom._engine.backends.cpu.runner import Runner
from jitloom._engine.backends.world import Bytes, start_on_host
from jitloom._engine.compiler.nest import ExternCall
from jitloom._engine.ir.collective import Start, Wait

_START, _WAIT = command_source("Starts a collective"), command_source("Waits for a collective")


def collective_launch(extern: ExternCall, primitive: Start | Wait) -> Launch:
    """A command gets the address and the bytes of each of its buffers."""
    command, parts = (_START, primitive.parts) if isinstance(primitive, Start) else (_WAIT, 0)
    buffers = [extern.buffer, *extern.reads[:parts]]
    return callback_launch(command, [word for each in buffers for word in (each, each.nbytes)])


class CollectiveCommands:
    """The Python side of those launches."""

    def __init__(self, runner: Runner) -> None:
        self._waits: dict[int, Callable[[], None]] = {}
        """By the address of the result."""
        provide(runner, _START, self._start)
        provide(runner, _WAIT, self._wait)

    def _start(self, *words: int) -> None:
        result, *parts = map(_bytes_at, words[::2], words[1::2])
        self._waits[words[0]] = start_on_host(parts, result)

    def _wait(self, address: int, nbytes: int) -> None:
        self._waits.pop(address)()


def _bytes_at(address: int, count: int) -> Bytes:
    return np.frombuffer(memoryview((ctypes.c_char * count).from_address(address)), np.uint8)
