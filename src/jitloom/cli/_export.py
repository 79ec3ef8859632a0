"""Write a saved graph for another runtime, in the format that the suffix of OUT names."""

from __future__ import annotations

import argparse

from jitloom._interop.exporting import WRITERS, export
from jitloom.cli._main import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="what jit.save or export.save has written")
    parser.add_argument("output", metavar="OUT", help=f"a {' or '.join(WRITERS)}")
    options = parser.add_argument_group("options of export", argument_default=argparse.SUPPRESS)
    options.add_argument("--input-names", nargs="+", metavar="NAME")
    options.add_argument("--output-names", nargs="+", metavar="NAME")
    options.add_argument("--opset", type=int, help="of ONNX")
    options.add_argument(
        "--external-data", action="store_true", help="put ONNX's weights beside the file"
    )
    options.add_argument(
        "--instruction-set",
        metavar="NAME",
        help="of a library, such as avx2; by default this host's",
    )
    options.add_argument(
        "--specialize",
        nargs="+",
        type=_extents,
        metavar="NAME=SIZE,...",
        help="extents for which a library gets kernels of their own",
    )


def _extents(text: str) -> dict[str, int]:
    pairs = (each.partition("=") for each in text.split(","))
    try:
        return {name: int(size) for name, _, size in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like batch=1,tokens=16") from None


def run(arguments: argparse.Namespace) -> None:
    own = "command", "run", "input", "output"
    options = {name: value for name, value in vars(arguments).items() if name not in own}
    try:
        export(arguments.input, arguments.output, None, None, **options)
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror or error}.") from error
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
