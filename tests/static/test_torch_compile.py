"""`torch.compile` gives what the PyTorch front end gives without it."""

import functools

import numpy as np
import pytest
from both_ways import DOWN, MIXED, UP, outcome
from both_ways import both_ways as both_ways_with

import jitloom as jt
from jitloom import torch
from jitloom.torch import nn
from jitloom.torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("on_reference")
both_ways = functools.partial(both_ways_with, to_static=torch.compile)


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape), dtype=torch.float32)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(4), nn.Linear(4, 12)
        self.head = nn.Sequential(
            nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout(0.2), nn.Linear(4, 3)
        )
        self.register_buffer("mask", torch.ones(8, 8).tril())

    def forward(self, x):
        batch, length, width = x.size()
        q, k, v = (
            each.view(batch, length, 2, width // 2).transpose(1, 2)
            for each in self.project(self.norm(x)).split(width, dim=2)
        )
        scores = (q @ k.transpose(-2, -1)) * (1.0 / k.size(-1) ** 0.5)
        scores = scores.masked_fill(self.mask[:length, :length] == 0, float("-inf"))
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(batch, length, width)
        return self.head((x + mixed)[:, -1])


OPTIMISERS = {
    "sgd": lambda net: torch.optim.SGD(net.parameters(), 0.1, momentum=0.9),
    "adamw": lambda net: torch.optim.AdamW(net.parameters(), 0.01, eps=1e-3),
}


@pytest.mark.parametrize("kind", OPTIMISERS)
@both_ways(traces=2)
def test_a_whole_step(compile, kind):
    net = Block()
    optimiser = OPTIMISERS[kind](net)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.7)

    @compile
    def step(x, labels):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(net(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimiser.step()
        return loss.detach()

    for n in range(4):
        yield step(normal(4, 3, 4, seed=n), torch.tensor([0, 1, 2, n % 3]))
        schedule.step()
    yield dict(net.state_dict()), [each.grad for each in net.parameters()]


@both_ways(traces=2)
def test_a_module_is_trained_from_outside_at_several_sizes(compile):
    net = Block()
    compiled, optimiser = compile(net), OPTIMISERS["sgd"](net)
    for batch, length in ((4, 3), (3, 5), (5, 2), (6, 7)):
        optimiser.zero_grad()
        (loss := compiled(normal(batch, length, 4)).square().mean()).backward()
        optimiser.step()
        yield loss
    yield dict(compiled.state_dict())


@both_ways(traces=2)
def test_gradients_accumulate(compile):
    weight = torch.tensor(UP, requires_grad=True)
    gather = compile(lambda x: (weight * x).square().sum().backward())
    for data in (UP, DOWN, MIXED):
        gather(torch.tensor(data))
        yield weight.grad.clone()


@both_ways()
def test_views_inside_and_outside(compile):
    @compile
    def write(row, x):
        grid = x.repeat(2, 1)
        column = grid[:, 1]
        if x.sum() > 0:
            grid.mul_(2)
            row[1:] += column
        while column.abs().sum() < 30:
            column *= 2
        return grid + column.sum()

    whole = normal(3, 3)
    for n, data in enumerate((UP, DOWN, MIXED)):
        yield write(whole[n], torch.tensor(data)), whole.clone()


@both_ways(traces=1, lazy=1, because="share their elements")
def test_arguments_that_are_views_of_one_tensor(compile):
    @compile
    def write(a, b):
        a += 1
        return a * b

    x = torch.tensor(UP)
    yield write(x[:2], torch.tensor(DOWN[:2])), x.clone()
    yield write(x[:2], x[1:]), x.clone()


@both_ways()
def test_a_tensor_that_numpy_shares(compile):
    array = np.array(UP, "float32")
    x, double = torch.from_numpy(array), compile(lambda x: x.mul_(2).sum())
    for _ in range(3):
        array[0] += 1
        yield double(x), array.copy()


@both_ways(traces=2)
def test_a_step_through_a_loop(compile):
    cell = nn.Linear(3, 3)
    optimiser = OPTIMISERS["sgd"](cell)

    @compile
    def step(x):
        optimiser.zero_grad()
        states = [x + cell(x).tanh() * 0.1]
        while states[-1].abs().sum() < 12:
            states.append(states[-1] * 2 + cell(states[-1]).tanh() * 0.1)
        (loss := torch.stack(states).mean()).backward()
        optimiser.step()
        return loss.item()

    for data in (UP, DOWN, MIXED):
        yield step(torch.tensor(data)), cell.weight.detach().clone()


@both_ways(traces=3)
def test_modes(compile):
    layer = nn.Linear(3, 2)

    @compile
    def used(x):
        with torch.no_grad():
            scale = layer(x).abs().max()
        with torch.autocast("cpu", dtype=torch.float16):
            narrow = layer(x)
        return layer(x) / scale, narrow, torch.zeros(1)

    yield used(normal(2, 3))
    with torch.inference_mode():
        yield used(normal(2, 3))
    torch.set_default_dtype(torch.float64)
    try:
        result = used(normal(2, 3))
    finally:
        torch.set_default_dtype(torch.float32)
    yield result


@both_ways(traces=2, lazy=1, because="meta tensor")
def test_the_seed_and_the_default_device_are_guarded(compile):
    observed = compile(lambda: (torch.initial_seed(), torch.ones(1).is_meta))
    for seed, place in ((1, "cpu"), (2, "cpu"), (2, "meta")):
        torch.manual_seed(seed)
        with torch.device(place):
            result = observed()
        yield result


@both_ways(traces=1, lazy=1, because="meta tensor")
def test_the_device_of_an_argument_is_guarded(compile):
    placed = compile(lambda x: str(x.device))
    yield placed(torch.ones(1)), placed(torch.ones(1, device="meta"))


@both_ways(traces=0, lazy=1, because="default device")
def test_the_default_device_is_set_inside(compile):
    def placed(x):
        with torch.device("meta"):
            return torch.ones(1).is_meta, x.tolist()

    yield compile(placed)(normal(2)), torch.ones(1).is_meta


@both_ways(traces=0, lazy=1)
def test_an_error_is_the_same(compile):
    yield outcome(compile(lambda x: x.add_(1)), torch.ones(2, requires_grad=True))


@both_ways(traces=1, lazy=1, because="hook")
def test_a_hook_on_a_parameter_runs(compile):
    weight, seen = torch.tensor(UP, requires_grad=True), []

    @compile
    def gather(x):
        weight.grad = None
        (weight * x).sum().backward()

    gather(torch.tensor(UP))
    weight.register_hook(seen.append)
    gather(torch.tensor(DOWN))
    yield seen, weight.grad


@both_ways(traces=0, lazy=2)
def test_a_hook_that_is_added_inside_stays(compile):
    weight = torch.tensor(UP, requires_grad=True)

    @compile
    def hooked(x):
        weight.register_hook(torch.neg)
        return (weight * x).sum()

    for data in (UP, DOWN):
        hooked(torch.tensor(data)).backward()
        yield weight.grad.clone()


def test_options():
    layer = nn.Linear(2, 2)
    layer.compile(fullgraph=True, mode="reduce-overhead")
    assert layer(normal(1, 2)).shape == (1, 2)
    assert layer._compiled_call_impl.trace_count == 1
    assert torch.compile(layer, disable=True) is layer
    with pytest.raises(jt.ConversionError, match="print"):
        torch.compile(fullgraph=True)(lambda x: print(x))(normal(1))
    with pytest.raises(NotImplementedError, match="tvm"):
        torch.compile(layer, backend="tvm")
    with pytest.raises(ValueError, match="fastest"):
        torch.compile(layer, mode="fastest")


@both_ways()
def test_an_argument_may_be_a_view_that_is_not_recorded_yet(compile):
    data, converted = normal(70, 3), compile(lambda row: row.mul_(2).sum())
    for n in range(60, 64):
        yield converted(data[n]), data.clone()


@both_ways()
def test_views_of_one_batch_are_only_read(compile):
    total = torch.zeros(2, 3)
    step = compile(lambda inputs, targets: total.add_(inputs * targets).sum())
    for seed in range(3):
        batch = normal(2, 4, seed=seed)
        yield step(batch[:, :-1], batch[:, 1:])


@both_ways(traces=2)
def test_writes_in_place_at_sizes_that_vary(compile):
    def clipped(x):
        y = x * 2
        y += 1
        y[0] = 3
        return y.clamp_(0)

    converted = compile(clipped)
    for rows in (2, 3, 4, 5):
        yield converted(normal(rows, 2))


@both_ways()
def test_a_branch_chooses_between_views(compile):
    def doubled_in_part(x):
        part = x[:2] if x.sum() > 0 else x[1:]
        whole = x if x[0] > 0 else -x
        part *= 2
        x += 1
        return part.clone(), whole.clone()

    converted = compile(doubled_in_part)
    for each in (UP, DOWN, [1.0, -5.0, 0.0], [-1.0, 5.0, 0.0]):
        x = torch.tensor(each)
        yield converted(x), x


@both_ways(traces=3)
def test_the_strides_of_an_argument_decide_what_is_a_view(compile):
    def written(x):
        x.contiguous().add_(1)
        x.reshape(-1)[1] = 7
        return x.is_contiguous()

    converted, grid = compile(written), normal(3, 3)
    for x in (grid, grid.t(), grid[:, :2]):
        yield converted(x), grid.clone()


@both_ways(traces=2)
def test_a_backward_in_python_reads_what_is_outside(compile):
    class Reversal(torch.autograd.Function):
        strength = 0.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -Reversal.strength * grad

    weight = normal(3).requires_grad_()
    step = compile(lambda x: Reversal.apply(weight * x).sum().backward())
    weight.grad = torch.zeros(3)
    for Reversal.strength in (0.5, 1.0, 2.0):
        step(normal(3, seed=1))
        yield weight.grad.clone()


@both_ways(traces=2)
def test_a_checkpoint_draws_the_same_numbers_again(compile):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        checkpoint(net, x, use_reentrant=False).square().sum().backward()
        optimizer.step()

    converted = compile(step)
    for seed in range(3):
        converted(normal(2, 4, seed=seed))
        yield net[0].weight.detach().clone()


@both_ways(traces=2)
def test_arithmetic_on_a_transposed_result_keeps_its_sizes_dynamic(compile):
    converted = compile(lambda x: nn.functional.relu((x + 1).transpose(0, 1) * 2).contiguous())
    for length in (3, 5, 7, 9):
        yield converted(normal(length, 4))


@both_ways(traces=2)
def test_arithmetic_on_a_transposed_result_keeps_its_order_as_sizes_vary(compile):
    @compile
    def written_through_a_copy(x):
        doubled = (x + 1).transpose(0, 1) * 2
        doubled.contiguous().add_(1)
        return doubled

    for length in (3, 5, 7, 9):
        yield written_through_a_copy(normal(length, 4))


@both_ways()
def test_a_result_requires_grad_on_some_paths(compile):
    weight = torch.tensor(UP, requires_grad=True)
    converted = compile(lambda x: (x * weight if x.sum() > 0 else x * 2).sin())
    for data in (UP, DOWN, MIXED):
        yield converted(torch.tensor(data))


def test_a_checkpoint_of_a_module_that_pytorch_compiled():
    source, compiled = Block(), torch.compile(Block())
    state = {f"_orig_mod.{key}": each for key, each in source.state_dict().items()}
    assert compiled.load_state_dict(state, strict=False) == ([], [])
    assert torch.equal(compiled._orig_mod.project.weight, source.project.weight)
    assert type(compiled._orig_mod) is Block


def test_a_disabled_function_is_not_compiling():
    def asks():
        return torch.compiler.is_compiling(), (lambda: torch.compiler.is_compiling())()

    whole, alone = (torch.compiler.disable(recursive=each)(asks) for each in (True, False))
    answers = torch.compile(lambda: (asks(), whole(), alone()))()
    assert answers == ((True, True), (False, False), (False, True))


@pytest.mark.parametrize("part", [lambda net: net, lambda net: net.forward])
def test_a_trace_keeps_its_mode_and_shares_its_weights(part):
    net, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval(), normal(3, 2)
    traced = torch.jit.trace(part(net), x)
    net[0].bias.data += 1
    wanted = net(x).tolist()
    net.train()
    nn.Sequential(getattr(traced, "__self__", traced)).train()
    assert traced(x).tolist() == wanted != net(x).tolist()


def test_a_traced_function_refuses_another_mode():
    layer, x = nn.Dropout().eval(), normal(3)
    traced = torch.jit.trace(lambda x: layer(x), x)
    assert torch.equal(traced(x), x)
    layer.train()
    with pytest.raises(RuntimeError, match="traced while a Dropout"):
        traced(x)


def test_a_scripted_module_has_a_mode_of_its_own():
    net = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    scripted = torch.jit.script(net).eval()
    assert (net[1].training, scripted[1].training) == (True, False)
    assert scripted[0].weight is net[0].weight


@both_ways()
def test_arithmetic_on_a_transposed_tensor_that_grows_in_a_loop(compile):
    @compile
    def grown(x):
        while x.abs().sum() < 40:
            x = torch.cat([x, (x.t() * 2).sum(1)[None]])
        return x

    for seed in range(3):
        yield grown(normal(2, 3, seed=seed))


@both_ways(traces=0, lazy=3, because="global setting")
def test_the_default_tensor_type_is_set_at_each_call(compile):
    widen = compile(lambda: torch.set_default_tensor_type("torch.DoubleTensor"))
    for _ in range(3):
        try:
            widen()
            dtype = torch.get_default_dtype()
        finally:
            torch.set_default_dtype(torch.float32)
        yield str(dtype)


@both_ways(traces=2)
def test_a_function_whose_result_is_assumed_constant(to_static, tmp_path):
    @torch.compiler.assume_constant_result
    def is_installed(name):
        return (tmp_path / name).exists()

    scaled = to_static(lambda x: x * (2 if is_installed("fast") else 3), fullgraph=True)
    yield scaled(normal(3))
    (tmp_path / "fast").touch()
    yield scaled(normal(3))
    (tmp_path / "fast").unlink()


def custom_op(name, kernel):
    op = torch.library.custom_op(f"test_compile::{name}", kernel, mutates_args=())
    op.register_fake(lambda x, *_, **__: (torch.empty(x.shape[0], 2), torch.empty(())))
    return op


def test_a_replay_calls_a_custom_op_in_python():
    def kernel(x, others, count, *, gain=1.0):
        picked = torch.from_numpy(x.numpy()[:, others[0].tolist()] * gain)
        return picked, x.sum() * count

    op = custom_op("pick", kernel)

    def function(x, columns):
        picked, total = op(x + 1, [columns], len(x), gain=2.0)
        return picked.tanh() + total

    compiled = torch.compile(function, fullgraph=True)
    with torch.no_grad():
        for rows, columns in ((2, [0, 1]), (3, [2, 0]), (5, [1, 1])):
            args = torch.randn(rows, 3), torch.tensor(columns)
            torch.testing.assert_close(compiled(*args), function(*args))
        assert (compiled.trace_count, compiled.fallback_count) == (2, 0), compiled.explain()
        assert "torch.ops.test_compile.pick(" in compiled.code
        with pytest.raises(IndexError):
            compiled(torch.randn(4, 3), torch.tensor([0, 7]))


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("draws", lambda x: (x + torch.rand(2), x.sum())), ("lies", lambda x: (x[:1] + 1, x.sum()))],
)
def test_a_custom_op_that_a_replay_cannot_call(name, kernel):
    op, x = custom_op(name, kernel), torch.ones(3, 2)

    def function(x):
        return op(x + torch.rand(2))[0] + torch.rand(2)

    with torch.no_grad():
        results = [(torch.manual_seed(0), f(x))[1] for f in (function, torch.compile(function))]
    torch.testing.assert_close(*results)
