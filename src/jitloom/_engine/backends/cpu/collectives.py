"""Collectives as commands of a CPU plan, which call back into Python and so reach mpi4py."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from jitloom._engine.backends.cpu.launch import SIGNATURE, Launch, LaunchArgument
from jitloom._engine.backends.cpu.runner import HALTED, Runner
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.backends.world import Bytes, start_on_host
from jitloom._engine.compiler.codegen.writer import FaultRecord
from jitloom._engine.compiler.nest import ExternCall
from jitloom._engine.ir.collective import Start, Wait

_START = KernelSource("/* Starts a collective, in Python. */\n", prelude="")
_WAIT = KernelSource("/* Waits for a collective, in Python. */\n", prelude="")
"""They stand for addresses, which differ in each process that loads a stored plan."""

# The plan halts unless Python says otherwise, for a signal can raise before its first line runs.
_CALL_BACK = KernelSource(
    f"""typedef __INT64_TYPE__ index_t;
{SIGNATURE} {{
    index_t *status = (index_t *)args[0];
    *status = {HALTED};
    ((void (*)(index_t *, const index_t *))args[1])(status, args + 2);
}}
""",
    prelude="",
)
_Words = ctypes.POINTER(ctypes.c_int64)
_Callback = ctypes.CFUNCTYPE(None, _Words, _Words)


def collective_launch(extern: ExternCall, primitive: Start | Wait) -> Launch:
    """A command gets the count of its buffers, and then each one's address and bytes."""
    command, parts = (_START, primitive.parts) if isinstance(primitive, Start) else (_WAIT, 0)
    buffers = [extern.buffer, *extern.reads[:parts]]
    arguments: list[LaunchArgument] = [FaultRecord, command, len(buffers)]
    for buffer in buffers:
        arguments += buffer, buffer.nbytes
    return Launch(_CALL_BACK, arguments, tasks=1, work=0)


class CollectiveCommands:
    """The Python side of those launches."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._waits: dict[int, Callable[[], None]] = {}
        """By the address of the result."""
        self._callbacks = {_START: self._callback(self._start), _WAIT: self._callback(self._wait)}
        for source, callback in self._callbacks.items():
            runner.builder.provided[source] = ctypes.cast(callback, ctypes.c_void_p).value or 0

    def _start(self, result: Bytes, *parts: Bytes) -> None:
        self._waits[result.ctypes.data] = start_on_host(parts, result)

    def _wait(self, result: Bytes) -> None:
        self._waits.pop(result.ctypes.data)()

    def _callback(self, command: Callable[..., None]) -> ctypes._CFunctionType:
        def call(status: ctypes.Array[ctypes.c_int64], args: ctypes.Array[ctypes.c_int64]) -> None:
            try:
                words = args[1 : 1 + 2 * args[0]]
                command(*map(_bytes_at, words[::2], words[1::2]))
                status[0] = 0
            except BaseException as error:  # it cannot pass through C
                self._runner.halted_by.append(error)

        return _Callback(call)


def _bytes_at(address: int, count: int) -> Bytes:
    return np.frombuffer(memoryview((ctypes.c_char * count).from_address(address)), np.uint8)
