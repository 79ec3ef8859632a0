# ruff: noqa: E501 - a snippet is one line
"""Sparse matrices: their formats, products and gradients, beside PyTorch's."""

import numpy as np
import pytest
from differential import agree, with_gradients

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")

MATRIX = np.array([[1.0, 0, 2, 0], [0, 0, 0, 0], [0, -3, 0, 0.5]])
DENSE = np.array([[2.0, -1], [0.5, 3], [1, 0.25], [-4, 2]])
"""The products of the first row tie in the first column."""
STARTS, COLUMNS = [0, 2, 2, 4], [0, 2, 1, 3]

SNIPPETS = """
csr.crow_indices(), csr.col_indices(), csr.values(), csr.to_dense(), csr.shape, csr.is_sparse, csr.is_sparse_csr
csr.t().ccol_indices(), csr.transpose(0, -1).row_indices(), str(csr.t().layout), csr.to_sparse().indices()
[(s := m.detach().to_sparse_csc()).ccol_indices(), s.row_indices(), s.values(), s.to_sparse_csr().col_indices()]
[(s := torch.sparse_csc_tensor(torch.tensor(STARTS).int(), torch.tensor(COLUMNS).int(), [1, 2, 3, 4])).to_dense(), s.row_indices()]
[(s := torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], [1.0, 2, 3]).to_sparse_csr()).crow_indices(), s.values()]
csr @ x, torch.mm(csr, x), torch.sparse.mm(csr, x), csr.detach() @ x[:, 0], m[:, :3] @ csr.detach()
torch.mm(m.to_sparse(), x), m.to_sparse_csr() @ x
torch.sparse.mm(m.to_sparse(), x), torch.sparse.addmm(x[:3], m.to_sparse_csr(), x, beta=2, alpha=3)
[torch.sparse.mm(csr, x, reduce) for reduce in ("sum", "mean", "amax", "amin")]
torch.sparse.sampled_addmm(csr, m[:, :2], x.T, beta=0.5, alpha=2).values()
(m.detach() * 1j).to_sparse().to_dense(), torch.zeros(2, 4, dtype=x.dtype).to_sparse_csr() @ x
"""


def snippet(expression):
    def run(torch):
        def function(m, values, x):
            csr = torch.sparse_csr_tensor(STARTS, COLUMNS, values, (3, 4))
            return eval(expression, globals() | locals() | {"torch": torch})

        return with_gradients(torch, function, MATRIX, MATRIX[MATRIX != 0], DENSE)

    return run


@pytest.mark.parametrize("expression", SNIPPETS.strip().splitlines())
def test_values_and_gradients(expression):
    agree(snippet(expression))


@pytest.mark.parametrize("convert", ["to_sparse_coo", "to_sparse_csr"])
def test_a_leaf_gets_a_sparse_gradient(convert):
    def gradients(torch):
        matrix = torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], MATRIX[0, :3] + 1, (2, 4))
        leaf = getattr(matrix, convert)().requires_grad_()
        loss = torch.sparse.mm(leaf, torch.tensor(DENSE)).square().sum()
        (returned,) = torch.autograd.grad(loss, leaf, retain_graph=True)
        loss.backward()
        return str(returned.layout), returned.to_dense(), leaf.grad.to_dense()

    agree(gradients)


def test_the_dense_gradient_of_a_leaf_is_refused():
    leaf = ours.eye(2).to_sparse_csr().requires_grad_()
    with pytest.raises(NotImplementedError, match=r"Use torch\.sparse\.mm"):
        leaf.t() @ ours.ones(2, 2)


@pytest.mark.parametrize("starts", [[1, 2, 4], [0, 3, 2, 4], [0, 2, 3]])
def test_bad_row_pointers_are_refused(starts):
    with pytest.raises(ValueError, match="must rise from 0 to the 4 entries"):
        ours.sparse_csr_tensor(starts, COLUMNS, [1, 2, 3, 4])
