"""Parse the command line, and hand over to a subcommand."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from jitloom._engine.errors import JitloomError
from jitloom._version import __version__
from jitloom.cli import _demo
from jitloom.cli._usage import UsageError

COMMANDS = {"demo": _demo}
"""Each module has `add_arguments(parser)` and `run(arguments)`, and a docstring for its help."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jitloom")
    parser.add_argument("--version", action="version", version=f"jitloom {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    try:
        COMMANDS[arguments.command].run(arguments)
    except (UsageError, JitloomError) as error:
        print(f"jitloom {arguments.command}: {error}", file=sys.stderr)
        return 1
    return 0
