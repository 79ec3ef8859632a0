"""Who is measured. A framework is imported only when one of its contenders is built."""

from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

from benchmarks import data


class Contender(NamedTuple):
    title: str
    side: str
    """The package that has its models and tasks."""
    options: dict
    """For that side's `Tasks`."""
    runs: str = "model"
    """The field of a workload that gives its model."""


CONTENDERS = {
    "jitloom": Contender("jitloom", "in_jitloom", {}),
    "static": Contender("to_static", "in_jitloom", {"static": True}),
    "baseline": Contender("jitloom's built-in", "in_jitloom", {}, runs="baseline"),
    "eager": Contender("PyTorch eager", "in_torch", {}),
    "channels-last": Contender("PyTorch channels-last", "in_torch", {"channels_last": True}),
    "shortcut": Contender("PyTorch's shortcut", "in_torch", {}, runs="shortcut"),
    "compile": Contender("torch.compile", "in_torch", {"channels_last": True, "engine": "compile"}),
    "onnx": Contender("ONNX Runtime", "in_torch", {"engine": "onnx"}),
}
EAGER = ("eager", "channels-last", "shortcut")
"""The best of these stands for PyTorch eager."""
PYTORCH = (*EAGER, "compile")
CHOICES = ("jitloom", "static", "eager", "compile", "onnx")
"""The others come along with "jitloom" and "eager", where a workload has a use for them."""


def entrants(workload, chosen):
    names = {name for name in chosen if name not in workload.without}
    if workload.task != "inference":
        names.discard("onnx")
    if "jitloom" in names and workload.baseline:
        names.add("baseline")
    if "eager" in names and workload.has_images:
        names.add("channels-last")
    if "eager" in names and workload.shortcut:
        names.add("shortcut")
    return [name for name in CONTENDERS if name in names]


def make_tasks(workload, contender, device):
    _, side, options, runs = CONTENDERS[contender]
    workload = replace(workload, model=getattr(workload, runs))
    return import_module(f"benchmarks.{side}.tasks").Tasks(workload, device, **options)


def step_of(tasks):
    model, inputs = tasks.model(), map(tasks.tensor, data.inputs(tasks.workload))
    return getattr(tasks, tasks.workload.task)(model, *inputs)


def make_step(workload, contender="jitloom", device="cpu"):
    """A function of no arguments that does the work once and returns the result, computed."""
    return step_of(make_tasks(workload, contender, device))
