"""Kinds of program. Each takes a seed and a count, and yields None or a report for each case."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
from random_programs import compare_with_reference

import jitloom as jt
from fuzzing.checking import (
    UnfitError,
    complaint,
    from_a_file,
    in_a_library,
    in_onnx_runtime,
    lazily,
    on_pytorch,
    results_on_pytorch,
    statically,
)
from fuzzing.generation import LargeWriter, UnreadWriter, cases
from fuzzing.loops import TRANSFORMS, RandomLoop, check
from fuzzing.shrinking import shrink
from fuzzing.transforms import chosen_transforms, transformed, with_plain_loops
from jitloom._engine.backends.cpu.host import thread_count
from jitloom._engine.runtime.flush import clear_plans


def _reports(all_cases, run, oracle=on_pytorch):
    def complain_afresh(case):
        clear_plans()
        return complaint(case, run, oracle)

    earlier = []
    for case in all_cases:
        with suppress(UnfitError):
            if found := complaint(case, run, oracle):
                small = shrink(case, complain_afresh)
                alone = complain_afresh(small)
                yield f"{alone}\n{small}" if alone else f"{found}\n{case}\nafter sizes {earlier}"
                return
            earlier.append(case.sizes)
            yield None


def tensors(seed, count):
    """Views, writes, shared memory, copies, errors, dtypes and gradients, against PyTorch."""
    return _reports(cases(seed, count), lazily)


def static(seed, count):
    """Such programs as functions that are captured once and replayed, against PyTorch."""
    return _reports(cases(seed, count, UnreadWriter), statically)


def step(seed, count):
    """Such functions with their backward pass inside, as in a converted training step."""
    return _reports(cases(seed, count, UnreadWriter), partial(statically, gradients_inside=True))


def saved(seed, count):
    """Such functions, saved to a file and loaded again, with dynamic extents for odd seeds."""
    return _reports(cases(seed, count, UnreadWriter), from_a_file)


def onnx(seed, count):
    """Such functions exported and run by ONNX Runtime, which lacks many ops for float64."""
    narrow = (replace(case, real="float32") for case in cases(seed, count, UnreadWriter))
    return _reports(narrow, in_onnx_runtime, results_on_pytorch)


def native(seed, count):
    """Such functions exported as shared libraries."""
    return _reports(cases(seed, count, UnreadWriter), in_a_library, results_on_pytorch)


def transforms(seed, count):
    """Such functions under nested transforms, against loops and backward passes on PyTorch."""
    names = chosen_transforms(seed)
    runs = partial(transformed, names), partial(with_plain_loops, names)
    for report in _reports(cases(seed, count, UnreadWriter), *runs):
        yield report and f"{report}\nunder {names}, the innermost first"


def loops(seed, count):
    """`jt.scan` under each transform in turn, against a Python loop on the reference device."""
    for number in range(seed, seed + min(count, len(TRANSFORMS))):
        loop, transform = RandomLoop(seed), TRANSFORMS[number % len(TRANSFORMS)]
        try:
            check(partial(transform, loop), loop.inputs, tolerance=1e-8)
        except Exception as error:
            yield f"{type(error).__name__}: {error}\n{transform.__name__}(RandomLoop({seed}))"
            return
        yield None


def large(seed, count):
    """Large contractions and reductions against PyTorch, and against their own bits."""
    return _reports(cases(seed, count, LargeWriter), _with_the_same_bits)


def _with_the_same_bits(case):
    """On three counts of threads, which also sees weights packed, kept and found kept."""
    inputs, results = {}, []
    try:
        with pytest.MonkeyPatch.context() as patch:
            for threads in (1, 2, 5):
                patch.setenv("OMP_NUM_THREADS", str(threads))
                thread_count.cache_clear()
                clear_plans()
                results.append(lazily(case, inputs))
    finally:
        thread_count.cache_clear()
        clear_plans()
    for other in results[1:]:
        same = [a.tobytes() == b.tobytes() for a, b in zip(results[0], other, strict=True)]
        assert all(same), f"the bits of result {same.index(False)} depend on threads or packing"
    return results[0]


def meta(seed, count):
    """Jittor's meta-operators with index strings, against the reference device."""
    for size_seed in range(count):
        try:
            compare_with_reference(jt.flags.device, seed, size_seed)
        except Exception as error:
            yield f"{type(error).__name__}: {error}\nProgram({seed}, {size_seed})"
            return
        yield None


FAMILIES = {
    family.__name__: family
    for family in (tensors, static, step, saved, onnx, native, transforms, loops, large, meta)
}
