import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import jitloom as jt
from jitloom import lr_scheduler, optim

METRICS = [5, 4, 4, 4.1, 4, 3, 3, 3, 3, 3, 3, 3, 3, 3]
SCHEDULES = [
    # Name, settings, and how many calls it runs behind PyTorch's.
    ("CosineAnnealingLR", {"T_max": 5, "eta_min": 0.01}, 1),
    ("ExponentialLR", {"gamma": 0.8}, 1),
    ("MultiStepLR", {"milestones": [2, 5, 5], "gamma": 0.5}, 1),
    ("StepLR", {"step_size": 3}, 0),
    ("StepLR", {"step_size": 1}, 1),
    ("LambdaLR", {"lr_lambda": [lambda n: 1 / (n + 2), lambda n: n, lambda n: 1]}, 0),
    ("ReduceLROnPlateau", {"patience": 1, "cooldown": 1, "factor": 0.5}, 0),
    ("ReduceLROnPlateau", {"patience": 0, "mode": "max", "min_lr": [0.02, 0, 1e-3]}, 0),
]


def sgd(module=optim, new=jt.ones):
    groups = [{"params": [new(1)]}, {"params": [new(1)], "lr": 0.5}, {"params": [new(1)]}]
    return module.SGD(groups, lr=0.1)


def rates(schedule, metrics):
    seen = []
    for metric in metrics:
        schedule.step(*[metric] * ("Plateau" in type(schedule).__name__))
        seen.append(list(schedule.get_last_lr()))
    return seen


@pytest.mark.parametrize(("name", "settings", "lag"), SCHEDULES)
def test_rates_match_pytorch(name, settings, lag):
    oracle = getattr(torch.optim.lr_scheduler, name)(sgd(torch.optim, torch.ones), **settings)
    oracle.optimizer.step()
    wanted = [[0.1, 0.5, 0.1]] * lag + rates(oracle, METRICS[: len(METRICS) - lag])
    assert_allclose(rates(getattr(lr_scheduler, name)(sgd(), **settings), METRICS), wanted)


@pytest.mark.parametrize(("name", "settings", "lag"), SCHEDULES)
def test_resuming_gives_the_same_rates(name, settings, lag):
    first, second = (getattr(lr_scheduler, name)(sgd(), **settings) for _ in range(2))
    rates(first, METRICS[:4])
    state, reached = first.state_dict(), first.get_last_lr()
    rest = rates(first, METRICS[4:])
    second.load_state_dict(json.loads(json.dumps(state)))
    assert second.get_last_lr() == reached
    assert rates(second, METRICS[4:]) == rest


def test_an_exponential_schedule_can_start_at_a_later_epoch():
    seen = rates(lr_scheduler.ExponentialLR(sgd(), 0.5, last_epoch=2), METRICS[:2])
    assert_allclose([each[0] for each in seen], [0.1 / 8, 0.1 / 16])


def test_a_programs_own_schedule_sets_the_rate_of_the_step(device):
    class WarmUp(optim.LRScheduler):
        def get_lr(self):
            return [rate * (self.last_epoch + 1) / 4 for rate in self.base_lrs]

    p = jt.zeros(2)
    optimizer = optim.SGD([p], 1.0)
    schedule = WarmUp(optimizer)
    for _ in range(3):
        optimizer.step(p * 1)
        schedule.step()
    assert_allclose(p.numpy(), [-1.5, -1.5])
    schedule.step(7)
    assert schedule.get_last_lr() == [2]


def test_a_plateau_reads_vars_and_arrays_and_reports(capsys):
    schedule = lr_scheduler.ReduceLROnPlateau(optim.SGD([jt.ones(1)], 1), patience=0, verbose=True)
    for metric in (jt.array(-1.0), np.array([-1.0])):
        schedule.step(metric)
    assert schedule.optimizer.lr == 0.1
    assert "1.0000e-01" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lr_scheduler.StepLR(sgd(), 0), "step_size"),
        (lambda: lr_scheduler.StepLR([], 1), "takes an Optimizer"),
        (lambda: lr_scheduler.CosineAnnealingLR(sgd(), 0), "T_max"),
        (lambda: lr_scheduler.ReduceLROnPlateau(sgd(), "least"), "mode"),
        (lambda: lr_scheduler.ReduceLROnPlateau(sgd(), factor=1), "factor"),
        (lambda: optim.LambdaLR(sgd(), [abs]), "3 groups"),
        (lambda: optim.LambdaLR(sgd(), abs, last_epoch=3), "initial_lr"),
        (lambda: lr_scheduler.StepLR(sgd(), 1).load_state_dict(sgd().state_dict()), "expects"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_negative_metric_that_stands_still_is_on_a_plateau():
    schedule = lr_scheduler.ReduceLROnPlateau(optim.SGD([jt.ones(1)], 1), factor=0.5, patience=0)
    for _ in range(3):
        schedule.step(-1.0)
    assert schedule.get_last_lr() == [0.25]
