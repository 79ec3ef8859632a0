"""Parse the command line, and hand over to a subcommand."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from jitloom._engine.errors import JitloomError
from jitloom._version import __version__


class UsageError(Exception):
    """Shown as one line, without a traceback."""


COMMANDS = {
    "demo": "train a small net on handwritten digits",
    "run": "run a program that was written for another framework",
    "alias": "make `import torch` or `import jittor` mean jitloom in this environment",
    "convert": "convert a checkpoint, or list its tensors",
    "export": "write a saved graph for another runtime",
    "doctor": "check the compiler, the processor, the GPU, MPI and the cache",
    "cache": "show or clear the compiled kernels",
}
"""The module `_<name>` has `add_arguments(parser)`, `run(arguments)` and a docstring for its help.

Only the one that is asked for is imported.
"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jitloom")
    parser.add_argument("--version", action="version", version=f"jitloom {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    words = sys.argv[1:] if argv is None else list(argv)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary)
        if words[:1] == [name]:
            module = importlib.import_module(f"jitloom.cli._{name}")
            subparser.description = module.__doc__
            subparser.set_defaults(run=module.run)
            module.add_arguments(subparser)
    arguments = parser.parse_args(words)
    try:
        arguments.run(arguments)
    except (UsageError, JitloomError) as error:
        print(f"jitloom {arguments.command}: {error}", file=sys.stderr)
        return 1
    return 0
