"""Find this machine's C or C++ compiler, and run it."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from jitloom._engine.backends.host_limits import home_folder
from jitloom._engine.errors import CompileError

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
    import subprocess  # noqa: PLC0415 - a warm start needs neither
    import tempfile  # noqa: PLC0415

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
