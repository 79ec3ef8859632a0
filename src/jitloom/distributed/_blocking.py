"""Collectives that run at once rather than being recorded: barriers, objects and messages.

`once_on_this_host` needs none, since no rank knows which others will ask. The host's shared file
has a slot for each name, which holds the request that was served last.
"""

from __future__ import annotations

import atexit
import fcntl
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from hashlib import blake2b
from typing import Any

import numpy as np

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.mailbox import Transfer
from jitloom._engine.backends.world import WORLD, Fingerprint
from jitloom._engine.errors import DistributedError
from jitloom._engine.ir.collective import Ranks
from jitloom._engine.runtime.call_sites import describe, user_site
from jitloom._engine.runtime.collectives import collective_count, collective_outputs
from jitloom._engine.tensor.flushing import compute


def flush_collectives() -> None:
    """Run the collectives that this rank has recorded, since others may be waiting for them."""
    compute(collective_outputs())


@contextmanager
def _in_order() -> Iterator[None]:
    with LOCK:
        flush_collectives()
        with WORLD.communicating():
            yield


@contextmanager
def _blocking_collective(action: str, ranks: Ranks) -> Iterator[Any]:
    with _in_order():
        WORLD.sequence_number += 1
        WORLD.communicator.match(Fingerprint(action, (), partial(describe, user_site())), ranks)
        yield WORLD.communicator.groups[ranks].objects


def form_group(ranks: Ranks, *, members_only: bool) -> None:
    """All ranks call it with the same `ranks`, unless `members_only`."""
    if not WORLD.is_active:
        return
    action = f"the making of a group of ranks {list(ranks)}"
    with _in_order() if members_only else _blocking_collective(action, ()):
        if WORLD.rank in ranks:
            WORLD.communicator.join_group(ranks)


def barrier(ranks: Ranks = ()) -> None:
    if WORLD.is_active:
        with _blocking_collective("a barrier", ranks):
            pass


def broadcast_object(content: Any, root: int, ranks: Ranks = ()) -> Any:
    if not WORLD.is_active:
        return content
    with _blocking_collective(f"a broadcast of an object from rank {root}", ranks) as group:
        return group.bcast(content, root)


def gather_objects(content: Any, ranks: Ranks = ()) -> list[Any]:
    if not WORLD.is_active:
        return [content]
    with _blocking_collective("a gather of objects", ranks) as group:
        return list(group.allgather(content))


def all_to_all(action: str, contents: Sequence[Any], ranks: Ranks = ()) -> list[Any]:
    """What each rank has for this one. `contents` is what this one has for each."""
    if not WORLD.is_active:
        return list(contents)
    with _blocking_collective(action, ranks) as group:
        return list(group.alltoall(contents))


def start_send(content: Any, peer: int, tag: Hashable) -> Transfer:
    with _messaging():
        return WORLD.communicator.send(content, peer, tag)


def start_receive(peer: int | None, tag: Hashable) -> Transfer:
    with _messaging():
        return WORLD.communicator.receive(peer, tag)


def finish(transfer: Transfer, ranks: Ranks, timeout: float | None) -> None:
    with _messaging():
        WORLD.communicator.finish(transfer, ranks, timeout)


def _messaging() -> AbstractContextManager[None]:
    if not WORLD.is_active:
        raise DistributedError("A process that works alone has no rank to exchange messages with.")
    return _in_order()


def _flush_at_exit() -> None:
    try:
        if WORLD.can_communicate:
            flush_collectives()
    except BaseException as error:
        WORLD.abort(type(error), error, error.__traceback__)


if WORLD.is_launched:
    atexit.register(_flush_at_exit)  # so it runs before MPI is finalized


SLOTS = 1 << 16
"""Two names in one slot only make some work be done twice."""

_REQUESTS: Counter[tuple[str, int]] = Counter()
_LOCK = threading.Lock()


def once_on_this_host(name: str, work: Callable[[], None]) -> None:
    """Do `work`, or wait for the rank that has made the same request first.

    Requests are the same if they are a rank's nth for `name` after the same number of collectives.
    """
    if not WORLD.is_active:
        work()
        return
    flush_collectives()  # `work` may need one, which a rank that waits for it could not join
    sequence_number = collective_count()
    key = int.from_bytes(blake2b(os.fsencode(name), digest_size=7).digest())
    with _LOCK:
        _REQUESTS[name, sequence_number] += 1
        request = np.array([key, sequence_number, _REQUESTS[name, sequence_number]], np.int64)
        file, size, offset = WORLD.host_file, request.nbytes, key % SLOTS * request.nbytes
        fcntl.lockf(file, fcntl.LOCK_EX, size, offset)
        try:
            served = np.frombuffer(os.pread(file, size, offset), np.int64).tolist()
            if served[:1] != [key] or served < request.tolist():
                work()
                os.pwrite(file, request.tobytes(), offset)
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN, size, offset)
