"""Writing a file all or nothing, even if the process is killed meanwhile.

Where the system has O_TMPFILE, the new file gets a name only once it is whole. Elsewhere it has a
hidden one from the start. Either way its writer holds a lock on it, so the next writer can tell
a dead process's file from a living one's, and removes it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The old file stays whole until the new one is, and lives on for whoever has it open."""
    if path.exists() and not path.is_file():
        with path.open("wb") as special:  # a pipe or a device must not be renamed over
            yield special
        return
    target = path.resolve()
    if target.exists() and not os.access(target, os.W_OK):  # a rename would not mind
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    try:
        with ExitStack() as cleanup:
            draft = _Draft(target, cleanup)
            yield draft.file
            draft.commit()
    except OSError as error:
        is_about_draft = str(error.filename).startswith(_hidden_prefix(target))
        if error.errno and (error.filename is None or is_about_draft):
            error.filename = str(path)
        raise


def _hidden_prefix(target: Path) -> str:
    """It differs between hosts, which may share a folder and not see each other's locks."""
    host = zlib.crc32(os.fsencode(os.uname().nodename))
    return str(target.with_name(f".{target.name[:40]}.{host:08x}."))


def _free_names(target: Path) -> Iterator[Path]:
    """The same ones each time, so that finding an abandoned file takes no listing of the folder."""
    for number in count():
        name = Path(f"{_hidden_prefix(target)}{number}.tmp")
        with suppress(OSError), open(name, "r+b", opener=_no_link) as other:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(name, other)
        yield name


def _no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW)


def _is_named(name: Path, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(name.lstat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def _remove(name: Path, file: BinaryIO) -> None:
    """Unless the name has passed to another writer's file."""
    with suppress(OSError):
        if _is_named(name, file):
            name.unlink()


def _lock(file: BinaryIO) -> bool:
    """False if another writer has taken it for abandoned."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # on a file system without locks, nothing counts as abandoned
        return not isinstance(error, BlockingIOError)
    return True


class _Draft:
    file: BinaryIO

    def __init__(self, target: Path, cleanup: ExitStack) -> None:
        self._target, self._cleanup = target, cleanup
        self._name: Path | None = None
        try:
            descriptor = os.open(target.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        except (AttributeError, OSError):
            self._create_named()
        else:
            self._adopt(cleanup.enter_context(os.fdopen(descriptor, "r+b")))

    def _adopt(self, file: BinaryIO) -> bool:
        self.file = file
        with suppress(FileNotFoundError):
            os.fchmod(file.fileno(), self._target.stat().st_mode & 0o7777)
        return _lock(file)

    def _create_named(self) -> None:
        for name in _free_names(self._target):
            with suppress(FileExistsError):
                file = self._cleanup.enter_context(name.open("xb"))
                self._named(name, file)
                if self._adopt(file) and _is_named(name, file):
                    return

    def _named(self, name: Path, file: BinaryIO) -> None:
        self._name = name
        self._cleanup.callback(_remove, name, file)

    def _link(self) -> None:
        descriptor = self.file.fileno()
        for name in _free_names(self._target):
            with suppress(FileExistsError):
                # Only with a folder's descriptor does Python call linkat, which follows the link.
                os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor)
                self._named(name, self.file)
                return

    def _sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def commit(self) -> None:
        self._sync()
        if self._name is None:
            try:
                self._link()
            except OSError:  # there is no /proc, or hard links are forbidden
                (unnamed := self.file).seek(0)
                self._create_named()
                shutil.copyfileobj(unnamed, self.file)
                self._sync()
        assert self._name is not None
        self._name.replace(self._target)
