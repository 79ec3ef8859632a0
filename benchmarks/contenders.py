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


CONTENDERS = {
    "jitloom": Contender("jitloom", "in_jitloom", {}),
    "static": Contender("to_static", "in_jitloom", {"static": True}),
    "baseline": Contender("jitloom's built-in", "in_jitloom", {}),
    "eager": Contender("PyTorch eager", "in_torch", {}),
    "channels-last": Contender("PyTorch channels-last", "in_torch", {"channels_last": True}),
    "compile": Contender("torch.compile", "in_torch", {"channels_last": True, "engine": "compile"}),
    "onnx": Contender("ONNX Runtime", "in_torch", {"engine": "onnx"}),
}
CHOICES = ("jitloom", "static", "eager", "compile", "onnx")
"""The other two come along with "jitloom" and "eager", where a workload has a use for them."""


def entrants(workload, chosen):
    names = {name for name in chosen if name not in workload.without}
    if workload.task != "inference":
        names.discard("onnx")
    if "jitloom" in names and workload.baseline:
        names.add("baseline")
    if "eager" in names and workload.has_images:
        names.add("channels-last")
    return [name for name in CONTENDERS if name in names]


def make_tasks(workload, contender, device):
    _, side, options = CONTENDERS[contender]
    return import_module(f"benchmarks.{side}.tasks").Tasks(workload, device, **options)


def make_step(workload, contender="jitloom", device="cpu"):
    """A function of no arguments that does the work once and returns the result, computed."""
    if contender == "baseline":
        workload = replace(workload, model=workload.baseline)
    tasks = make_tasks(workload, contender, device)
    return getattr(tasks, workload.task)(tasks.model(), *map(tasks.tensor, data.inputs(workload)))
