import importlib

import pytest
from differential import agree

import jitloom.torch
from jitloom.torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.usefixtures("on_reference")


def counter(torch):
    module = importlib.import_module(f"{torch.__name__}.utils.flop_counter")
    return module.FlopCounterMode(display=False)


CALLS = {
    "matmul": lambda t, x: x @ t.ones(6, 5),
    "baddbmm": lambda t, x: t.baddbmm(t.ones(1), x, batch2=t.ones(2, 6, 3)),
    "einsum": lambda t, x: t.einsum("...ij,...kj->...ik", x, x),
    "outer": lambda t, x: t.einsum("bij,k->bijk", x, t.ones(3)),
    "conv": lambda t, x: t.nn.Conv1d(4, 6, 3, stride=2)(x),
    "transposed": lambda t, x: t.nn.ConvTranspose1d(4, 3, 2, stride=2)(x),
    "attention": lambda t, x: t.nn.MultiheadAttention(6, 2, batch_first=True)(x, x, x)[0],
    "cell": lambda t, x: t.nn.LSTMCell(6, 3)(x[0], (x[1, :, :3], x[1, :, 3:]))[0],
    "gru": lambda t, x: t.nn.GRU(6, 3)(x, x[:1, :, :3])[0],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_counts_of_both_passes(call):
    def snippet(torch):
        with counter(torch) as counted:
            y = call(torch, torch.ones(2, 4, 6, requires_grad=True))
            forward = counted.get_total_flops()
            y.sum().backward()
        return forward, counted.get_total_flops()

    agree(snippet)


def test_modules_on_the_meta_device():
    def snippet(torch):
        nn = torch.nn
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.ReLU(), nn.Linear(4, 5)))
            x = torch.ones(2, 3)
        with counter(torch) as counted:
            model(x)
        return sorted((name, sum(x.values())) for name, x in counted.get_flop_counts().items())

    agree(snippet)


def test_fused_attention_is_two_products_and_the_table_is_printed(capsys):
    x = jitloom.torch.ones(2, 3, 5, 4)
    with FlopCounterMode():
        jitloom.torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert capsys.readouterr().out.splitlines()[1].split() == ["2,400", "100.00%", "Global"]
