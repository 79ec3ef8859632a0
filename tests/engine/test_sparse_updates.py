"""An update by a sparse gradient visits only its rows, and gives the bits of the dense one."""

import contextlib
import math

import numpy as np
import pytest

import jitloom as jt
from jitloom import torch
from jitloom._engine.ir.expr import hint
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom._engine.runtime.flush import clear_plans

ROWS, WIDTH = 500, 6


def by_hand(table, rate):
    with torch.no_grad():
        table -= rate * table.grad


def trained(optimiser, rate=0.1, dtype=torch.float32, padding=None):
    """The table after steps with two lookups each, which share rows, and a read before the step."""
    clear_plans()
    rng = np.random.default_rng(0)
    table = torch.tensor(rng.standard_normal((ROWS, WIDTH))).to(dtype).requires_grad_()
    step = getattr(torch.optim, optimiser)([table], rate).step if optimiser else None
    for _ in range(2):
        table.grad = None
        for shape in (3, 4), (5,):
            codes = torch.tensor(rng.integers(0, 9, shape) * 60)
            rows = torch.nn.functional.embedding(codes, table, padding, sparse=True)
            (loss := rows.sin().sum()).backward()
        loss.item()
        step() if step else by_hand(table, rate)
    return table.detach().float().numpy()


CASES = [
    {"optimiser": "SGD"},
    {"optimiser": "SGD", "dtype": torch.bfloat16},
    {"optimiser": "SparseAdam", "padding": 60},
    {"optimiser": "Adagrad"},
    {"optimiser": None},
]


@pytest.mark.parametrize("case", [*CASES, {"optimiser": "SGD", "rate": math.inf}], ids=str)
def test_the_bits_are_those_of_the_dense_update(case, device):
    with jt.flag_scope(exclude_pass="sparse_updates"):
        expected = trained(**case)
    np.testing.assert_array_equal(trained(**case), expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_kernel_sweeps_the_table(case, monkeypatch):
    plans = []

    def observer(run):
        plans.append(run.plan)
        return contextlib.nullcontext()

    monkeypatch.setattr(OBSERVERS, "of_runs", [observer])
    trained(**case)
    # The first step makes the state, and the last plan may only read the result.
    *_, update = (plan for plan in plans if len(plan.kernels) > 3)
    for kernel in getattr(update, "planned", update).program.kernels:
        is_conditional = any(not mask.axes for mask in kernel.nest.stores[0].mask)
        assert is_conditional or hint(kernel.nest.points) <= ROWS


def test_a_bad_index_leaves_the_table_as_it_was():
    table = torch.ones(ROWS, WIDTH).requires_grad_()
    optimiser = torch.optim.SGD([table], 0.1)
    optimiser.step()
    torch.nn.functional.embedding(torch.tensor([1, 2]) * 300, table).sum().backward()
    with pytest.raises(IndexError):
        optimiser.step()
    assert table.eq(1).all()
