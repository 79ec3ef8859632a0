import gc

import jitloom as jt


def test_memory_of_a_var_in_a_reference_cycle_can_be_reused(emulated_gpu):
    cycle = [jt.array([1.0, 2.0])]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert jt.array([3.0, 4.0]).tolist() == [3, 4]
