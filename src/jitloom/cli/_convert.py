"""Convert a checkpoint to another format, or list its tensors."""

from __future__ import annotations

import argparse

from jitloom._var.files import load, save
from jitloom.cli._usage import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="a checkpoint")
    parser.add_argument("output", metavar="OUT", nargs="?", help="its extension picks the format")
    parser.add_argument("--list", action="store_true", help="print names, shapes and dtypes")


def run(arguments: argparse.Namespace) -> None:
    if arguments.list == (arguments.output is not None):
        raise UsageError("Give either OUT or --list.")
    content = load(arguments.input)
    if arguments.list:
        for name, tensor in content.items():
            print(name, tensor.shape, tensor.dtype)
    else:
        save(content, arguments.output)
