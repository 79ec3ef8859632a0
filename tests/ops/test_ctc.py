import math

import pytest
import torch
from array_cases import REFUSED
from op_table import OpCase, check_case, normal

import jitloom as jt
from jitloom import nn

PADDED = [[1, 1, 2], [3, 0, 0], [0, 0, 0], [2, 3, 2]]
STEPS, COUNTS = [7, 4, 5, 3], [3, 1, 0, 3]


def row(name, targets, steps, counts, reduction, dtype="float32", time=7, **options):
    def reference(x):
        lengths = torch.tensor(steps), torch.tensor(counts)
        labels = torch.tensor(targets, dtype=torch.int64)
        losses = torch.nn.functional.ctc_loss(
            x.log_softmax(2), labels, *lengths, reduction="none", **options
        )
        return losses if reduction == "none" else getattr(losses, reduction)()

    layer = nn.CTCLoss(reduction=reduction, **options)
    return OpCase(
        name,
        lambda x: layer(x.log_softmax(2), jt.array(targets), jt.array(steps), counts),
        reference,
        [normal(time, len(steps), 4, dtype=dtype)],
        dtype=dtype,
    )


CASES = [
    row("end to end", [1, 1, 2, 3, 2, 3, 2], STEPS, COUNTS, "none", "float64"),
    row("another blank", [[0, 2], [2, 2]], [7, 6], [2, 2], "sum", blank=3),
    row("no alignment", PADDED, [3, 0, 0, 7], COUNTS, "mean", zero_infinity=True),
    row("no labels", [[1]], [2], [0], "mean"),
    row("long", [[1, 2, 3] * 20], [900], [60], "mean", "float64", time=900),
]


def test_it_compiles(device, rng):
    check_case(row("padded", PADDED, STEPS, COUNTS, "mean"), rng)


@pytest.fixture
def uncompiled():
    with jt.flag_scope(device="reference"):
        yield


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, uncompiled, rng):
    check_case(case, rng)


def test_a_target_that_cannot_be_aligned_is_infinite_and_has_no_gradient(uncompiled):
    x = jt.zeros(2, 1, 3)
    loss = jt.misc.ctc_loss(x, [[1, 1]], [2], [2])
    assert (loss.item(), jt.grad(loss, x).abs().sum().item()) == (math.inf, 0)


def test_a_second_derivative_is_refused(uncompiled):
    x = jt.zeros(2, 1, 3)
    grad = jt.grad(nn.ctc_loss(x, [[1]], [2], [1]), x)
    with pytest.raises(jt.GradientError, match="ctc_loss cannot be differentiated again"):
        jt.grad(grad.sqr(), x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1]], [2, 2], [1]), "two lengths for each sample"),
        (([[1]], [3], [1]), "up to 2"),
        (([[1]], [2], [-1]), "from 0"),
        (([[1]], [2], [2]), "cannot find labels"),
        (([[3]], [2], [1]), r"labels \[3\]"),
        (([[0]], [2], [1]), r"labels \[0\]"),
        (([[1]], [2], [1], 3), "blank 3"),
        (([[1]], [2], [1], 0, "max"), "reduction"),
    ],
)
def test_bad_arguments(arguments, message, uncompiled):
    with pytest.raises(REFUSED, match=message):
        nn.ctc_loss(jt.zeros(2, 1, 3), *arguments)
