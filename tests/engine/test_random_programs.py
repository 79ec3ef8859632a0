"""Compiled devices against the reference device, on seeded random programs with gradients."""

import pytest
from random_programs import compare_with_reference


@pytest.mark.parametrize("seed", range(100))
def test_matches_the_reference(seed, device):
    compare_with_reference(device, seed)


@pytest.mark.parametrize("seed", range(1000, 1020))
def test_matches_the_reference_as_sizes_change(seed, device):
    for size_seed in range(4):
        compare_with_reference(device, seed, size_seed)
