"""Standing in for PyTorch, living beside it, and the devices."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jitloom.torch as torch
from jitloom import flags, stats
from jitloom._engine.backends import gpu_count


def python(*words):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    assert done.stderr == ""
    return done.stdout


def test_a_script_runs_under_the_alias(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import sys
from importlib.metadata import version
import torch, torch.backends.cudnn as cudnn
from torch import Tensor
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint
cudnn.benchmark = True
x = Variable(torch.tensor([float(sys.argv[1])]), requires_grad=True)
checkpoint(torch.square, x).backward()
print(x.grad, Tensor.__module__, "torch._C" in sys.modules, version("torch"))
try:
    import torch.mtia
except ModuleNotFoundError as error:
    print(error)
""")
    assert python("-m", "jitloom", "run", "--as", "torch", script, 3) == (
        "tensor([6.]) jitloom.torch False 2.13.0+jitloom\njitloom does not have torch.mtia yet.\n"
    )


@pytest.mark.parametrize("order", ["torch, jitloom.torch", "jitloom.torch, torch"])
def test_either_import_order_changes_neither_pytorch_nor_var(order):
    pytest.importorskip("torch")
    assert (
        python(
            "-c",
            f"""
import jitloom
before = dict(vars(jitloom.Var))
import {order}
assert dict(vars(jitloom.Var)) == before
print(torch.ones(2).sum(), jitloom.torch.ones(2).sum(), jitloom.ones(2).sum().shape == [1])
print(jitloom.torch.from_dlpack(torch.arange(2)), torch.from_dlpack(jitloom.torch.arange(2)))
""",
        )
        == "tensor(2.) tensor(2.) True\ntensor([0, 1]) tensor([0, 1])\n"
    )


@pytest.mark.skipif(gpu_count() > 0, reason="There is a GPU.")
def test_without_a_gpu_none_is_reported():
    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (False, 0)
    assert (torch.accelerator.current_accelerator(), torch.cuda.memory_allocated()) == (None, 0)
    with pytest.raises(RuntimeError):
        torch.ones(1).cuda()
    with pytest.raises(NotImplementedError, match="does not have the device 'mps'"):
        torch.ones(1, device="mps")


def test_asking_for_the_gpu_moves_the_process_there(emulated_gpu):
    flags.use_cuda = 0
    w = torch.ones(4, requires_grad=True)
    assert w.device == torch.device("cpu")
    y = w.to("cuda") * torch.arange(4, device="cuda:0")
    y.sum().backward()
    assert (y.is_cuda, y.type(), str(y.cpu().device)) == (True, "torch.cuda.FloatTensor", "cpu")
    assert w.grad.cpu().numpy().tolist() == [0, 1, 2, 3]
    assert torch.cuda.memory_reserved() >= torch.cuda.memory_allocated() > 0
    with pytest.raises(RuntimeError, match="one GPU"):
        w.to("cuda:1")


def test_streams_events_and_the_name_of_the_gpu(emulated_gpu):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        start.record()
        y = torch.arange(3, device="cuda") * 2
        end.record()
    torch.cuda.current_stream().wait_stream(side)
    assert y._stored.call is None
    assert start.elapsed_time(end) >= 0
    with pytest.raises(RuntimeError, match="enable_timing"):
        side.record_event().elapsed_time(end)
    facts = torch.cuda.get_device_properties(0)
    assert (facts.name, facts.major > 0, facts.total_memory > 0) == ("Emulated GPU", True, True)


def test_a_model_that_is_made_on_meta_never_computes_its_first_weights(on_reference):
    before = stats().flushes
    with torch.device("meta"):
        layer = torch.nn.Linear(2, 1, bias=False)
        assert torch.tensor([]).device == torch.get_default_device() == layer.weight.device
    assert (layer.weight.is_meta, torch.ones(1).is_meta) == (True, False)
    assert not torch.nn.Linear(2, 1, device="meta").to_empty(device="cpu").weight.is_meta
    layer.load_state_dict({"weight": torch.tensor([[1.0, 2.0]])}, assign=True)
    assert (layer.weight.tolist(), stats().flushes) == ([[1, 2]], before)
    assert not layer.weight.is_meta


def test_the_manual(on_reference, capsys):
    text = (Path(__file__).parents[2] / "docs/pytorch.md").read_text("utf-8")
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", text)), {})
    assert f"# {capsys.readouterr().out}```" in text


def test_each_public_module_says_what_it_exports():
    root = Path(torch.__file__).parent
    paths = [path.relative_to(root).with_suffix("").parts for path in root.rglob("*.py")]
    names = [".".join(parts).removesuffix("__init__").strip(".") for parts in paths]
    for name in names:
        if not re.match(r"nn|optim|distributed|(.*\.)?_", name):
            module = importlib.import_module(f"jitloom.torch.{name}".strip("."))
            assert all(hasattr(module, each) for each in module.__all__), name
    assert {"Tensor", "float32", "stft", "sum"} <= set(torch.__all__) <= set(dir(torch))


def test_the_precision_of_matrix_products_is_their_switch_for_tf32():
    torch.set_float32_matmul_precision("medium")
    assert torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = False
    assert torch.backends.cudnn.allow_tf32
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.usefixtures("on_reference")
def test_assert_close():
    x = torch.tensor([1.0, 2.0])
    torch.testing.assert_close({"a": [x, 1]}, {"a": [x + 1e-6, 1.0]})
    torch.testing.assert_allclose(x, [1.00001, 2])
    for other, said in [(x + 1e-4, "2 of 2"), (x.double(), "dtype"), (x[:1], "shape")]:
        with pytest.raises(AssertionError, match=said):
            torch.testing.assert_close(x, other)
