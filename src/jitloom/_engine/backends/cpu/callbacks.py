"""Commands of a CPU plan that call back into Python: collectives, and users' own functions."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

from jitloom._engine.backends.base import run_external
from jitloom._engine.backends.cpu.launch import SIGNATURE, Launch, LaunchArgument
from jitloom._engine.backends.cpu.plan import CHUNK_WORK
from jitloom._engine.backends.cpu.runner import HALTED, Runner
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.compiler.codegen.writer import FaultRecord
from jitloom._engine.compiler.nest import ExternCall
from jitloom._engine.ir.external import External, extents_of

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


class _Address(int):
    callback: object


def command_source(purpose: str) -> KernelSource:
    """It stands for an address, which differs in each process that loads a stored plan."""
    return KernelSource(f"/* {purpose}, in Python. */\n", prelude="")


def callback_launch(
    command: KernelSource, words: Sequence[LaunchArgument], work: int = 0
) -> Launch:
    return Launch(_CALL_BACK, [FaultRecord, command, len(words), *words], tasks=1, work=work)


def provide(runner: Runner, command: KernelSource, function: Callable[..., None]) -> None:
    """`function` gets the words of each launch of `command`. What it raises ends the run."""

    def call(status: ctypes.Array[ctypes.c_int64], args: ctypes.Array[ctypes.c_int64]) -> None:
        try:
            function(*args[1 : 1 + args[0]])
            status[0] = 0
        except BaseException as error:  # it cannot pass through C
            runner.halted_by.append(error)

    callback = _Callback(call)
    address = _Address(ctypes.cast(callback, ctypes.c_void_p).value or 0)
    address.callback, runner.builder.provided[command] = callback, address


EXTERNAL = command_source("Calls a user's function")


def external_launch(extern: ExternCall, call: External) -> Launch:
    """Its work is unknown, so it is given enough that the run does not count as brief."""
    buffers = *extern.reads, *extern.extras
    words = call.key, extern.node.origin, len(buffers), *buffers, *extents_of(extern.node)
    return callback_launch(EXTERNAL, words, CHUNK_WORK)


def external_command(key: int, origin: int, arrays: int, *words: int) -> None:
    run_external(key, origin, words[:arrays], words[arrays:], on_gpu=False)
