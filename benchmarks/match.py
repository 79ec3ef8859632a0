"""Measure one workload. Contenders take turns in short bursts, so that drift treats them alike."""

import re
import shutil
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import machine
from benchmarks.contenders import entrants
from benchmarks.process import WorkerProcess
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Rules:
    contenders: tuple[str, ...]
    parts: frozenset[str]
    device: str
    rounds: int
    caches: Path


def check_agreement(results, expected, tolerance):
    """In training, the steps after the first also check the gradients and the update."""
    for step, (ours, theirs) in enumerate(zip(results, expected, strict=True), 1):
        if ours.shape != theirs.shape:
            raise AssertionError(f"result {step} has {ours.size} elements, not {theirs.size}")
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        if not error <= tolerance:
            raise AssertionError(f"result {step} differs by {error:.2g} of its size")


class Match:
    workloads, worker, entrants = WORKLOADS, Worker, staticmethod(entrants)
    oracles = ("eager", "compile", "onnx", "jitloom", "static")
    """Results are compared with those of the first of these that ran."""

    def __init__(self, name, rules):
        self.name, self.workload, self.rules = name, self.workloads[name], rules
        self.figures = {each: {} for each in self.entrants(self.workload, rules.contenders)}
        self._processes, self._results, self._cleanup = {}, {}, ExitStack()

    def play(self):
        """Each contender's figures, or its error."""
        with self._cleanup:
            with ThreadPoolExecutor(1 if "start" in self.rules.parts else None) as together:
                list(together.map(self._enter, self.figures))
            self._compare()
            if "speed" in self.rules.parts:
                self._take_turns()
            if "memory" in self.rules.parts:
                for contender in self._standing():
                    self._note(contender, "bytes", Worker.memory)
        return self.figures

    def _standing(self):
        return [each for each, figures in self.figures.items() if "error" not in figures]

    @contextmanager
    def _may_fail(self, contender):
        """One contender's failure does not cost the others' figures."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.figures[contender] = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}

    def _note(self, contender, figure, method):
        with self._may_fail(contender):
            self.figures[contender][figure] = self._processes[contender].call(method)

    def _launch(self, contender, environment, steps):
        process = self._cleanup.enter_context(closing(WorkerProcess()))
        process.create(environment, self.worker, self.name, contender, self.rules.device)
        return process, *process.call(Worker.first_steps, steps)

    def _enter(self, contender):
        """The process that gives the cold start goes on to be timed, so it compiles only once."""
        cache = self.rules.caches / re.sub(r"\W+", "-", f"{self.name} {contender}")
        environment = dict.fromkeys(("JITLOOM_CACHE", "TORCHINDUCTOR_CACHE_DIR"), str(cache))
        if is_cold := "start" in self.rules.parts:
            # torch.compile's precompiled headers lie elsewhere and stay, which is in its favour.
            shutil.rmtree(cache, ignore_errors=True)
        with self._may_fail(contender):
            process, results, seconds = self._launch(
                contender, environment, self.workload.first_steps
            )
            self._processes[contender], self._results[contender] = process, results
            if is_cold:
                self.figures[contender] |= {"cold": seconds[0], "settled": seconds[-1]}
            if is_cold and contender == "jitloom":
                *_, (self.figures[contender]["warm"],) = self._launch(contender, environment, 1)

    def _compare(self):
        standing = self._standing()
        oracle = next((each for each in self.oracles if each in standing), None)
        for contender in standing:
            if oracle and contender not in (oracle, "baseline"):  # which may be other maths
                with self._may_fail(contender):
                    results, expected = self._results[contender], self._results[oracle]
                    check_agreement(results, expected, self.workload.tolerance)

    def peaks(self):
        """The machine's peak drifts too, so it takes a turn like the contenders."""
        is_wanted = self.rules.device == "cpu" and self.workload.multiply_adds
        return [machine.multiply_add_peak()] if is_wanted else []

    def _take_turns(self):
        times, peaks = {each: [] for each in self.figures}, []
        for _ in range(self.rules.rounds):
            peaks += self.peaks()
            for contender in self._standing():
                with self._may_fail(contender):
                    times[contender].append(self._processes[contender].call(Worker.burst))
        match = time.time()
        for contender in self._standing():
            self.figures[contender] |= {"seconds": times[contender], "peaks": peaks, "match": match}
            self._note(contender, "late_compiles", Worker.late_compiles)
