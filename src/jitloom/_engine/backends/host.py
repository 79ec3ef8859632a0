"""What the host provides: CPUs within a container's quota, a home folder, and compilers."""

from __future__ import annotations

import importlib.util
import math
import os
import shlex
import shutil
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal

from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import CompileError

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    """Ranks that share cores divide them, as they do a quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(math.ceil(min(cpus // WORLD.sharing_cores, cpu_quota() / WORLD.local_size)), 1)


def cpu_quota() -> float:
    """How many CPUs' worth of time the process's cgroup and its ancestors allow."""
    try:
        groups = [line.split(":", 2) for line in os.fsdecode(MEMBERSHIP.read_bytes()).splitlines()]
    except OSError:
        return math.inf
    quota = math.inf
    for _, controllers, path in groups:
        if not controllers:  # version 2
            mounts, files = [""], ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mounts, files = ["cpu", controllers], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have its own group mounted as the root, under a path that it cannot see.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (CGROUPS / mount / x for mount in mounts for x in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no limit is spelled "max", or -1
                time, period = map(int, " ".join((folder / x).read_text() for x in files).split())
                quota = min(quota, time / period) if time > 0 else quota
    return quota


def home_folder() -> Path:
    """For a user who has none, a private folder among the temporary files."""
    try:
        return Path.home()
    except RuntimeError:
        return _stand_in_home(tempfile.gettempdir())


@cache
def _stand_in_home(temporary: str) -> Path:
    folder = Path(temporary, f"jitloom-home-{os.geteuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        is_own = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
        if is_own and not status.st_mode & 0o022:
            return folder
    # Another user has taken that name.
    return Path(tempfile.mkdtemp(prefix="jitloom-home-", dir=temporary))


_LANGUAGES = {"C": ("CC", "cc", "gcc", "clang"), "C++": ("CXX", "c++", "g++", "clang++")}
"""The variable that names a compiler, then its generic, GNU and LLVM commands."""


def find_compiler(language: Literal["C", "C++"] = "C") -> list[str]:
    """The command from `CC` or `CXX`, else from the PATH, else from the ziglang package."""
    variable, generic, gnu, llvm = _LANGUAGES[language]
    try:
        words = shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise CompileError(f"{variable} cannot be read as a command: {error}.") from None
    if words:
        if program := shutil.which(words[0]):
            return [program, *words[1:]]
        raise CompileError(
            f"{variable} names the compiler {words[0]!r}, which was not found.",
            hint=f"Correct {variable}, or unset it to let jitloom look for one.",
        )
    for name in (generic, gnu, llvm):
        if program := shutil.which(name):
            return [program]
    zig = importlib.util.find_spec("ziglang")
    if zig and zig.origin:
        return [str(Path(zig.origin).with_name("zig")), generic]
    raise CompileError(
        f"jitloom needs a {language} compiler, and found none in {variable} or on the PATH.",
        hint=f'Install {gnu} or {llvm}, or run `pip install ziglang`, which is the "cc" extra.',
    )


def run_compiler(
    language: Literal["C", "C++"], command: list[str], files: dict[str, str], options: Sequence[str]
) -> bytes:
    """The library made from the first of `files`. The others are headers that it may include."""
    import subprocess  # noqa: PLC0415 - a warm start does not need it

    try:
        with tempfile.TemporaryDirectory(prefix="jitloom-") as folder:
            source, *headers = files
            paths = {Path(folder, source): files[source]}
            paths |= {Path(folder, "include", name): files[name] for name in headers}
            for path, text in paths.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, "utf-8")
            library = Path(folder, "library.so")
            result = subprocess.run(
                [*command, f"{folder}/{source}", *options, f"-I{folder}/include", "-o", library],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
                env=os.environ | {"HOME": str(home_folder())},  # for zig's own cache
            )
            if result.returncode == 0 and library.exists():
                return library.read_bytes()
    except OSError as error:
        raise CompileError(f"The {language} compiler {command[0]} cannot run: {error}.") from None
    raise CompileError(
        f"The {language} compiler {command[0]} failed with status {result.returncode}:\n"
        f"{result.stderr[:4000]}",
        hint="Set CC to a working GCC or Clang." if language == "C" else "",
    )
