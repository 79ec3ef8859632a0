"""Find this machine's C or C++ compiler."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
from pathlib import Path
from typing import Literal

from jitloom._engine.errors import CompileError

_LANGUAGES = {"C": ("CC", "cc", "gcc", "clang"), "C++": ("CXX", "c++", "g++", "clang++")}
"""The variable that names a compiler, then its generic, GNU and LLVM commands."""


def find_compiler(language: Literal["C", "C++"] = "C") -> list[str]:
    """The command from `CC` or `CXX`, else from the PATH, else from the ziglang package."""
    variable, generic, gnu, llvm = _LANGUAGES[language]
    if words := shlex.split(os.environ.get(variable, "")):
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
