"""Compile CUDA C for the host with g++."""

import ctypes
import json
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from jitloom._engine.backends.kernel_cache import digest, kernel_cache

HERE = Path(__file__).parent
MAGIC = b"emulated cubin\n"
MAX_SHARED_BYTES = 227 << 10
_KERNEL_OPTIONS = (
    "-O0",
    "-ffp-contract=off",
    "-fno-exceptions",
    "-fno-gnu-unique",
    "-fno-plt",
    "-fno-asynchronous-unwind-tables",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
    "-nostdinc",
    "-nostdlib",
    "-Wl,-Bsymbolic",
    "-include",
    str(HERE / "cuda_c.h"),
    "-lgcc",
)
_KERNEL = re.compile(
    r'extern "C"\s+__global__\s+void\s+(?:__launch_bounds__\((\d+)[^)]*\)\s*)?(\w+)\s*\(([^)]*)\)'
)
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+([^;\[]+?)\s+(\w+)\s*\[\s*\]")
_WORD = re.compile(r"\*|^\s*[iu]64\s")


class HostCompileError(Exception):
    pass


def _shared_object(text, options):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "module.so")
        command = ["g++", "-std=c++17", "-w", "-pipe", "-shared", "-fPIC", f"-I{HERE}"]
        done = subprocess.run(
            [*command, "-o", output, "-xc++", "-", *options],
            input=text,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise HostCompileError(done.stderr)
        return output.read_bytes()


@cache
def identity():
    """All that, beside the source, decides what a module is."""
    version = subprocess.run(["g++", "--version"], capture_output=True, check=True).stdout
    files = ("cuda_c.h", "threads.h", "host_compiler.py")
    return digest(version, *((HERE / name).read_bytes() for name in files))


@cache
def scheduler():
    """threads.cpp, loaded so that modules find its symbols."""
    text = (HERE / "threads.cpp").read_text()
    key = digest(identity(), text)
    options = ("-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-Wl,--no-as-needed", "-lm")
    path = kernel_cache().find(key) or kernel_cache().store([key], _shared_object(text, options))
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def lowered_name(number):
    return f"emulated_named_{number}"


def compile_module(text, expressions=()):
    """An image: a table of the kernels, followed by a shared object.

    A kernel that takes only 8-byte words, as the generated ones do, is called directly. Any other
    gets an adapter, which takes longer to compile.
    """
    table, adapted = {}, {lowered_name(n): each for n, each in enumerate(expressions)}
    text, count = _DYNAMIC_SHARED.subn(r"\1 *const \2 = (\1 *)emulated_dynamic_shared", text)
    if count:
        text = f"alignas(16) static char emulated_dynamic_shared[{MAX_SHARED_BYTES}];\n{text}"
    for bound, name, listed in _KERNEL.findall(text):
        parameters = [each for each in listed.split(",") if each.strip()]
        table[name] = {"most_threads": int(bound or 1024)}
        if all(map(_WORD.search, parameters)):
            table[name]["words"] = len(parameters)
        else:
            adapted[name] = name
    for name, expression in adapted.items():
        table.setdefault(name, {"most_threads": 1024})
        adapter = f"EmulatedAdapter<{expression}>"
        text += (
            f'\nextern "C" const void *const {name}_adapter[] = '
            f"{{(void *){adapter}::call, {adapter}::sizes}};"
        )
    return MAGIC + json.dumps(table).encode() + b"\n" + _shared_object(text, _KERNEL_OPTIONS)
