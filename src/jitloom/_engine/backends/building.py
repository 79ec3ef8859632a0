"""Get kernels from memory, from disk, or by compiling the missing ones in parallel batches."""

from __future__ import annotations

import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from jitloom._engine.backends.disk_cache import digest, kernel_cache
from jitloom._engine.backends.host_limits import cpu_quota
from jitloom._engine.backends.job.world import WORLD
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.counters import COUNTERS
from jitloom._engine.errors import CompileError

Handle = TypeVar("Handle")

BATCH_CHARACTERS = 60_000
MOST_LOADED = 4096
NAME = "KERNEL"
"""Stands in a kernel's text for its name, which is a hash of that text."""


def usable_cpus() -> int:
    """The ranks of a job that may run on the same cores divide them, as they do a quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(math.ceil(min(cpus // WORLD.sharing_cores, cpu_quota() / WORLD.local_size)), 1)


@dataclass(frozen=True)
class Source:
    """One kernel. Those with the same `prelude` can be compiled together."""

    text: str
    prelude: str

    @cached_property
    def name(self) -> str:
        return f"kernel_{digest(self.prelude, self.text)[:16]}"

    @property
    def named_text(self) -> str:
        return self.text.replace(NAME, self.name)


class Builder(ABC, Generic[Handle]):
    """The caching and batching; a device supplies the compiler and the loader."""

    def __init__(self) -> None:
        self._loaded: BoundedCache[Source, Handle] = BoundedCache(MOST_LOADED)
        self.provided: dict[Source, Handle] = {}
        """Sources that stand for functions which this process already has."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """All that, beside the source, decides what the binary is."""

    @abstractmethod
    def compile(self, unit: str) -> bytes: ...

    @abstractmethod
    def load(self, binary: Path, name: str) -> Handle: ...

    def build(self, sources: Iterable[Source]) -> dict[Source, Handle]:
        """A kernel stays loaded for at least as long as its handle is held."""
        handles: dict[Source, Handle] = {}
        missing: dict[Source, str] = {}
        for source in dict.fromkeys(sources):
            if (handle := self._loaded.get(source) or self.provided.get(source)) is not None:
                handles[source] = handle
                continue
            key = digest(self.identity, source.prelude, source.text)
            if binary := kernel_cache().find(key):
                # It may have been pruned since, or have come from a compiler that was broken.
                with suppress(CompileError, OSError):
                    handles[source] = self._loaded.put(source, self.load(binary, source.name))
                    continue
            missing[source] = key
        if missing and not threading.main_thread().is_alive():  # exit handlers get no threads
            for batch in _batches(missing, 1):
                handles |= self._kept(batch, missing, self.compile(_unit(batch)))
        elif missing:
            handles |= self._compile_all(missing)
        return handles

    def _kept(
        self, batch: list[Source], keys: dict[Source, str], compiled: bytes
    ) -> dict[Source, Handle]:
        binary = kernel_cache().store([keys[source] for source in batch], compiled)
        COUNTERS.compiles += len(batch)
        return {each: self._loaded.put(each, self.load(binary, each.name)) for each in batch}

    def _compile_all(self, keys: dict[Source, str]) -> dict[Source, Handle]:
        # Imported here because they take longer than the rest of a warm start.
        from concurrent.futures import ThreadPoolExecutor, wait  # noqa: PLC0415

        from tqdm import tqdm  # noqa: PLC0415

        handles: dict[Source, Handle] = {}
        pool = ThreadPoolExecutor(usable_cpus())
        progress = tqdm(
            desc="jitloom: compiling",
            total=len(keys),
            unit=" kernels",
            delay=1,
            miniters=0,
            leave=False,
            disable=None,
        )
        try:
            jobs = {pool.submit(self.compile, _unit(b)): b for b in _batches(keys, usable_cpus())}
            while jobs:
                done, _ = wait(jobs, timeout=0.25, return_when="FIRST_COMPLETED")
                progress.update(sum(len(jobs[job]) for job in done))
                for job in done:
                    handles |= self._kept(jobs.pop(job), keys, job.result())
        finally:
            progress.close()
            pool.shutdown(wait=False, cancel_futures=True)
        return handles


def _unit(batch: list[Source]) -> str:
    return "\n".join([batch[0].prelude, *(source.named_text for source in batch)])


def _batches(sources: Iterable[Source], workers: int) -> list[list[Source]]:
    """Few enough that starting the compiler does not dominate; enough to keep the workers busy."""
    by_prelude: dict[str, list[Source]] = {}
    for source in sorted(sources, key=lambda source: -len(source.text)):
        by_prelude.setdefault(source.prelude, []).append(source)
    batches = []
    for alike in by_prelude.values():
        size = sum(len(source.text) for source in alike)
        count = max(min(workers, size // 2000), -(-size // BATCH_CHARACTERS), 1)
        batches += [alike[start::count] for start in range(min(count, len(alike)))]
    # Little text calls a routine in its prelude. Those take longest, so they should start first.
    return sorted(batches, key=lambda batch: sum(len(source.text) for source in batch) > 1000)
