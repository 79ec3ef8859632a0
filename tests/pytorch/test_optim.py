"""Optimisers, schedules and mixed precision beside PyTorch's, and their state dicts across."""

import copy
import warnings

import pytest
from differential import agree, assert_same, real_torch, seen
from module_twins import filled, normal

import jitloom as jt
import jitloom.torch as ours

X = normal(8, 3)
OPTIMISERS = [
    "SGD(p, 0.1)",
    "SGD(p, 0.1, 0.9, 0.3, 0.01)",
    "SGD(p, 0.1, 0.9, nesterov=True, maximize=True)",
    "Adam(p, 0.1, (0.8, 0.9), 1e-3, 0.1, amsgrad=True)",
    "Adam(p, tensor(0.1), maximize=True)",
    "AdamW(p, 0.1)",
    "Adamax(p, 0.1, weight_decay=0.1)",
    "NAdam(p, 0.1, weight_decay=0.1)",
    "RAdam(p, 0.1, (0.9, 0.9), weight_decay=0.1, decoupled_weight_decay=True)",
    "RMSprop(p)",
    "RMSprop(p, weight_decay=0.1, momentum=0.5, centered=True)",
    "Adagrad(p, 0.1, 0.1, 0.1, 0.5)",
    "Adadelta(p, weight_decay=0.1)",
    "ASGD(p, 0.1, 0.1, t0=2, weight_decay=0.1)",
    "Rprop(p)",
]


def made(torch, source, **names):
    scope = vars(torch.optim) | vars(torch.optim.lr_scheduler) | {"tensor": torch.tensor}
    return eval(source, scope | {"SWALR": torch.optim.swa_utils.SWALR} | names)


def model_and_optimiser(torch, source):
    nn = torch.nn
    model = filled(torch, nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    groups = [
        {"params": model[0].named_parameters()},
        {"params": model[2].named_parameters(), "lr": 0.02},
    ]
    return model, made(torch, source, p=groups)


def train(torch, model, optimiser, steps):
    for step in steps:
        optimiser.zero_grad()
        (model(torch.tensor(X)) - 1).square().mean().backward()
        if step in (0, 3):  # it falls behind the others' count
            model[0].bias.grad = None
        optimiser.step()
    saved = optimiser.state_dict()
    state = {
        number: dict(sorted(saved["state"][number].items())) for number in sorted(saved["state"])
    }
    return model.state_dict(), state, [dict(sorted(each.items())) for each in saved["param_groups"]]


@pytest.mark.parametrize("source", OPTIMISERS)
def test_optimisers(source, on_reference):
    agree(lambda torch: train(torch, *model_and_optimiser(torch, source), range(9)), tolerance=1e-4)


@pytest.mark.parametrize("source", ["AdamW(p, 0.1)", "NAdam(p, 0.1)"])
def test_compiled_optimisers(source, device):
    agree(
        lambda torch: train(torch, *model_and_optimiser(torch, source), range(4, 7)), tolerance=1e-4
    )


def descended(optimiser, parameter, before_step=lambda: None):
    for _ in range(3):
        optimiser.zero_grad()
        (parameter.abs() ** 3).sum().backward()
        before_step()
        optimiser.step()
    return parameter


@pytest.mark.parametrize("source", ["Adam(p, 0.1)", "Adagrad(p, 0.1, 0, 0, 0.5)", "Rprop(p)"])
def test_complex_parameters_are_clipped_and_updated_in_both_parts(source, on_reference):
    def run(torch):
        z = torch.tensor(X[:4] + 1j * X[4:], requires_grad=True)
        return descended(
            made(torch, source, p=[z]), z, lambda: torch.nn.utils.clip_grad_norm_(z, 2)
        )

    agree(run)


def test_a_momentum_of_none_is_one_that_has_not_started(on_reference):
    def run(torch):
        x = torch.tensor(X, requires_grad=True)
        optimiser = torch.optim.SGD([x], 0.1, 0.9, dampening=0.5)
        optimiser.state[x]["momentum_buffer"] = None
        return descended(optimiser, x)

    agree(run)


def test_the_step_of_a_mixin_runs_the_hooks_once(on_reference):
    class Mixin:
        def step(self):
            calls.append("step")
            super().step()

    x, calls = ours.tensor(X, requires_grad=True), []
    optimiser = type("Mixed", (Mixin, ours.optim.SGD), {})([x])
    optimiser.register_step_pre_hook(lambda *_: calls.append("hook"))
    descended(optimiser, x)
    assert calls == ["hook", "step"] * 3


def test_a_repeated_parameter_warns():
    with pytest.warns(UserWarning, match="more than once"):
        ours.optim.SGD([ours.ones(1)] * 2)


def carried(state, source, target):
    if isinstance(state, source.Tensor):
        return target.tensor(state.numpy())
    if type(state) is dict or hasattr(state, "_metadata"):
        return {key: carried(value, source, target) for key, value in state.items()}
    return [carried(x, source, target) for x in state] if type(state) is list else copy.copy(state)


@pytest.mark.parametrize("source", OPTIMISERS[1::2])
@pytest.mark.parametrize("first", [ours, real_torch], ids=["from_ours", "from_pytorch"])
def test_training_resumes_in_the_other_library(source, first, on_reference):
    second = ours if first is real_torch else real_torch
    before, after = model_and_optimiser(first, source), model_and_optimiser(second, source)
    train(first, *before, range(3))
    for old, new in zip(before, after, strict=True):
        new.load_state_dict(carried(old.state_dict(), first, second))
    results = [
        seen(t, train(t, *pair, range(3, 6))) for t, pair in ((first, before), (second, after))
    ]
    assert_same(*results, 1e-4)


def test_a_step_is_one_flush_and_soon_needs_no_plan(on_reference):
    model, optimiser = model_and_optimiser(ours, "AdamW(p, 0.1)")
    schedule, x = ours.optim.lr_scheduler.CosineAnnealingLR(optimiser, 10), ours.tensor(X)
    for _ in range(4):
        before = jt.stats()
        optimiser.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        ours.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
        schedule.step()
        loss.item()
    used = jt.stats() - before
    assert (used.flushes, used.plans, used.traces) == (1, 0, 0)


def test_a_bad_label_leaves_the_weights_and_the_count(on_reference):
    layer = ours.nn.Linear(3, 2)
    optimiser, before = ours.optim.Adam(layer.parameters()), layer.weight.tolist()
    ours.nn.functional.cross_entropy(layer(ours.ones(1, 3)), ours.tensor([1]) + 1).backward()
    with pytest.raises(IndexError):
        optimiser.step()
    assert layer.weight.tolist() == before
    assert not optimiser.state


def test_a_programs_own_optimiser_and_hooks(on_reference):
    def run(torch):
        class Lion(torch.optim.Optimizer):
            def __init__(self, params):
                super().__init__(params, {"lr": 0.1})

            @torch.no_grad()
            def step(self, closure=None):
                for group in self.param_groups:
                    for p in (p for p in group["params"] if p.grad is not None):
                        average = self.state[p].setdefault("average", torch.zeros_like(p))
                        p.add_(average.mul_(0.9).add_(p.grad, alpha=0.1).sign(), alpha=-group["lr"])

        class Halved(torch.optim.SGD):
            def step(self):
                super().step()
                self.param_groups[0]["params"][0].data.mul_(0.5)

        results = []
        for kind in Lion, Halved:
            model = filled(torch, torch.nn.Sequential(torch.nn.Linear(3, 1)))
            optimiser = kind(model.parameters())
            if kind is Lion:
                optimiser.register_step_pre_hook(lambda *_: results.append("before"))
                optimiser.register_step_post_hook(lambda *_: results.append("after"))
            results.append(train(torch, model, optimiser, range(3)))
            results.append(repr(copy.deepcopy(optimiser)))
        return results

    agree(run)


def test_operations_on_lists(on_reference):
    def run(torch):
        a, b = (list(torch.tensor(x).clone().split(5)) for x in (X, X * X))
        torch._foreach_mul_(a, [2, 3])
        torch._foreach_addcdiv_(a, a, torch._foreach_add(b, 1), value=0.5)
        torch._foreach_lerp_(b, a, 0.25)
        torch._foreach_maximum_(a, b)
        return a, b, torch._foreach_norm(a), torch._foreach_sub(a, b, alpha=2)

    agree(run)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs(search, on_reference):
    def run(torch):
        x, losses = torch.tensor([-1.2, 1.0, 0.3], dtype=torch.float64, requires_grad=True), []
        optimiser = torch.optim.LBFGS(
            [x], 1 if search else torch.tensor(0.25), 8, history_size=4, line_search_fn=search
        )

        def closure():
            optimiser.zero_grad()
            loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
            loss.backward()
            losses.append(loss.item())
            return loss

        for _ in range(3):
            losses.append(optimiser.step(closure))
            optimiser.load_state_dict(optimiser.state_dict())
        return x, losses

    agree(run, tolerance=1e-6)


SCHEDULES = [
    "StepLR(o, 3, 0.5)",
    "MultiStepLR(o, [0, 2, 2, 7])",
    "ExponentialLR(o, 0.9)",
    "ConstantLR(o)",
    "LinearLR(o, 0.1, 0.8, 7)",
    "PolynomialLR(o, 8, 2)",
    "CosineAnnealingLR(o, 5, 0.001)",
    "LambdaLR(o, lambda e: 1 / (e + 1))",
    "MultiplicativeLR(o, [lambda e: 0.9, lambda e: 0.8])",
    "CosineAnnealingWarmRestarts(o, 2, 2, 0.001)",
    "CyclicLR(o, 0.01, [0.1, 0.2], 2, 3, 'triangular2')",
    "CyclicLR(o, 0.01, 0.1, 3, mode='exp_range', gamma=0.9)",
    "OneCycleLR(o, 0.5, 14)",
    "OneCycleLR(o, [0.5, 1], None, 2, 7, 0.25, 'linear', three_phase=True)",
    "SWALR(o, 0.05, 6)",
    "SequentialLR(o, [LinearLR(o, 0.1), CosineAnnealingLR(o, 6), StepLR(o, 2)], [3, 8])",
    "SequentialLR(o, [LinearLR(o), ExponentialLR(o, 0.5), StepLR(o, 2)], [0, 5])",
    "ChainedScheduler([ConstantLR(o), ExponentialLR(o, 0.9)])",
    "ReduceLROnPlateau(o, patience=1, cooldown=1, min_lr=[0, 0.001])",
    "ReduceLROnPlateau(o, 'max', 0.5, 0, 0.5, 'abs')",
]


def scheduled(torch, source, optimiser="Adam(p, 0.1)"):
    optimiser = model_and_optimiser(torch, optimiser)[1]
    return optimiser, made(torch, source, o=optimiser)


def rates(optimiser, schedule, steps):
    found = []
    for step in steps:
        with warnings.catch_warnings(action="ignore"):  # PyTorch misses the optimiser's steps
            schedule.step(*[abs(step - 3.0)] * hasattr(schedule, "patience"))
        groups = [
            (float(g["lr"]), g.get("betas"), g.get("momentum")) for g in optimiser.param_groups
        ]
        found.append((groups, [*map(float, schedule.get_last_lr())]))
    return found


@pytest.mark.parametrize("source", SCHEDULES)
def test_schedules_and_resuming_them_in_the_other_library(source, on_reference):
    agree(lambda torch: rates(*scheduled(torch, source, "SGD(p, 0.1)"), range(13)), tolerance=1e-9)
    for first, second in (ours, real_torch), (real_torch, ours):
        before, after = scheduled(first, source), scheduled(second, source)
        rates(*before, range(5))
        for old, new in zip(before, after, strict=True):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
        assert_same(rates(*before, range(5, 13)), rates(*after, range(5, 13)), 1e-9)


@pytest.mark.parametrize("source", [*SCHEDULES[:7], SCHEDULES[9]])
def test_schedules_jump_to_an_epoch_and_start_at_one(source, on_reference):
    def run(torch):
        optimiser, schedule = scheduled(torch, source)
        schedule.step(6)
        jumped = [*map(float, schedule.get_last_lr())]
        resumed = made(torch, f"{source[:-1]}, last_epoch=3)", o=optimiser)
        return jumped, rates(optimiser, resumed, range(4))

    agree(run, tolerance=1e-9)


@pytest.mark.parametrize(
    "source",
    [
        "SGD([])",
        "SGD(w)",
        "SGD([w * 2])",
        "SGD([3])",
        "SGD([w], -1)",
        "SGD([w], nesterov=True)",
        "Adam([w], betas=(1.0, 0.9))",
        "Adam([{'params': w}, {'params': w}])",
        "StepLR(3, 1)",
        "SGD([{'params': {w}}])",
        "StepLR(SGD([w]), 1, last_epoch=2)",
        "OneCycleLR(SGD([w]), 1)",
        "SGD([w]).load_state_dict(o.state_dict())",
        "LambdaLR(o, [abs])",
        "ReduceLROnPlateau(o, 'up')",
        "SequentialLR(o, [StepLR(o, 1)], [2])",
        "OneCycleLR(Adagrad([w]), 1, 5)",
        "Adagrad([w], initial_accumulator_value=-1)",
        "SWALR(o, 0.1, -1)",
        "Muon([w])",
    ],
)
def test_bad_settings(source, on_reference):
    def run(torch):
        optimiser = model_and_optimiser(torch, "SGD(p)")[1]
        made(torch, source, w=torch.ones(1, requires_grad=True), o=optimiser)

    agree(run, raises=True)


def test_a_rate_rises_again_from_a_factor_of_zero():
    found = rates(*scheduled(ours, "ConstantLR(o, 0, 2)"), range(3))
    assert [last for _, last in found] == [[0, 0], [0.1, 0.02], [0.1, 0.02]]


def test_a_differentiable_step_is_refused():
    with pytest.raises(NotImplementedError, match="differentiable=True in Adam"):
        ours.optim.Adam([ours.ones(1)], differentiable=True)


@pytest.mark.parametrize("is_exponential", [False, True])
def test_averaged_models(is_exponential, on_reference):
    def run(torch):
        swa, nn = torch.optim.swa_utils, torch.nn
        model = filled(torch, nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
        average = swa.AveragedModel(
            model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.7) if is_exponential else None
        )
        for _ in range(3):
            model[0].weight.data.mul_(2)
            average.update_parameters(model)
        swa.update_bn(torch.tensor(X).split(4), average)
        return average.state_dict()

    agree(run)


def test_update_bn_passes_on_a_batch_of_any_kind(on_reference):
    def run(torch):
        norm = torch.nn.BatchNorm1d(3)
        norm.register_forward_pre_hook(lambda _, args: args[0]["x"])
        torch.optim.swa_utils.update_bn([{"x": torch.tensor(X)}], norm)
        return norm.state_dict(), norm.momentum

    agree(run)


def test_autocast_narrows_products_and_keeps_gradients_wide(on_reference):
    def run(torch):
        layer, x = filled(torch, torch.nn.Linear(3, 2)), torch.tensor(X)
        with torch.autocast("cpu"):
            narrow, is_on = layer(layer(x) @ layer.weight), torch.is_autocast_enabled("cpu")
            loss = torch.nn.functional.mse_loss(narrow, x[:, :2])
            with torch.amp.autocast("cpu", enabled=False):
                wide = layer(x)
        loss.backward()
        halved = torch.autocast("cpu", torch.float16)(layer)(x)
        return narrow, is_on, loss, wide, halved, layer(x), layer.weight.grad

    agree(run, tolerance=3e-2)


def test_a_scaler_skips_overflows_and_grows_back(on_reference):
    def run(torch):
        model, optimiser = model_and_optimiser(torch, "SGD(p, 0.1)")
        scaler, log = torch.amp.GradScaler("cpu", 8.0, growth_interval=2), []
        for step in range(6):
            optimiser.zero_grad()
            scaler.scale(model(torch.tensor(X)).square().mean() / (step != 1)).backward()
            if step % 2:
                scaler.unscale_(optimiser)
            scaler.step(optimiser)
            scaler.update()
            scaler.load_state_dict(scaler.state_dict())
            log.append(scaler.state_dict())
        return log, model.state_dict()

    agree(run)


def test_a_whole_step_compiles_to_the_same_training(on_reference):
    def losses(compiled):
        nn = ours.nn
        model = filled(ours, nn.ModuleList([nn.GRU(3, 2), nn.BatchNorm1d(2), nn.MSELoss()]))
        optimiser = ours.optim.AdamW(model.parameters(), 0.1)
        schedule, found = ours.optim.lr_scheduler.StepLR(optimiser, 1, 0.5), []

        @compiled
        def step(x):
            optimiser.zero_grad()
            loss = model[2](model[1](model[0](x)[0]), x[:, 1:])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimiser.step()
            return loss.detach()

        for _ in range(4):
            found.append(step(ours.tensor(X[:3])).item())
            schedule.step()
        return found

    assert losses(ours.compile(fullgraph=True)) == pytest.approx(losses(lambda step: step), 1e-5)


def test_a_compiled_step_of_attention_and_muon_takes_any_length(on_reference):
    def losses(compiled):
        layer = filled(ours, ours.nn.MultiheadAttention(4, 2, bias=False, add_zero_attn=True))
        optimiser = ours.optim.Muon(layer.parameters(), 0.1)

        @compiled
        def step(x):
            optimiser.zero_grad()
            loss = layer(x, x, x, x[..., 0].T > 1)[0].square().mean()
            loss.backward()
            optimiser.step()
            return loss.detach()

        return [step(ours.tensor(normal(length, 3, 4))).item() for length in (5, 5, 6, 7)]

    assert losses(ours.compile(fullgraph=True)) == pytest.approx(losses(lambda step: step), 1e-5)
