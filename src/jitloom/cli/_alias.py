"""Make `import torch` or `import jittor` mean jitloom in this Python environment, or undo that.

It installs a small package of that name, which also satisfies what other packages require of pip.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import sysconfig
from contextlib import suppress
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from jitloom._alias import ALIAS_PACKAGES, PACKAGES
from jitloom.cli._main import UsageError

LOCAL_VERSION = "+jitloom"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("install", "remove"))
    parser.add_argument("name", choices=PACKAGES)


def run(arguments: argparse.Namespace) -> None:
    site = Path(sysconfig.get_path("purelib"))
    try:
        print((_install if arguments.action == "install" else _remove)(arguments.name, site))
    except OSError as error:
        raise UsageError(f"{error.filename or site}: {error.strerror}.") from None


def _install(name: str, site: Path) -> str:
    if place := _real_package(name):
        raise UsageError(
            f"{name} itself is installed, in {place}. Uninstall it first, use a new virtual "
            f"environment, or keep it and use `jitloom run --as {name}`."
        )
    is_managed = Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists()
    if is_managed and sys.prefix == sys.base_prefix:
        raise UsageError("The system manages this Python's packages. Use a virtual environment.")
    _delete(name, site)  # that of another release of jitloom
    source = ALIAS_PACKAGES / name
    (info,) = (folder.name for folder in source.glob("*.dist-info"))
    copied = [f"{info}/METADATA", f"{name}/__init__.py"]
    files = {
        # With a record of its files, pip can uninstall it, or replace it with the real one.
        f"{info}/RECORD": "".join(
            f"{path},,\n" for path in (*copied, f"{info}/INSTALLER", f"{info}/RECORD")
        ),
        f"{info}/INSTALLER": "jitloom\n",
        **{path: (source / path).read_text("utf-8") for path in copied},
    }
    for path, text in files.items():
        (site / path).parent.mkdir(exist_ok=True)
        (site / path).write_text(text, "utf-8")
    return f"`import {name}` now gives jitloom in {sys.prefix}."


def _remove(name: str, site: Path) -> str:
    if not _delete(name, site):
        raise UsageError(f"No alias of {name} is installed in {sys.prefix}.")
    return f"Removed the alias of {name} from {sys.prefix}."


def _delete(name: str, site: Path) -> bool:
    """Delete only what `_install` wrote, even if another package has been laid over it."""
    infos = list(site.glob(f"{name}-*{LOCAL_VERSION}.dist-info"))
    module = site / name / "__init__.py"
    if has_module := _is_alias(module):
        for path in (module, *module.parent.glob("__pycache__/__init__.*.pyc")):
            path.unlink()
        for folder in (module.parent / "__pycache__", module.parent):
            with suppress(OSError):  # it is absent, or has files of others
                folder.rmdir()
    for info in infos:
        shutil.rmtree(info)
    return has_module or bool(infos)


def _is_alias(module: Path) -> bool:
    return module.is_file() and b"from jitloom._alias import redirect" in module.read_bytes()


def _real_package(name: str) -> str | None:
    """Where on the path there is a package `name` that is not an alias, if anywhere."""
    for folder in sys.path[not sys.flags.safe_path :]:
        spec = PathFinder.find_spec(name, [folder])
        if spec and spec.origin and not _is_alias(Path(spec.origin)):
            return folder
        found = metadata.distributions(name=name, path=[folder])  # an editable one has no folder
        if any(not each.version.endswith(LOCAL_VERSION) for each in found):
            return folder
    return None
