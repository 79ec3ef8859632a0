import numpy as np
import pytest

import jitloom as jt


def truncated(a, b):
    return int(a / b)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("i0*2-1+i1", lambda i, j: i * 2 - 1 + j),
        ("(i0-4)/3+5", lambda i, j: truncated(i - 4, 3) + 5),
        ("(i0-4)%3+5", lambda i, j: i - 4 - truncated(i - 4, 3) * 3 + 5),
        ("i0/(i1+1)", lambda i, j: i // (j + 1)),
        ("i0<3 ? i1 : i0>5 ? 9 : 2", lambda i, j: j if i < 3 else 9 if i > 5 else 2),
        ("(i0==2||i1!=1)&&!(i0>=6)", lambda i, j: int((i == 2 or j != 1) and i < 6)),
        ("(i0<<1|1)^i1&2", lambda i, j: (i << 1 | 1) ^ j & 2),
        ("xshape0-1-i0*yshape1", lambda i, j: 19 - i * 3),
        ("min(i0,3)+max(i1,1)+abs(-i0>>1)", lambda i, j: min(i, 3) + max(j, 1) + abs(-i >> 1)),
        ("010+i0", lambda i, j: 8 + i),
        (" - -i0 ", lambda i, j: i),
    ],
)
def test_strings_follow_c(text, meaning, device):
    got = jt.index([20], 0).reindex([8, 3], [text], overflow_value=-1).numpy()
    want = np.array([[meaning(i, j) for j in range(3)] for i in range(8)])
    np.testing.assert_array_equal(got, np.where((want >= 0) & (want < 20), want, -1))


def test_extras_and_overflow_conditions(device):
    table = jt.array([[2, 0], [7, -1]])
    x = jt.array([10.0, 20.0, 30.0])
    y = x.reindex([3, 2], ["@e0(i0,i1)"], 0.5, ["i0==0&&i1==1"], [table])
    # Row 2 lies outside the table itself, which counts as overflow too.
    np.testing.assert_array_equal(y.numpy(), [[30, 0.5], [0.5, 0.5], [0.5, 0.5]])


@pytest.mark.parametrize("text", ["min(max(@e0(i0),0)*6,4)", "max(min(-@e0(i0),0)*6,-4)+4"])
def test_an_index_that_wraps_around_is_still_checked(text, device):
    table = jt.array([0, (1 << 61) + (1 << 40)], "int64")
    assert jt.ones(5).reindex([2], [text], extras=[table]).tolist() == [1, 0]


def test_a_position_that_wraps_around_is_still_checked(device):
    assert jt.ones(5).reindex([4], [f"min(i0*{'9' * 18}*4,4)"]).tolist() == [1, 1, 1, 0]


def test_reindex_reduce_keeps_the_identity_where_nothing_lands(device):
    y = jt.array([1.0, 5.0, 3.0, 9.0]).reindex_reduce("max", [3], ["i0/2*2"], ["i0==3"])
    np.testing.assert_array_equal(y.numpy(), [5, -np.inf, 3])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("i0+", "ends where a number or a name"),
        ("i0 i1", "where its end should be"),
        ("(i0", "where '\\)' should be"),
        ("i7", "uses 'i7'"),
        ("i0;exit(1)", "unexpected ';'"),
        ("system(i0)", "calls system"),
        ("i0*1.5", "unexpected '.'"),
        ("i0/0", "divides by zero"),
        ("@e0(i0)", "has 0 extras"),
        ("", "ends where"),
        ("(" * 300 + "i0" + ")" * 300, "more than 256 tokens"),
        ("9" * 30, "too large"),
        ("09", "octal"),
        (f"min((i0+i1)*{'9' * 18}*5,4)", "do not fit"),
        pytest.param(f"@e{'9' * 5000}(0)", "only min, max", id="an endless extra"),
    ],
)
def test_a_bad_string_raises_at_the_call_and_names_the_op_and_shape(text, complaint):
    x = jt.ones(5)
    with pytest.raises(jt.IndexSyntaxError, match=complaint) as caught:
        x.reindex([2, 2], [text])
    assert "reindex of shape [5]" in str(caught.value)
    assert x.sum().item() == 5
