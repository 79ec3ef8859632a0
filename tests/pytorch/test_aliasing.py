"""Views, in-place operations and memory shared with NumPy."""

import copy
import pickle
import random

import numpy as np
import pytest
from differential import agree, real_torch, weighted_total

import jitloom as jt
import jitloom.torch

pytestmark = pytest.mark.usefixtures("on_reference")


def grid(torch):
    return torch.arange(12.0).reshape(3, 4).clone()


def writes_reach_the_base_and_other_views(torch):
    x = grid(torch)
    row, column, flat = x[1], x.t()[2], x.view(-1)
    before = row + 0
    column.mul_(10)
    flat[5] = -1
    x[:, 0] += 100
    x.diagonal().zero_()
    x.unfold(1, 2, 2)[2].neg_()
    x[0].expand(2, 4)[1].add_(1)
    return x, row, column, flat, before, row._base is x


def copies_do_not_alias(torch):
    x = grid(torch)
    copies = x.clone(), x.t().reshape(-1), x.t().contiguous(), x[[0, 1]], x.double(), x + 0
    for each in copies:
        each.zero_()
    return x, x.contiguous() is x, x.data_ptr() == x[0].data_ptr(), x.data_ptr() == x[1].data_ptr()


def every_kind_of_subscript_writes(torch):
    x = grid(torch)
    x[x > 9] = 0
    x[x == 1] = torch.tensor([7.0])
    x[[0, 2], [1, 3]] = torch.tensor([-1.0, -2.0])
    x[1] = torch.tensor([[1, 2, 3, 4]])
    x.t()[1:3] = torch.ones(3)
    x[torch.tensor(2)][0] = 5
    x[..., None][0] = 2
    x[1][torch.tensor([True, False, True, False])] *= 3
    return x


def detach_and_data_share_elements(torch):
    w = grid(torch).requires_grad_()
    detached, view = w.detach(), w[0]
    w.data[0, 0] = 50
    detached[1].add_(1)
    w[2].detach().zero_()
    with torch.no_grad():
        w -= 1
    (view * view).sum().backward()
    return w, w.is_leaf, detached, view, w.grad


def assigning_data_leaves_the_old_elements(torch):
    w, other = grid(torch).requires_grad_(), torch.ones(2, 2, dtype=torch.double)
    old_row, old = w.detach()[0], w.data
    w.data = other[0]
    other.add_(1)
    old.mul_(2)
    w.data -= 0.5
    (w * w).sum().backward()
    return w, w.grad, other, old_row


def a_number_has_windows(torch):
    x = torch.tensor(2.0)
    return x.unfold(0, 1, 3).mul_(2), x.unfold(-1, 0, 1), x


def a_view_can_be_a_leaf(torch):
    base = torch.arange(6.0)
    leaf = base.view(2, 3).requires_grad_()
    for _ in range(2):
        (leaf[0] * leaf[1]).sum().backward()
        with torch.no_grad():
            leaf -= leaf.grad
    return base, leaf, leaf.grad, leaf.is_leaf


def a_buffer_gains_a_history(torch):
    w, buffer = torch.tensor([1.0, 2.0], requires_grad=True), torch.zeros(3, 2)
    early = buffer[1]
    for n in range(3):
        buffer[n] = w * n + buffer[n - 1]
    facts = early.requires_grad, buffer.is_leaf
    (early.sum() + buffer.sum()).backward()
    return buffer, w.grad, facts


def shapes_change_in_place(torch):
    x = grid(torch)
    row = x[0]
    x.t_().unsqueeze_(0)
    x[0, 1] = 9
    row.add_(1)
    return x, row, x.stride()


def from_numpy_shares_both_ways(torch):
    array = np.arange(12.0).reshape(3, 4)
    x = torch.from_numpy(array)
    row, before = x[1], x * 1
    array[1] = -1
    seen = row * 1
    x[0, 0] = 5
    x.t()[3].mul_(2)
    x.add_(1)
    x.diagonal().zero_()
    x[x > 10] = 0
    strided = torch.from_numpy(array[:, ::2])
    strided[2] = 7
    return (
        array,
        x,
        row,
        before,
        seen,
        strided.stride(),
        torch.as_tensor(array).zero_().sum(),
        array,
    )


def numpy_shares_both_ways(torch):
    x = grid(torch) + 1
    row = x[1]
    array = x.t()[2].numpy()
    array[1] = -5
    seen = row * 1
    x.mul_(2)
    kept = array.copy()
    del array
    return x + 0, x.add_(1), row, seen, kept


def a_buffer_is_shared(torch):
    raw = bytearray(np.arange(4, dtype="i2").tobytes())
    x = torch.frombuffer(raw, dtype=torch.int16, offset=2)
    x[0] = 9
    raw[4] = 8
    return bytes(raw), x + 0


def a_shared_leaf_is_trained(torch):
    array = np.ones(3, "f4")
    w = torch.from_numpy(array).requires_grad_()
    (w[1:] * w[:2]).sum().backward()
    w.data -= w.grad
    return array, w, w.grad


def complex_views_alias(torch):
    pairs = grid(torch).view(3, 2, 2)
    z = torch.view_as_complex(pairs)
    z[0].mul_(1j)
    z.imag[1] = 0
    z[2, 0] = 1 + 1j
    fresh = z * 2
    torch.view_as_real(fresh)[0] = 3
    return pairs, z, fresh


def copies_by_the_standard_library(torch):
    w = grid(torch).requires_grad_()
    w.note = ["kept"]
    w.sum().backward()
    deep, shallow, pickled = copy.deepcopy(w), copy.copy(w), pickle.loads(pickle.dumps(w))
    w.data.zero_()
    others = pickle.loads(pickle.dumps((torch.half, torch.device("cpu"), w.shape, w[0].bfloat16())))
    return deep, deep.grad, deep.note, deep.note is w.note, shallow, pickled, pickled.note, others


@pytest.mark.parametrize(
    "program",
    [
        writes_reach_the_base_and_other_views,
        copies_do_not_alias,
        every_kind_of_subscript_writes,
        detach_and_data_share_elements,
        assigning_data_leaves_the_old_elements,
        a_view_can_be_a_leaf,
        a_buffer_gains_a_history,
        shapes_change_in_place,
        from_numpy_shares_both_ways,
        numpy_shares_both_ways,
        a_buffer_is_shared,
        a_shared_leaf_is_trained,
        complex_views_alias,
        copies_by_the_standard_library,
        a_number_has_windows,
    ],
)
def test_program(program):
    agree(program)


def random_view(draw, x):
    axis = draw.randrange(x.ndim) if x.ndim else None
    choices = ["[None]", ".reshape(-1)", ".clone()", ".contiguous()", ".squeeze()", " * 2"]
    if axis is not None:
        extent, before = x.shape[axis], ":, " * axis
        start = draw.randrange(extent)
        choices += 2 * [
            f"[{before}{start}]",
            f"[{before}{start}:{draw.randint(start + 1, extent)}:{draw.randint(1, 2)}]",
            f".permute({draw.sample(range(x.ndim), x.ndim)})",
        ]
        choices += [f".unflatten({axis}, (2, -1))"] * (extent % 2 == 0)
        choices += [".diagonal()", ".flatten(-2)"] * (x.ndim > 1)
    return draw.choice([*choices, ".detach()"])


def random_write(draw, x, tensors):
    source = f"(t[{draw.randrange(len(tensors))}].mean() + w[{draw.randrange(3)}])"
    choices = [f".add_({source})", f".copy_({source})", ".mul_(0.5)", ".fill_(2)", ".neg_()"]
    if x.ndim:
        choices += [f"[{draw.randrange(len(x))}] = {source}", f"[[0]] += {source}", "[1:] = 3"]
    return draw.choice(choices)


def start(torch):
    w = torch.tensor([0.5, -1.0, 2.0], requires_grad=True)
    leaf = torch.linspace(-1, 1, 24).view(2, 3, 4).clone().requires_grad_()
    return {"t": [leaf * 1, grid(torch)], "w": w, "leaf": leaf}


def random_program(seed):
    """Lines of views and writes, each of which has just run on PyTorch."""
    draw, names, lines = random.Random(seed), start(real_torch), []
    tensors = names["t"]
    for _ in range(16):
        n = draw.randrange(len(tensors))
        if draw.random() < 0.55:
            line = f"t.append(t[{n}]{random_view(draw, tensors[n])})"
        else:
            line = f"t[{n}]{random_write(draw, tensors[n], tensors)}"
        try:
            exec(line, names)
            lines.append(line)
        except RuntimeError as error:
            # It mistakes an unused view for a leaf, once the base has gained a history.
            if "leaf Variable" not in str(error):
                raise
    return "\n".join(lines)


def run_program(source, torch):
    exec(source, names := start(torch))
    weighted_total(torch, names["t"]).backward()
    return names["t"], [x.is_contiguous() for x in names["t"]], names["w"].grad, names["leaf"].grad


@pytest.mark.parametrize("seed", range(100))
def test_random_views_and_writes(seed):
    print(source := random_program(seed))
    agree(lambda torch: run_program(source, torch))


@pytest.mark.parametrize("seed", range(3))
def test_random_views_and_writes_compiled(seed, device):
    agree(lambda torch: run_program(random_program(seed), torch))


def test_batches_are_cut_from_a_stream_without_a_flush_each(device):
    torch = jitloom.torch
    data, flushes = torch.tensor(range(100_000))[:90_000], jt.stats().flushes
    starts = torch.randint(90, (16,))
    batch = torch.stack([data[i + 1 : 2 * i - i + 4] for i in starts]).tolist()
    assert jt.stats().flushes == flushes + 1
    assert batch == [[i + 1, i + 2, i + 3] for i in starts.tolist()]
    assert (data[2] * 2**62).item() == -(2**63)


def test_a_var_and_a_tensor_share_their_value_and_history():
    var = jt.array([1.0, 2.0]).sync()
    x = jitloom.torch.as_tensor(var)
    assert x._stored is var._stored
    back = x.mul(3).as_var()
    assert jt.grad(back.sum(), var).tolist() == [3, 3]
    assert x.as_var()._stored is var._stored
    assert x.sum().as_var().shape == [1]
    x.detach().zero_()
    assert var.tolist() == [1, 2]


@pytest.mark.parametrize("function", ["torch.neg", "torch.nn.functional.relu"])
def test_a_function_of_a_transposed_result_is_copied_to_be_contiguous(function):
    def program(torch):
        y = eval(function)((torch.arange(6.0).view(2, 3) @ torch.eye(3)).T)
        copy = y.contiguous()
        y += 1
        return y.stride(), y, copy

    agree(program)
