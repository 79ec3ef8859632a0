"""Show or empty the folder of compiled kernels. Whatever is cleared is compiled again at need."""

from __future__ import annotations

import argparse
from contextlib import suppress
from pathlib import Path

from jitloom._engine.backends.kernel_cache import LIMIT_BYTES, OWN_FILE, kernel_cache
from jitloom.cli._main import UsageError
from jitloom.insight._tables import counted, in_units


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("info", "clear"))


def cached_files() -> dict[Path, int]:
    """Each file of the cache, and its size."""
    folder, sizes = kernel_cache().folder, {}
    try:
        paths = [path for path in folder.iterdir() if OWN_FILE.fullmatch(path.name)]
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {error.strerror}.") from None
    for path in paths:
        with suppress(FileNotFoundError):  # another process has just pruned it
            sizes[path] = path.lstat().st_size
    return sizes


def summary(files: dict[Path, int]) -> str:
    kernels = sum(path.suffix == ".entry" for path in files)
    return f"{counted(kernels, 'kernel')}, {in_units(sum(files.values()))}"


def run(arguments: argparse.Namespace) -> None:
    folder, files = kernel_cache().folder, cached_files()
    if arguments.action == "info":
        print(f"{folder}\n{summary(files)}; past {in_units(LIMIT_BYTES)} the oldest are deleted.")
        return
    for path in files:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"{path} cannot be deleted: {error.strerror}.") from None
    print(f"Cleared {summary(files)} from {folder}.")
