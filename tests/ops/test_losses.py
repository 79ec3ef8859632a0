from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from op_table import OpCase, check_case, given, integers, normal, positive, uniform

import jitloom as jt
from jitloom import nn


def weighted(side, **settings):
    """PyTorch takes no gradient for class weights, so they are fixed."""
    make, loss = (
        (jt.array, nn.cross_entropy_loss) if side is nn else (torch.tensor, F.cross_entropy)
    )
    return lambda x, y: loss(x, y, make(np.array([0.5, 2, 1, 0.25])), **settings)


def bce(p, t):
    return -(t * p.log() + (1 - t) * (1 - p).log())


def kl(reduction, log_target=False):
    inputs = [normal(3, 4), normal(3, 4) if log_target else positive(3, 4)]
    theirs = partial(F.kl_div, reduction="none", log_target=log_target)
    finish = {"mean": torch.mean, "batchmean": lambda x: x.sum() / 3, "none": lambda x: x}[
        reduction
    ]
    return OpCase(
        f"kl {reduction}",
        nn.KLDivLoss(reduction, log_target),
        lambda x, t: finish(theirs(x, t)),
        inputs,
        order=2,
    )


LOGITS, LABELS, TWO = normal(6, 4), given([0, 3, 2, 0, 1, 3], "int32"), [normal(3, 5), normal(3, 5)]
CASES = [
    OpCase("cross entropy", nn.CrossEntropyLoss(), F.cross_entropy, [LOGITS, LABELS], order=2),
    OpCase("weighted", weighted(nn, ignore_index=0), weighted(F, ignore_index=0), [LOGITS, LABELS]),
    OpCase(
        "weighted sum",
        weighted(nn, reduction="sum"),
        weighted(F, reduction="sum"),
        [LOGITS, LABELS],
    ),
    OpCase(
        "ignore_index third",
        lambda x, y: nn.cross_entropy_loss(x, y, 3),
        partial(F.cross_entropy, ignore_index=3),
        [LOGITS, LABELS],
    ),
    OpCase(
        "ignored non-class",
        nn.CrossEntropyLoss(ignore_index=255),
        partial(F.cross_entropy, ignore_index=255),
        [normal(3, 4), given([1, 255, 2], "uint8")],
    ),
    OpCase(
        "pixels",
        partial(nn.cross_entropy_loss, reduction="none"),
        partial(F.cross_entropy, reduction="none"),
        [normal(2, 3, 4, 2), integers(0, 3, 2, 4, 2, dtype="int64")],
    ),
    OpCase(
        "column of labels",
        partial(nn.cross_entropy_loss, reduction="none"),
        lambda x, y: F.cross_entropy(x, y[:, 0], reduction="none")[:, None],
        [LOGITS, integers(0, 4, 6, 1)],
    ),
    OpCase(
        "cross entropy float16",
        nn.cross_entropy_loss,
        F.cross_entropy,
        [normal(6, 4, dtype="float16"), LABELS],
        dtype="float16",
    ),
    OpCase(
        "cross entropy empty",
        partial(nn.cross_entropy_loss, reduction="sum"),
        partial(F.cross_entropy, reduction="sum"),
        [normal(0, 4), integers(0, 4, 0)],
    ),
    OpCase(
        "nll ignoring 0",
        partial(nn.nll_loss, ignore_index=0),
        partial(F.nll_loss, ignore_index=0),
        [LOGITS, LABELS],
    ),
    OpCase("mse", nn.MSELoss(), F.mse_loss, TWO, order=2),
    OpCase(
        "mse broadcast",
        nn.MSELoss("sum"),
        lambda a, b: ((a - b) ** 2).sum(),
        [normal(3, 5, dtype="float64"), normal(5, dtype="float64")],
    ),
    OpCase("l1", nn.L1Loss(), F.l1_loss, TWO, order=2),
    OpCase(
        "smooth l1",
        partial(nn.smooth_l1_loss, reduction="none"),
        partial(F.smooth_l1_loss, reduction="none"),
        TWO,
        order=2,
    ),
    OpCase(
        "bce", nn.BCELoss(), lambda p, t: bce(p, t).mean(), [uniform(0.1, 0.9, 3, 4)] * 2, order=2
    ),
    OpCase(
        "bce weighted sum",
        lambda p, t, w: nn.BCELoss(w, False)(p, t),
        lambda p, t, w: (bce(p, t) * w).sum(),
        [uniform(0.1, 0.9, 3, 4), integers(0, 2, 3, 4), positive(4)],
    ),
    OpCase(
        "bce with logits",
        lambda x, t, w, p: nn.BCEWithLogitsLoss(w, p)(x, t),
        lambda x, t, w, p: (
            -w * (p * t * x.sigmoid().log() + (1 - t) * (-x).sigmoid().log())
        ).mean(),
        [normal(3, 4), uniform(0, 1, 3, 4), positive(3, 1), positive(4)],
        order=2,
    ),
    OpCase(
        "bce with extreme logits",
        nn.binary_cross_entropy_with_logits,
        F.binary_cross_entropy_with_logits,
        [given([-200, 0, 200, 0, -200]), given([1, 1, 0, 0, 0])],
    ),
    kl("mean"),
    kl("batchmean"),
    kl("none", log_target=True),
    OpCase(
        "kl of zero",
        nn.KLDivLoss("sum"),
        partial(F.kl_div, reduction="sum"),
        [normal(3), given([0, 1, 0])],
        order=0,
    ),
]

BAD_CALLS = [
    (lambda: nn.cross_entropy_loss(jt.ones(3, 4), jt.zeros(2).int32()), jt.ShapeError, "one label"),
    (
        lambda: nn.cross_entropy_loss(jt.ones(3, 4).int32(), jt.zeros(3).int32()),
        jt.DTypeError,
        "floats",
    ),
    (lambda: nn.nll_loss(jt.ones(3, 4), jt.zeros(3).int32(), jt.ones(3)), jt.ShapeError, "weight"),
    (lambda: nn.mse_loss(jt.ones(3), jt.ones(3), "average"), ValueError, "average"),
    (lambda: nn.l1_loss(jt.ones(3), jt.ones(4)), jt.ShapeError, "broadcast"),
    (lambda: nn.bce_loss(jt.ones(3), jt.ones(3), None, "sum"), TypeError, "size_average"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_bce_of_certain_and_wrong_answers_is_finite(device):
    p = jt.array([0.0, 1.0, 0.0, 1.0])
    loss = nn.bce_loss(p, jt.array([1.0, 0.0, 0.0, 1.0]), size_average=False)
    np.testing.assert_array_equal(jt.grad(loss, p).numpy(), [0, 0, 1, -1])
    assert loss.item() == pytest.approx(-2 * np.log(1e-20), rel=1e-6)


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_names_the_line_and_harms_nothing_else(label, device):
    logits = jt.ones(2, 4)
    other = logits * 2
    loss = nn.cross_entropy_loss(logits, jt.array([0, 1]) * label)
    with pytest.raises(IndexError, match=r"test_losses\.py"):
        loss.item()
    assert other.numpy().sum() == 16
