"""Run a Python program that was written for another framework, unchanged.

The Python processes that it starts get jitloom under that name too.
"""

from __future__ import annotations

import argparse
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

from jitloom._alias import PACKAGES, alias_with_children
from jitloom.cli import _torchrun
from jitloom.cli._main import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ",".join(PACKAGES)
    program = "(SCRIPT | -m MODULE | -c CODE) [ARGS ...]"
    parser.usage = f"%(prog)s [--as {{{names}}}] [--nproc-per-node N] {program}"
    parser.add_argument("--as", dest="name", choices=PACKAGES, help="the name that it imports")
    parser.add_argument("-m", dest="flag", action="store_const", const="-m", help="run a module")
    parser.add_argument("-c", dest="flag", action="store_const", const="-c", help="run a string")
    _torchrun.add_arguments(parser)
    # As one argument, so that even a "--" behind the script's name reaches the script.
    parser.add_argument(
        "words", metavar="SCRIPT [ARGS ...]", nargs=argparse.REMAINDER, help="passed on as they are"
    )


def run(arguments: argparse.Namespace) -> None:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        what = {None: "script", "-m": "module", "-c": "code"}[arguments.flag]
        raise UsageError(f"Name the {what} to run.")
    if arguments.name is None and arguments.nproc_per_node is None:
        raise UsageError(f"Give --as {' or --as '.join(PACKAGES)}.")
    start: Callable[[], object]
    if arguments.flag == "-m":
        folder = str(Path.cwd())
        start = partial(runpy.run_module, words[0], run_name="__main__", alter_sys=True)
    elif arguments.flag == "-c":
        folder, start = "", partial(_run_code, words[0])
    elif Path(words[0]).is_file():
        folder = str(Path(words[0]).resolve().parent)
        start = partial(runpy.run_path, words[0], run_name="__main__")
    else:
        raise UsageError(f"{words[0]} is not a file.")
    if arguments.nproc_per_node is not None:
        options = ["--as", arguments.name or "torch", *filter(None, [arguments.flag])]
        _torchrun.launch(arguments.nproc_per_node, [*options, "--", *words])
    _torchrun.describe_job()
    sys.argv = [arguments.flag or words[0], *words[1:]]
    if not sys.flags.safe_path:
        del sys.path[0]  # this command's own folder
    alias_with_children(arguments.name)
    if not (sys.flags.safe_path and arguments.flag):
        sys.path.insert(0, folder)
    try:
        start()
    except Exception as error:
        # Reported as Python would: in full, and from the program's own first frame.
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (
            __name__,
            "runpy",
        ):
            frames = frames.tb_next
        if frames is None and isinstance(error, ImportError):  # there is no such module to run
            raise UsageError(f"{error}.") from None
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise SystemExit(1) from None


def _run_code(code: str) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    exec(compile(code, "<string>", "exec", dont_inherit=True), vars(main))
