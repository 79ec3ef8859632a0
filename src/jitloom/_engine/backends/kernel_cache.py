"""The kernel cache: loaded kernels, then binaries on disk, then compilation in parallel batches.

Processes share the disk cache without locks. A binary is named by the hash of its bytes, and each
kernel has a small entry that names its binary. Both appear by an atomic rename, so a reader sees a
whole file or none, and a damaged one is a miss. A plan is one file, which starts with its hash.
"""

from __future__ import annotations

import atexit
import errno
import hashlib
import os
import re
import shutil
import sys
import tempfile
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Generic, TypeVar

from jitloom._engine.backends.host import home_folder, usable_cpus
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.counters import COUNTERS
from jitloom._engine.errors import CompileError

LIMIT_BYTES = 1 << 30
LIMIT_FILES = 50_000
OWN_FILE = re.compile(r"[0-9a-f]{32}\.(entry|bin|plan)|tmp\w{8}\.partial")
"""JITLOOM_CACHE may name a folder that holds other things too, and those are never touched."""


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part if isinstance(part, bytes) else part.encode())
        hasher.update(b"\0")
    return hasher.hexdigest()[:32]


def cache_root() -> Path:
    if chosen := os.environ.get("JITLOOM_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return home_folder() / "Library" / "Caches" / "jitloom"
    return Path(os.environ.get("XDG_CACHE_HOME") or home_folder() / ".cache") / "jitloom"


class DiskCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._verified: BoundedCache[str, bool] = BoundedCache(4096)
        self._room = 0.0
        """The share of the limits that may be written before the folder is measured again."""

    def find(self, key: str) -> Path | None:
        """The binary that holds kernel `key`, if it is there, whole and this user's own."""
        try:
            name = _read_own(self.folder / f"{key}.entry").decode("ascii")
            binary = self.folder / f"{name}.bin"
            if name not in self._verified:
                if digest(_read_own(binary)) != name:
                    return None
                self._make_private()
                self._verified.put(name, True)
        except (OSError, ValueError):
            return None
        return binary

    def store(self, keys: list[str], content: bytes) -> Path:
        name = digest(content)
        files = {f"{name}.bin": content} | {f"{key}.entry": name.encode() for key in keys}
        try:
            self._write(files)
        except OSError as error:
            self._move_to_temporary(error, files)
        self._count(files)
        return self.folder / f"{name}.bin"

    def read_plan(self, key: str) -> bytes | None:
        try:
            checksum, _, content = _read_own(self.folder / f"{key}.plan").partition(b"\n")
            self._make_private()
        except OSError:
            return None
        return content if checksum == digest(key, content).encode() else None

    def store_plan(self, key: str, content: bytes) -> None:
        files = {f"{key}.plan": f"{digest(key, content)}\n".encode() + content}
        with suppress(OSError):  # no reason to leave a read-only folder that has the kernels
            self._write(files)
            self._count(files)

    def _count(self, written: dict[str, bytes]) -> None:
        nbytes = sum(map(len, written.values()))
        self._room -= max(nbytes / LIMIT_BYTES, len(written) / LIMIT_FILES)
        if self._room < 0:
            self._room = 1 / 16
            self._prune(spared=written)

    def _make_private(self) -> None:
        """Whoever can write to the folder can have this process run their code."""
        status = self.folder.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        if status.st_mode & 0o077:
            with suppress(OSError):  # on a read-only disk nobody else can write either
                self.folder.chmod(status.st_mode & 0o700)

    def _write(self, files: dict[str, bytes]) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._make_private()
        for name, content in files.items():
            handle, partial = tempfile.mkstemp(suffix=".partial", dir=self.folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(content)
                Path(partial).replace(self.folder / name)
            finally:
                Path(partial).unlink(missing_ok=True)

    def _move_to_temporary(self, error: OSError, files: dict[str, bytes]) -> None:
        problem = f"jitloom cannot write its kernel cache at {self.folder} ({error.strerror})"
        remedy = "Set JITLOOM_CACHE to a writable folder of your own."
        self._verified.clear()
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="jitloom-"))
            atexit.register(_remove_if_mine, self.folder, os.getpid())
            self._write(files)
        except OSError as second:
            message = f"{problem}, nor a temporary one ({second.strerror})."
            raise CompileError(message, hint=remedy) from None
        warnings.warn(
            f"{problem}, so kernels will be compiled again next time. {remedy}", stacklevel=3
        )

    def _prune(self, spared: Container[str]) -> None:
        """Keep the newest files, up to half the limits, once they have been passed."""
        files = []
        with suppress(OSError):
            for entry in os.scandir(self.folder):
                with suppress(FileNotFoundError):  # another process may be pruning too
                    if OWN_FILE.fullmatch(entry.name):
                        files.append((entry.stat(), entry.name))
            if len(files) <= LIMIT_FILES and sum(s.st_size for s, _ in files) <= LIMIT_BYTES:
                return
            kept = 0
            for count, (status, name) in enumerate(sorted(files, key=lambda f: -f[0].st_mtime)):
                kept += status.st_size
                if (kept > LIMIT_BYTES // 2 or count > LIMIT_FILES // 2) and name not in spared:
                    (self.folder / name).unlink(missing_ok=True)


def _read_own(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(f"Someone else may have written {path}.")
        return file.read()


def _remove_if_mine(folder: Path, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)


@cache
def kernel_cache() -> DiskCache:
    return DiskCache(cache_root() / "kernels")


Handle = TypeVar("Handle")

BATCH_CHARACTERS = 60_000
MAX_LOADED = 4096
NAME = "KERNEL"
"""Stands in a kernel's text for its name, which is a hash of that text."""


@dataclass(frozen=True)
class KernelSource:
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
        self._loaded: BoundedCache[KernelSource, Handle] = BoundedCache(MAX_LOADED)
        self.provided: dict[KernelSource, Handle] = {}
        """Sources that stand for functions which this process already has."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """All that, beside the source, decides what the binary is."""

    @abstractmethod
    def compile(self, unit: str) -> bytes: ...

    @abstractmethod
    def load(self, binary: Path, name: str) -> Handle: ...

    def build(self, sources: Iterable[KernelSource]) -> dict[KernelSource, Handle]:
        """A kernel stays loaded for at least as long as its handle is held."""
        handles: dict[KernelSource, Handle] = {}
        missing: dict[KernelSource, str] = {}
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
                handles |= self._store_and_load(batch, missing, self.compile(_unit(batch)))
        elif missing:
            handles |= self._compile_all(missing)
        return handles

    def _store_and_load(
        self, batch: list[KernelSource], keys: dict[KernelSource, str], compiled: bytes
    ) -> dict[KernelSource, Handle]:
        binary = kernel_cache().store([keys[source] for source in batch], compiled)
        COUNTERS.compiles += len(batch)
        return {each: self._loaded.put(each, self.load(binary, each.name)) for each in batch}

    def _compile_all(self, keys: dict[KernelSource, str]) -> dict[KernelSource, Handle]:
        # Imported here because they take longer than the rest of a warm start.
        from concurrent.futures import ThreadPoolExecutor, wait  # noqa: PLC0415

        from tqdm import tqdm  # noqa: PLC0415

        handles: dict[KernelSource, Handle] = {}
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
                    handles |= self._store_and_load(jobs.pop(job), keys, job.result())
        finally:
            progress.close()
            pool.shutdown(wait=False, cancel_futures=True)
        return handles


def _unit(batch: list[KernelSource]) -> str:
    return "\n".join([batch[0].prelude, *(source.named_text for source in batch)])


def _batches(sources: Iterable[KernelSource], workers: int) -> list[list[KernelSource]]:
    """Few enough that starting the compiler does not dominate; enough to keep the workers busy."""
    by_prelude: dict[str, list[KernelSource]] = {}
    for source in sorted(sources, key=lambda source: -len(source.text)):
        by_prelude.setdefault(source.prelude, []).append(source)
    batches = []
    for alike in by_prelude.values():
        size = sum(len(source.text) for source in alike)
        count = max(min(workers, size // 2000), -(-size // BATCH_CHARACTERS), 1)
        batches += [alike[start::count] for start in range(min(count, len(alike)))]
    # Short kernels instantiate a library in their prelude. They take longest, so they go first.
    return sorted(batches, key=lambda batch: sum(len(source.text) for source in batch) > 1000)
