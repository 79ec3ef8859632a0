"""A mode that one thread enters reaches no other, and ends with its block."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitloom as jt
import jitloom.torch as torch


def torch_product():
    return (torch.ones(1, 1) @ torch.ones(1, 1)).dtype


def jittor_product():
    return (jt.ones(1, 1) @ jt.ones(1, 1)).dtype, jt.flags.amp_level


MODES = {
    "autocast": (lambda: torch.autocast("cpu"), torch_product),
    "autocast's query": (lambda: torch.autocast("cpu"), lambda: torch.is_autocast_enabled("cpu")),
    "default device": (lambda: torch.device("meta"), lambda: torch.ones(1).device),
    "inference": (torch.inference_mode, torch.is_inference_mode_enabled),
    "amp_level": (lambda: jt.flag_scope(amp_level=4), jittor_product),
    "narrowing": (
        lambda: jt.flag_scope(auto_convert_64_to_32=0),
        lambda: jt.array(np.ones(1)).dtype,
    ),
}


@pytest.mark.parametrize("name", MODES)
def test_blocks_that_overlap_in_two_threads_stay_in_their_own(name):
    make, observe = MODES[name]
    usual, one, two = observe(), make(), make()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(one.__enter__).result()
        assert first.submit(observe).result() != usual
        assert [observe(), second.submit(observe).result()] == [usual, usual]
        second.submit(two.__enter__).result()
        first.submit(one.__exit__, None, None, None).result()
        assert second.submit(observe).result() != usual
        second.submit(two.__exit__, None, None, None).result()
        after = [thread.submit(observe).result() for thread in (first, second)]
    assert [*after, observe()] == [usual] * 3


def test_a_flag_that_is_assigned_reaches_every_thread():
    with ThreadPoolExecutor(1) as other:
        other.submit(jt.flag_scope(amp_level=4)(jittor_product)).result()
        jt.flags.amp_level = 5
        try:
            assert other.submit(jittor_product).result() == ("float16", 5)
        finally:
            jt.flags.amp_level = 0
        assert other.submit(jittor_product).result() == ("float32", 0)


def test_a_compiled_function_that_asks_for_a_mode_is_guarded_by_it():
    @torch.compile(fullgraph=True)
    def scaled(x):
        return x * (2 if torch.get_autocast_dtype("cpu") is torch.float16 else 1)

    assert scaled(torch.ones(1)).item() == 1
    with torch.autocast("cpu", torch.float16, enabled=False):
        assert scaled(torch.ones(1)).item() == 2
