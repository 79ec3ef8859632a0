"""How a worker's exception or death reaches the program."""

from __future__ import annotations

import pickle
import signal
import traceback
from typing import Any

from jitloom._engine.errors import JitloomError


class WorkerError(JitloomError):
    """A loader's worker raised or died. Where it raised, this is also of that exception's class."""


class Failure:
    """An exception on its way out of a worker. Only its class and its text travel."""

    def __init__(self, error: BaseException) -> None:
        self.text = "".join(traceback.format_exception(error))
        self.kind = next(filter(_can_travel, type(error).__mro__), Exception)

    def as_error(self, worker: int) -> WorkerError:
        message = f"Loader worker {worker} raised:\n{self.text}"
        members = {"__init__": RuntimeError.__init__, "__str__": RuntimeError.__str__}
        try:
            both: Any = type(WorkerError.__name__, (WorkerError, self.kind), members)
            both.__module__ = __name__
            error: WorkerError = both(message)
        except TypeError:  # the class admits no such subclass
            return WorkerError(message)
        return error


def _can_travel(kind: type) -> bool:
    # A StopIteration would pass for the end of the data.
    if not issubclass(kind, Exception) or issubclass(kind, StopIteration):
        return False
    try:
        pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def death(worker: int, code: int | None, last_words: str) -> WorkerError:
    if code is not None and code < 0:
        cause = f"was killed by signal {-code} ({signal.strsignal(-code)})"
    else:
        cause = f"exited with code {code}"
    hint = "The system may have run out of memory." if code == -signal.SIGKILL else ""
    return WorkerError(f"Loader worker {worker} died: it {cause}.\n{last_words}".strip(), hint=hint)
