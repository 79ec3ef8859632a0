"""What ranks do together at once, rather than record: barriers, and exchanging Python objects."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jitloom._engine.backends.world import WORLD, Fingerprint
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.sites import describe, user_site
from jitloom._engine.runtime.turns import collective_count, collective_outputs
from jitloom._engine.tensor.upkeep import compute
from jitloom.distributed._once import run_once


def catch_up() -> None:
    """Run the collectives that this rank has recorded, since others may be waiting for them."""
    compute(collective_outputs())


@contextmanager
def _meeting(action: str) -> Iterator[Any]:
    with LOCK:
        catch_up()
        WORLD.sequence_number += 1
        with WORLD.communicating():
            WORLD.communicator.match(Fingerprint(action, (), partial(describe, user_site())))
            yield WORLD.communicator.data


def barrier() -> None:
    if WORLD.is_active:
        with _meeting("a barrier"):
            pass


def broadcast_object(content: Any, root: int) -> Any:
    if not WORLD.is_active:
        return content
    with _meeting(f"a broadcast of an object from rank {root}") as ranks:
        return ranks.bcast(content, root)


def gather_objects(content: Any) -> list[Any]:
    if not WORLD.is_active:
        return [content]
    with _meeting("a gather of objects") as ranks:
        return list(ranks.allgather(content))


def once_on_this_host(name: str, work: Callable[[], None]) -> None:
    """Do `work`, or wait for another rank that has asked for `name` at the same place."""
    if not WORLD.is_active:
        work()
        return
    catch_up()  # `work` may need a collective, which a rank that waits for it could not join
    run_once(name, collective_count(), work)


def _catch_up_at_exit() -> None:
    try:
        if WORLD.can_communicate:
            catch_up()
    except BaseException as error:
        WORLD.abort(type(error), error, error.__traceback__)


if WORLD.is_launched:
    atexit.register(_catch_up_at_exit)  # so it runs before the rank takes its leave
