"""Run the generated C under AddressSanitizer and UBSan, with every buffer's edges in their sight.

Left alone they would see a few large blocks: the pool rounds sizes up and reuses memory, and a
plan packs its temporaries into one arena.
"""

import ctypes
import re
import subprocess
import weakref

import numpy as np

from jitloom._engine.backends import device_named
from jitloom._engine.backends import memory as pool
from jitloom._engine.backends.cpu import plan as cpu_plan
from jitloom._engine.backends.cpu import plan_cache
from jitloom._engine.backends.cpu.plan import CpuPlan
from jitloom._engine.backends.cpu.toolchain import CBuilder
from jitloom._engine.backends.memory import CACHE_LINE, HOST_POOL
from jitloom._engine.compiler.loop_passes import memory_planning
from jitloom._engine.ir.algebra import ceildiv
from jitloom._engine.ir.sizes import compile_sizes

FLAGS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
WHOLE_VECTOR = re.compile(r"(\*\(const (?:unaligned_vec|steps_t|factors_t) \*\))\(")
FROM_FIRST = """
typedef char line_t __attribute__((vector_size(64), aligned(1), may_alias));
__attribute__((no_sanitize("address"), noinline))
static void *unseen(const void *from, char first) {
    static __thread line_t copy;
    copy = *(const line_t *)from;
    return &copy;
}
#define FROM_FIRST(p) unseen(p, *(const volatile char *)(p))
"""
"""A routine may read a whole vector from a buffer's last element: the pool leaves room for it."""


def environment():
    """What a process needs to load sanitized kernels, or None if GCC lacks the libraries."""
    asked = (["gcc", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    try:
        paths = [subprocess.check_output(command, text=True).strip() for command in asked]
    except OSError:
        return None
    settings = {"CC": "gcc", "LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": "detect_leaks=0"}
    return settings if all(path.startswith("/") for path in paths) else None


def _libc(name, result, *parameters):
    return ctypes.CFUNCTYPE(result, *parameters)((name, ctypes.CDLL(None)))


def expose_buffers(patch):
    """`patch` is like `setattr`. Fresh memory holds NaNs, so reading it too soon shows as well."""
    address, size = ctypes.c_void_p, ctypes.c_size_t
    allocate, free = _libc("memalign", address, size, size), _libc("free", None, address)
    poison = _libc("__asan_poison_memory_region", None, address, size)
    unpoison = _libc("__asan_unpoison_memory_region", None, address, size)

    def acquire(capacity):
        start = allocate(CACHE_LINE, capacity + CACHE_LINE)
        poison(start + capacity, CACHE_LINE)
        ctypes.memset(start, 0xFF, capacity)
        raw = (ctypes.c_uint8 * capacity).from_address(start)
        weakref.finalize(raw, free, start)
        return pool.Block(start, capacity, np.frombuffer(raw, np.uint8))

    def apart(spans):
        offsets, end = {}, 0
        for buffer in spans:
            offsets[buffer] = end
            end += (
                ceildiv(buffer.nbytes, memory_planning.ALIGNMENT) + 1
            ) * memory_planning.ALIGNMENT
        return offsets, end

    def bind(plan, sizes, original=CpuPlan.bind):
        run, arena = original(plan, sizes), plan.runner.arena
        places = plan.program.memory.places.items()
        inside = [(p.offset, b.nbytes) for b, p in places if p.region == "arena"]
        edges = compile_sizes([edge for pair in inside for edge in pair])(sizes)

        def guarded(inputs, commit):
            arena.drop()
            start = arena.address(total := plan.temporary_bytes(sizes))
            poison(start, total)
            for offset, nbytes in zip(edges[::2], edges[1::2], strict=True):
                unpoison(start + offset, nbytes)
            run(inputs, commit)

        return guarded

    def compile_unit(builder, unit, original=CBuilder.compile):
        return original(builder, FROM_FIRST + WHOLE_VECTOR.sub(r"\1FROM_FIRST(", unit))

    device_named("cpu").release_cache()
    for module in (pool, cpu_plan):
        patch(module, "capacity_for", lambda nbytes: max(nbytes, 1))
    patch(pool, "MAX_SLACK", 0)
    patch(HOST_POOL, "acquire", acquire)
    patch(HOST_POOL, "limit", 0)
    patch(memory_planning, "_assign_offsets", apart)
    patch(plan_cache, "_key", lambda _: None)  # a stored plan would not pass through `bind`
    patch(CpuPlan, "bind", bind)
    patch(CBuilder, "compile", compile_unit)
