"""What a container may take from its user: some of the CPUs' time, and a home folder."""

from __future__ import annotations

import math
import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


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
    return Path(
        tempfile.mkdtemp(prefix="jitloom-home-", dir=temporary)
    )  # another user got there first
