"""Compiled code on disk, shared between processes without locks.

A binary is named by the hash of its bytes, and each kernel has a small entry that names its binary.
Both appear by an atomic rename, so a reader sees a whole file or none, and a damaged one is a miss.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

LIMIT_BYTES = 1 << 30
LIMIT_FILES = 50_000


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
        return Path.home() / "Library" / "Caches" / "jitloom"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jitloom"


class DiskCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._verified: set[str] = set()
        self._pruned = False

    def find(self, key: str) -> Path | None:
        """The binary that holds kernel `key`, if it is there and whole."""
        try:
            name = (self.folder / f"{key}.entry").read_text("ascii")
            binary = self.folder / f"{name}.bin"
            if name not in self._verified and digest(binary.read_bytes()) != name:
                return None
        except (OSError, ValueError):
            return None
        self._verified.add(name)
        return binary

    def store(self, keys: list[str], content: bytes) -> Path:
        name = digest(content)
        try:
            self._write(f"{name}.bin", content)
            for key in keys:
                self._write(f"{key}.entry", name.encode())
        except OSError as error:
            self._move_to_temporary(error)
            self._write(f"{name}.bin", content)
        self._prune_once()
        return self.folder / f"{name}.bin"

    def _write(self, name: str, content: bytes) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(suffix=".partial", dir=self.folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(content)
            Path(partial).replace(self.folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _move_to_temporary(self, error: OSError) -> None:
        warnings.warn(
            f"jitloom cannot write its kernel cache at {self.folder} ({error.strerror}), so "
            "kernels will be compiled again next time. Set JITLOOM_CACHE to a writable folder.",
            stacklevel=2,
        )
        self.folder = Path(tempfile.mkdtemp(prefix="jitloom-"))
        self._verified.clear()
        atexit.register(_remove_if_mine, self.folder, os.getpid())

    def _prune_once(self) -> None:
        """Keep the newest files, up to half the limits, once they have been passed."""
        if self._pruned:
            return
        self._pruned = True
        with suppress(OSError):  # another process may be pruning too
            files = [(entry.stat(), entry.path) for entry in os.scandir(self.folder)]
            if len(files) <= LIMIT_FILES and sum(s.st_size for s, _ in files) <= LIMIT_BYTES:
                return
            kept = 0
            for count, (stat, path) in enumerate(sorted(files, key=lambda f: -f[0].st_mtime)):
                kept += stat.st_size
                if kept > LIMIT_BYTES // 2 or count > LIMIT_FILES // 2:
                    Path(path).unlink(missing_ok=True)


def _remove_if_mine(folder: Path, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)


@cache
def kernel_cache() -> DiskCache:
    return DiskCache(cache_root() / "kernels")
