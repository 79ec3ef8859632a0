"""A conjugate is a view: it sees writes to its source, and its own reach that."""

import copy
import io
import pickle

import numpy as np
import pytest
from differential import agree, with_gradients

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")

Z = np.array([[1 + 2j, 3 - 4j], [5j, -6 + 1j]], "c8")
VIEWS = [
    "z.conj()",
    "z.mH",
    "z.H[0]",
    "z[1].conj()",
    "z.conj().conj()",
    "z.conj().imag",
    "z.conj().diagonal()",
    "z.conj().as_strided([2], [2], 1)",
    "z.conj_physical()",
    "z.conj().resolve_conj()",
    "z.conj().imag.resolve_neg()",
]


@pytest.mark.parametrize("source", VIEWS)
@pytest.mark.parametrize("made_by", ["tensor", "from_numpy"])
def test_writes_pass_both_ways(source, made_by):
    def snippet(torch):
        z = getattr(torch, made_by)(Z.copy())
        view = eval(source, {"z": z})
        z.mul_(1 + 1j)
        seen = view.clone()
        view.mul_(2).add_(3j if view.is_complex() else 3)
        return z, seen, view, view.is_conj(), view.is_neg()

    agree(snippet)


def test_a_write_through_it_is_differentiated():
    def written(z):
        y = z * 1
        y.conj()[0] *= 2 + 1j
        return y, y.mH

    agree(lambda torch: with_gradients(torch, written, Z))


def saved(x):
    file = io.BytesIO()
    ours.save(x, file)
    return ours.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "carry",
    [
        saved,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        ours.Tensor.numpy,
        ours.compile(lambda x: x[...]),
    ],
)
def test_it_stays_conjugated_on_its_way_out(carry):
    z = ours.tensor(Z)
    assert carry(z.conj()).tolist() == Z.conj().tolist()
    assert carry(z.conj().imag).tolist() == (-Z.imag).tolist()
    assert z.conj().data_ptr() == z.data_ptr()
