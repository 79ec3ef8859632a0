"""`torch.compile(backend="jitloom")` on the real PyTorch, compared with its eager mode."""

import copy
import importlib.metadata
import mmap
import os
import threading
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jitloom as jt
from jitloom._engine.counters import COUNTERS
from jitloom._interop.dynamo import recording, tensors, write_watch
from jitloom.dynamo import backend, explain

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:The .grad attr")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def reference():
    with jt.flag_scope(device="reference"):
        yield


def compiled(function, **options):
    return torch.compile(function, backend=backend, **options)


def leaves(value):
    return [x for x in torch.utils._pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def outcome(function, make_args):
    """All that a program can see of a call and its backward pass."""
    torch.manual_seed(1)
    results = leaves(function(*(args := make_args())))
    everything = results + leaves(args)
    storages = [x.untyped_storage().data_ptr() for x in everything]
    facts = [(x.stride(), x.requires_grad) for x in everything], [x._version > 0 for x in args]
    if losses := [x.float().sin().sum() for x in results if x.requires_grad]:
        sum(losses).backward()
    grads = [x.grad for x in leaves(args) if x.is_leaf]
    return (everything, grads, torch.rand(1)), facts, [*map(storages.index, storages)]


def check(function, make_args, fallbacks=(), tolerance=1e-5, **options):
    ours = compiled(function, **options)
    found, expected = outcome(ours, make_args), outcome(function, make_args)
    assert_close(found[0], expected[0], rtol=tolerance, atol=tolerance)
    assert found[1:] == expected[1:]
    report = explain(ours, *make_args())
    assert report.graphs
    assert [each.op for each in report.fallbacks] == list(fallbacks)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def writes_through_a_view(x, w):
    y = x * w
    x[1:].mul_(2)
    return y, x[0], x


def writes_to_a_result(x, w):
    y = x * w
    row = y[1]
    y.mul_(3)
    y[2] = 5
    return row, y, y.t(), y.clone(), y.detach()


def takes_a_gradient_by_a_write(x, w):
    x.add_(w.exp())
    return x * w


def has_regions_without_grad(x, w):
    with torch.no_grad():
        scale = w.abs().max()
    return w / scale + x


def breaks_the_graph(x, w):
    y = (x * w).tanh()
    return y.exp() if y.sum() > 0 else y.cos()


def hooks_a_result(x, w):
    y = x * w
    y.register_hook(lambda grad: grad * 3)
    return y.sin()


def writes_to_what_is_saved(x, w):
    y = torch.ops.aten.sin(x) * 1 + w
    z = y.relu()
    torch.ops.aten.sin(x)
    y += 1
    return z, y


def changes_metadata(x, w):
    y = x * w
    z = y + 1
    y.t_().unsqueeze_(0)
    return y * 2, z, y


def writes_through_data(x, w):
    w.data.mul_(2)
    x.detach()[0].zero_()
    return x + w, w[0]


def writes_to_parts(x, w):
    first, second = x.chunk(2, 1)
    torch.ops.aten.relu_(first)
    second.sub_(first)
    return second, x * w


def writes_to_a_detached_result(x, w):
    y = (x * w).detach()
    y += w
    return y


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


PROGRAMS = {
    "copies": (lambda x, w: (x.clone(), x.clone(), w + 1, w + 1, w.clone()), ()),
    "views": (lambda x, w: (x.t(), w[1:, ::2], *(x * w).split(2), (x + w).t().reshape(-1)), ()),
    "transposed": (lambda x, w: (x.t() * w.t(), (x @ w.t()).t().contiguous()), ()),
    "tuples": (lambda x, w: (*w.topk(2), (x * w).max(1).values, w.sort().indices), ()),
    "empty": (lambda x, w: (torch.cat([x[:0], w]), w[:0] * 2, w.sum()), ()),
    "constants": (
        lambda x, w: (torch.tensor([1.0, 2, 3, 4]) * w, torch.arange(3), x.new_ones(2)),
        (),
    ),
    "dropout": (
        lambda x, w: (
            F.dropout(w.t(), 0.3),
            F.dropout(w, 1),
            F.dropout1d(w),
            F.alpha_dropout(w, 0.2, True),
        ),
        (),
    ),
    "attention": (
        lambda x, w: F.scaled_dot_product_attention(w[None], x[None], w[None], dropout_p=0.4),
        (),
    ),
    "random": (lambda x, w: F.dropout(w) + torch.randn_like(x) * F.dropout(x), ["randn_like"]),
    "complex": (lambda x, w: torch.fft.rfft(w * 2).abs() + 1, ["fft_rfft", "abs"]),
    "function": (lambda x, w: Cube.apply(w * 2) + x, ["autograd_function_apply"]),
    "checkpoint": (
        lambda x, w: checkpoint(torch.sin, w * 2, use_reentrant=False) * x,
        ["tag_activation_checkpoint"],
    ),
    "metadata": (changes_metadata, ["mul", "t_", "unsqueeze_"]),
    "data_write": (
        writes_through_data,
        ["_get_data_attr", "mul_", "detach", "getitem", "zero_", "add", "getitem"],
    ),
    "part_write": (writes_to_parts, ["relu_", "sub_", "mul"]),
    "detached_write": (writes_to_a_detached_result, ["detach"]),
    "sparse": (
        lambda x, w: nn.functional.embedding(x.argmax(0), w, sparse=True) * 2,
        ["embedding"],
    ),
    "view_write": (writes_through_a_view, ()),
    "result_write": (writes_to_a_result, ()),
    "tracked_write": (takes_a_gradient_by_a_write, ()),
    "no_grad": (has_regions_without_grad, ()),
    "graph_break": (breaks_the_graph, ()),
    "hook": (hooks_a_result, ["register_hook"]),
    "saved_write": (writes_to_what_is_saved, ["sin", "sin", "iadd"]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_gradients_strides_aliases_and_draws(name, reference):
    function, fallbacks = PROGRAMS[name]
    if name == "view_write":  # PyTorch's own backward pass would refuse
        check(function, lambda: (torch.randn(3, 4), torch.randn(3, 4)), fallbacks)
    else:
        check(function, lambda: (torch.randn(3, 4), leaf(3, 4)), fallbacks)


def test_strided_inputs_and_copies_in_kernels():
    def args():
        return torch.randn(6, 9)[::2, 1:5], torch.randn(4).expand(3, 4), leaf(4, 3).t()

    check(lambda a, b, c: (a * b * c, c.clone(), c.clone(), torch.ones(2)), args)


def test_a_gradient_has_the_strides_of_its_parameter_even_on_an_axis_of_one(reference):
    x = torch.randn(2, 5, 5, 4).permute(0, 3, 1, 2)
    for memory_format in torch.contiguous_format, torch.channels_last:
        layer = nn.Conv2d(4, 4, 3, groups=4).to(memory_format=memory_format)
        compiled(layer)(x).sum().backward()
        assert layer.weight.grad.stride() == layer.weight.stride()


def test_inputs_that_share_what_is_written(reference):
    def function(a, b):
        a += 1
        return a * b

    ours, array = compiled(function), np.ones(4, "float32")
    assert ours(torch.ones(4), torch.ones(4)).tolist() == [2] * 4
    assert ours(torch.from_numpy(array), torch.from_numpy(array)).tolist() == [4] * 4


def test_training_with_batch_norm_in_channels_last(reference):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Dropout(0.2)).to(memory_format=torch.channels_last)
    twin, x, seen = copy.deepcopy(model), torch.randn(2, 3, 6, 6), []
    for each in model, compiled(twin):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (each(x).square().mean() + each(x).mean()).backward()
            optimizer.step()
        seen.append(each.eval()(x))
    assert_close(twin.state_dict(), model.state_dict())
    assert_close(*seen, check_stride=True)


def test_dynamic_shapes_share_a_plan(reference):
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Dropout(0.0))

    def function(x, scale):
        return model(x).view(x.size(0) * 2, -1) * scale, x.size(0) + 1

    ours = torch.no_grad()(compiled(function, dynamic=True))
    for rows in 5, 7, 9, 11:
        plans, x = COUNTERS.plans, torch.randn(rows, 4)
        assert_close(ours(x, rows / 3), function(x, rows / 3))
    assert COUNTERS.plans == plans
    assert not explain(ours, x, 0.5).fallbacks


@pytest.fixture
def recordings(monkeypatch):
    run, found = recording.Recorder.run, []
    monkeypatch.setattr(recording.Recorder, "run", lambda *x: found.append(1) or run(*x))
    return found


def decodes(x, cache):
    keys = torch.cat([cache, x[:, -1:]], 1)[:, -9:]
    positions = torch.arange(x.size(1)) + cache.size(1)
    heads = keys[:, None].expand(-1, 2, -1, -1)
    return F.scaled_dot_product_attention(x[:, None], heads, heads), keys, positions, keys.shape


DYNAMIC = {
    "decoder": decodes,
    "slices": lambda x, y: (
        x[:, 1:6:2] * 2,
        y[:, -2] + y[:, 1],
        y[:, : x.size(1)] + 1,
    ),
    "numbers": lambda x, y: (x / x.size(1) + y.size(1), x.new_ones(y.size(1), 2), y.mean(1)),
    "strided": lambda x, y: F.dropout(x.transpose(0, 1).reshape(-1, 2, 2)).sum() * y,
    "layers": lambda x, y: F.conv1d(F.pad(y.mT, (1, 2)), x[:, :2].mT, stride=2).flatten(1),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_a_recording_serves_all_sizes_that_its_guards_allow(name, reference, recordings):
    ours = compiled(function := DYNAMIC[name], dynamic=True)
    for m, n in (13, 19), (9, 7), (6, 6), (15, 23), (12, 27):
        count, args = len(recordings), lambda m=m, n=n: (leaf(3, m, 4), leaf(3, n, 5)[..., 1:])
        found, expected = outcome(ours, args), outcome(function, args)
        assert_close(found[0], expected[0], rtol=1e-4, atol=1e-4)
        assert found[1:] == expected[1:]
        assert len(recordings) == count or n < 20
    assert not explain(ours, *args()).fallbacks


def test_numbers_that_keep_changing_are_not_recorded_each_time(reference, recordings):
    def function(x, scale):
        return (x * scale).sum(1).tril(x.size(0) - 9) + x.size(0) ** -0.5

    ours = compiled(function, dynamic=True)
    for rows in range(4, 24):
        count, x = len(recordings), torch.randn(rows, 3, 2)
        assert_close(ours(x, rows / 7), function(x, rows / 7))
        assert len(recordings) == count or rows < 20
    assert [each.op for each in explain(ours, x, 0.3).fallbacks] == ["tril"]


def test_results_can_be_resized_and_only_free_storages_are_reused(reference, monkeypatch):
    ours = compiled(torch.neg)
    assert ours(torch.ones(3)).resize_(100_000).fill_(2).sum() == 200_000
    monkeypatch.setattr(tensors, "MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr(tensors, "MIN_MAPPED_BYTES", 0)
    view, storage = ours(torch.ones(3))[1:], ours(torch.ones(3)).untyped_storage()
    address = ours(torch.zeros(3)).data_ptr()
    assert (view.tolist(), torch.Tensor(storage).tolist()) == ([-1] * 2, [-1] * 3)
    assert (result := ours(torch.ones(3))).data_ptr() == address
    assert result.resize_(100_000)[:3].tolist() == [-1] * 3


def test_autocast_outside_and_inside(reference):
    def function(x, w):
        y = F.linear(x, w).softmax(-1)
        with torch.autocast("cpu", enabled=False):
            return y, y.float() @ w

    with torch.autocast("cpu", torch.bfloat16):
        check(function, lambda: (torch.randn(3, 4), leaf(5, 4)), tolerance=3e-2)


def test_retained_graphs_unused_outputs_and_double_backward(reference):
    def function(x, y, unused):
        return F.dropout(x * y).sin(), unused * 2

    def gradients(each):
        torch.manual_seed(0)
        x, unused = leaf(5), leaf(5)
        loss = each(x, x.exp(), unused)[0].sum()
        first = torch.autograd.grad(loss, [x, unused], retain_graph=True, allow_unused=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        again.square().sum().backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return first, again, x.grad, unused.grad, torch.rand(1)

    assert_close(gradients(compiled(function)), gradients(function))


def test_a_batch_of_gradients(reference):
    x = torch.randn(3)
    jacobian = torch.autograd.functional.jacobian(compiled(torch.sin), x, vectorize=True)
    assert_close(jacobian, x.cos().diag())


def test_a_write_to_a_saved_input_fails_the_backward_pass(reference):
    x, w = torch.randn(3), leaf(3)
    y = compiled(lambda x, w: (x * w).sum())(x, w)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_hooks_on_saved_tensors_and_checkpoints_around_it(reference):
    def function(x):
        return F.dropout(x.tanh() @ x.t()).sin()

    def gradient(each):
        torch.manual_seed(0)
        x = leaf(4, 3)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.detach().contiguous(), lambda x: x
        ):
            y = each(x.t())
        (y + checkpoint(each, x.t(), use_reentrant=False)).sum().backward()
        return x.grad

    assert_close(gradient(compiled(function)), gradient(function))


def test_a_bad_index_gives_the_error_of_pytorch_and_writes_nothing_more(reference):
    def function(count, table, ids):
        count += 1
        return F.embedding(ids, table)

    ours, count = compiled(function), torch.zeros(())
    with pytest.raises(IndexError, match="index out of range in self"):
        ours(count, torch.ones(3, 2), torch.tensor([1, 3]))
    assert count == 1


def test_explain_names_the_op_and_the_line(reference):
    report = explain(compiled(lambda x: torch.ops.aten.sin(x + 1) * 2), torch.ones(3))
    assert (report.graphs, report.compiled_ops) == (1, 2)
    assert f"1 x sin at {__file__}:" in str(report)


def test_frozen_weights_end_no_segment(reference):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)), torch.randn(2, 3)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        ours = compiled(model)
        assert not explain(ours, x).fallbacks
        model[1].weight.data += 1
        assert_close(ours(x), model(x))


def test_inference_mode_and_other_devices(reference):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(2, 3)
    twin = copy.deepcopy(model)
    with torch.inference_mode():
        y = compiled(twin)(x)
        assert_close(y, model(x))
    assert y.is_inference()
    assert_close(twin.state_dict(), model.state_dict())
    assert compiled(torch.sin)(torch.ones(2, device="meta")).is_meta


def test_options_are_refused():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="epilogue_fusion"):
        compiled(torch.sin, options={"epilogue_fusion": False})(torch.ones(1))


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["jitloom"]
    assert importlib.metadata.EntryPoint("jitloom", target, "").load() is backend


# Weights

WIDTH = 256


def linear_of(weight):
    """A function that has met `weight` often enough to have prepacked it, and its check."""
    ours, x = compiled(F.linear), torch.randn(32, WIDTH)

    @torch.no_grad()
    def verify(calls=5):
        for _ in range(calls):
            assert_close(ours(x, weight), F.linear(x, weight), rtol=1e-4, atol=1e-3)

    verify()
    return verify


def borrowed(weight):
    return tensors._BORROWED[weight.data_ptr(), weight.nbytes]


@pytest.fixture(params=["watched", "unwatched"])
def watching(request, monkeypatch):
    if request.param == "unwatched":
        monkeypatch.setattr(write_watch, "_files", lambda: None)
    elif write_watch._files() is None:
        pytest.skip("this kernel or sandbox has no asynchronous write protection")
    return request.param == "watched"


def test_every_kind_of_write_to_a_weight_is_seen(watching, tmp_path):
    (path := tmp_path / "row").write_bytes(np.ones(WIDTH, "float32").tobytes())
    weight = nn.Parameter(torch.randn(WIDTH, WIDTH))
    array, verify = weight.detach().numpy(), linear_of(weight)
    with path.open("rb", buffering=0) as file:
        for write in (
            lambda: weight.data[100].mul_(2),
            lambda: array.put(0, 50),
            lambda: array.put(-1, 50),
            lambda: file.readinto(array[128]),
            lambda: setattr(weight, "data", torch.randn(WIDTH, WIDTH)),
        ):
            verify(tensors.LONG_WATCH + 2)
            memory = borrowed(weight).memory
            verify(1)
            assert (borrowed(weight).memory is memory) == watching
            write()
            verify()


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("access", [mmap.ACCESS_WRITE, mmap.ACCESS_COPY])
def test_a_weight_follows_the_file_that_it_maps(access, is_deleted, tmp_path):
    (path := tmp_path / "weight").write_bytes(np.ones(WIDTH * WIDTH + 64, "float32").tobytes())
    os.utime(path, (0, 0))
    with path.open("r+b", buffering=0) as file:
        mapped = mmap.mmap(file.fileno(), 0, access=access)
        if is_deleted:
            path.unlink()
        weight = torch.frombuffer(mapped, dtype=torch.float32, count=WIDTH * WIDTH)
        verify = linear_of(weight.view(WIDTH, WIDTH))
        file.seek(100_000)
        file.write(bytes(1000))
        verify()


def test_weights_that_overlap_and_weights_that_are_freed():
    whole = torch.randn(WIDTH + 8, WIDTH)
    first, second = linear_of(whole[8:]), linear_of(whole[:-8])
    whole.data[100] += 1
    second()
    first()
    key = whole.data_ptr(), whole[:-8].nbytes
    assert key in tensors._BORROWED
    del whole, first, second
    torch.compiler.reset()
    assert key not in tensors._BORROWED


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_sees_its_own_writes():
    verify = linear_of(weight := torch.randn(WIDTH, WIDTH))
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)  # as a DataLoader's worker does, since OpenMP cannot fork
            weight.data[100] += 1
            verify()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    verify()


def test_threads_share_a_function():
    weight, ours, errors = torch.randn(WIDTH, WIDTH), compiled(F.linear), []

    def work(x):
        errors.extend((ours(x, weight) - x @ weight.t()).abs().max() for _ in range(20))

    work(torch.randn(32, WIDTH))
    threads = [threading.Thread(target=work, args=[torch.randn(32, WIDTH)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 80
    assert max(errors) < 1e-3


def test_a_recorded_write_is_not_undone_for_a_check_of_jitlooms_own():
    rows = jt.ones(3)[jt.zeros(2).int32() + 1]  # its check is pending
    compiled = torch.compile(lambda x: (x * 2).relu_().add_(1), backend=backend)
    assert compiled(torch.ones(2, requires_grad=True)).tolist() == [3, 3]
    jt.sync_all()
    assert rows.tolist() == [1, 1]
