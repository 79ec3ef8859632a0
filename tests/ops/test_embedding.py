from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from layer_table import layer_case
from op_table import OpCase, check_case, given, integers, normal

import jitloom as jt
from jitloom import nn

CASES = [
    layer_case(
        "Embedding",
        partial(nn.Embedding, 5, 3),
        torch.nn.Embedding(5, 3),
        [integers(0, 5, 4, 6)],
        order=2,
    ),
    OpCase(
        "from the end",
        nn.embedding,
        lambda i, w: w[i],
        [integers(-5, 5, 9, dtype="int64"), normal(5, 3)],
    ),
    OpCase(
        "bfloat16",
        nn.embedding,
        F.embedding,
        [integers(0, 5, 9, dtype="uint8"), normal(5, 3, dtype="bfloat16")],
        dtype="bfloat16",
    ),
    OpCase("float indices", nn.embedding, lambda i, w: w[i.long()], [given([2, 0]), normal(3, 2)]),
    OpCase("empty", nn.embedding, F.embedding, [integers(0, 5, 0, 2), normal(5, 3)]),
    OpCase(
        "one_hot", lambda x: nn.one_hot(x, 5), lambda x: F.one_hot(x, 5), [integers(0, 5, 2, 3)]
    ),
    OpCase("one_hot counts classes", nn.one_hot, F.one_hot, [given([3, 0], "int32")]),
]

BAD_CALLS = [
    (lambda: nn.embedding(jt.array([0]), jt.ones(3)), jt.ShapeError, "rows, width"),
    (lambda: nn.embedding(jt.array([True]), jt.ones(3, 2)), jt.DTypeError, "integer"),
    (lambda: nn.Embedding(3, 2, padding_idx=3), IndexError, "padding_idx"),
    (lambda: nn.one_hot(jt.array([0]), -2), ValueError, "num_classes"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("index", "dtype"), [(3, "int32"), (-4, "int32"), (1 << 32, "int64")])
def test_an_index_out_of_range_names_the_line_and_harms_nothing_else(index, dtype, device):
    table = nn.Embedding(3, 2)
    good, bad = table(jt.array([1])), table(jt.array([0, 1], dtype) * index)
    with pytest.raises(IndexError, match=r"test_embedding\.py"):
        bad.numpy()
    np.testing.assert_array_equal(good.numpy(), table.weight.numpy()[1:2])


def test_a_label_without_a_class_is_refused(device):
    with pytest.raises(IndexError, match="label"):
        nn.one_hot(jt.array([0, 3]), 3).numpy()


def test_the_padding_row_starts_as_zeros(device):
    table = nn.Embedding(3, 2, padding_idx=-1, dtype="float16")
    assert table.weight.dtype == "float16"
    assert table.weight.requires_grad
    np.testing.assert_array_equal(table.weight.numpy() == 0, [[0, 0], [0, 0], [1, 1]])
