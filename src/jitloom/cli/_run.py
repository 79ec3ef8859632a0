"""Run a Python script that was written for another framework, unchanged."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path

from jitloom._alias import PACKAGES, alias
from jitloom.cli._main import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s --as {{{','.join(PACKAGES)}}} SCRIPT [ARGS ...]"
    parser.add_argument(
        "--as", dest="name", required=True, choices=PACKAGES, help="the name that it imports"
    )
    # As one argument, so that even a "--" behind the script's name reaches the script.
    parser.add_argument(
        "words", metavar="SCRIPT [ARGS ...]", nargs=argparse.REMAINDER, help="passed on as they are"
    )


def run(arguments: argparse.Namespace) -> None:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise UsageError("Name the script to run.")
    script = Path(words[0])
    if not script.is_file():
        raise UsageError(f"{script} is not a file.")
    alias(arguments.name)
    sys.argv = words
    sys.path[: not sys.flags.safe_path] = [str(script.resolve().parent)]
    try:
        runpy.run_path(words[0], run_name="__main__")
    except Exception as error:
        # Reported as Python would: in full, and from the script's own first frame.
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != words[0]:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise SystemExit(1) from None
