"""What libraries of graph networks and of image augmentation ask of `torch`."""

import importlib

import numpy as np
import pytest
from differential import agree, with_gradients

import jitloom.torch

pytestmark = pytest.mark.usefixtures("on_reference")

X = np.random.default_rng(0).normal(size=(6, 2))


@pytest.mark.parametrize("initial", [None, 0.25])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min", "prod"])
def test_segment_reduce(reduce, initial):
    def snippet(torch):
        def function(x):
            lengths = torch.tensor([2, 1, 3])
            return torch.segment_reduce(x, reduce, lengths=lengths, initial=initial)

        offsets = torch.tensor([1, 3, 3, 5])
        gaps = torch._segment_reduce(torch.tensor(X), reduce, offsets=offsets, initial=initial)
        return with_gradients(torch, function, X), gaps

    agree(snippet)


def test_runs_must_cover_the_rows():
    agree(
        lambda torch: torch.segment_reduce(torch.ones(3), "sum", lengths=torch.tensor([1, 1])),
        raises=True,
    )


def test_row_numbers_become_offsets():
    agree(lambda torch: torch._convert_indices_from_coo_to_csr(torch.tensor([1, 1, 3]), 5))


def test_a_module_dict_may_translate_its_keys():
    def snippet(torch):
        class ByNumber(torch.nn.ModuleDict):
            def __getitem__(self, key):
                return super().__getitem__(f"{key:02}")

            def keys(self):
                return [int(key) for key in self]

        layers = ByNumber({"01": torch.nn.ReLU()})
        return [*layers], layers.keys(), "01" in layers, str([*layers.items(), *layers.values()])

    agree(snippet)


def test_a_dlpack_capsule_shares_memory():
    def snippet(torch):
        dlpack = importlib.import_module(f"{torch.__name__}.utils.dlpack")
        x = torch.arange(3.0)
        y = dlpack.from_dlpack(dlpack.to_dlpack(x))
        x += 1
        return y, dlpack.from_dlpack(np.arange(2))

    agree(snippet)


@pytest.mark.parametrize("size", [(4, 5), (13, 7)])
def test_lanczos_resampling(size, rng):
    levels = rng.integers(256, size=(1, 2, 9, 11), dtype="uint8")

    def snippet(torch):
        def resized(x):
            return torch.nn.functional.interpolate(x, size, mode="lanczos", antialias=True)

        return with_gradients(torch, resized, levels / 255), resized(torch.tensor(levels))

    agree(snippet)


def test_dirichlet_draws_have_their_means():
    torch = jitloom.torch
    torch.manual_seed(0)
    draws = torch._sample_dirichlet(torch.tensor([1.0, 3.0]).expand(4000, 2))
    assert draws.mean(0).tolist() == pytest.approx([0.25, 0.75], abs=0.02)


def test_a_batch_is_collated_into_a_new_storage():
    def snippet(torch):
        x = torch.arange(6).view(3, 2)
        out = x.new(x.untyped_storage()._new_shared(2 * x.nbytes, device=x.device)).resize_(6, 2)
        return torch.cat([x, x + 1], out=out), out

    agree(snippet)
