"""Compile the C++ of a custom op for the host."""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path

from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.toolchain import CBuilder
from jitloom._engine.backends.host import find_compiler, run_compiler
from jitloom._engine.backends.kernel_cache import KernelSource, digest
from jitloom._engine.errors import CompileError

FLAGS = (
    *("-O3", "-std=gnu++17", "-shared", "-fPIC", "-w", "-g0", "-pthread", "-fvisibility=hidden"),
    *("-fwrapv", "-fno-math-errno", "-fno-strict-aliasing"),
    *(("-Wl,-z,defs",) if sys.platform == "linux" else ()),
)
_COMPILER = "--compiler="
"""Starts the option that stands for `flags.cc_path`."""
JITTOR_HEADERS = (
    *("common.h", "executor.h", "op.h", "var.h", "helper_cuda.h", "utils/log.h"),
    "ops/op_register.h",
)
"""These may be included, and are empty: what there is of them is always declared."""


@cache
def header(*names: str) -> str:
    """Files beside this one, or at a path relative to it, joined into one text."""
    here = Path(__file__).parent
    return "".join(f'#line 1 "{Path(n).name}"\n{(here / n).read_text("utf-8")}' for n in names)


def include_folders(options: Sequence[str]) -> list[Path]:
    joined = [a + b if a == "-I" else a for a, b in zip(options, [*options[1:], ""], strict=False)]
    return [Path(option[2:]) for option in joined if option.startswith("-I")]


def included_digest(text: str, options: Sequence[str]) -> str:
    """A comment that changes whenever one of the user's own headers or linked sources does."""
    folders = include_folders(options)
    contents: dict[Path, str] = {}
    linked = "".join(f'#include "{name}"\n' for name in options if not name.startswith("-"))
    unread = [(text, folders), (linked, [Path.cwd()])]
    for content, places in unread:
        for name in re.findall(r'(?m)^\s*#\s*include\s*["<]([^">\n]+)', content):
            for place in [*places, Path("/")]:
                path = (place / name).resolve()
                if path not in contents and path.is_file():
                    contents[path] = path.read_text("utf-8", errors="replace")
                    unread.append((contents[path], [path.parent, *folders]))
    return f"// {digest(*contents.values())}\n"


class CxxBuilder(CBuilder):
    unloads = False
    """A user's code may have state and threads of its own."""

    def __init__(self, options: tuple[str, ...]) -> None:
        super().__init__()
        self.options = tuple([each for each in options if not each.startswith(_COMPILER)])
        self._chosen = [
            each.removeprefix(_COMPILER) for each in options if each not in self.options
        ]

    @cached_property
    def command(self) -> list[str]:
        found = [shutil.which(each) or "" for each in self._chosen[:1]] or find_compiler("C++")
        if not found[0]:
            raise CompileError(f"cc_path names the compiler {self._chosen[0]!r}, which is missing.")
        return [*found, *FLAGS, *instruction_set().flags]

    @cached_property
    def identity(self) -> str:
        return f"{super().identity} {self.options}"

    def compile(self, unit: str) -> bytes:
        files = {"custom.cpp": unit} | dict.fromkeys(JITTOR_HEADERS, "")
        return run_compiler("C++", self.command, files, self.options)


_builder = lru_cache(maxsize=64)(CxxBuilder)


def entry_point(unit: str, statements: str, options: tuple[str, ...]) -> int:
    """The address of a function that runs `statements`, which see `unit` and `jitloom_frame`."""
    text = (
        '#line 1 "entry"\nJITLOOM_ENTRY KERNEL(jittor::detail::Frame* jitloom_frame) {\n'
        f"    return jittor::detail::guarded(jitloom_frame, [&] {{ {statements} }});\n}}\n"
    )
    # The user's text is the prelude, where the builder renames nothing.
    source = KernelSource(text, included_digest(unit, options) + unit)
    return _builder(options).build([source])[source]


def preamble(index: str, *names: str) -> str:
    return f"#define JITLOOM_INDEX {index}\n" + header("elements.h", *names)
