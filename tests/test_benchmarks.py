"""The benchmark's two sides agree, and its figures lead to the right verdicts. Nothing is timed."""

import sys
from pathlib import Path

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

import jitloom as jt

sys.path.append(str(Path(__file__).parents[1]))

from benchmarks import programs, report, tables, workloads
from benchmarks.contenders import entrants, make_step, make_tasks, step_of
from benchmarks.match import Match, Rules, check_agreement
from benchmarks.research.kits import CONTENDERS
from benchmarks.research.programs import PROGRAMS, Stepper
from benchmarks.results import Results
from benchmarks.targets import targets
from benchmarks.workload import Size

TRANSFORMER = Size(vocabulary=11, length=5, width=8, heads=2, layers=2)
TINY = {
    "ResNet-18": workloads.convnet_inference("resnet18", 1, side=32),
    "ResNet-50": workloads.convnet_inference("resnet50", 1, side=32),
    "MobileNetV2": workloads.convnet_inference("mobilenet_v2", 1, side=32),
    "GPT": workloads.gpt_training(TRANSFORMER, 2),
    "GPT-2": workloads.gpt2_decoding(TRANSFORMER, prompt=2),
    "ViT": workloads.vit_inference(TRANSFORMER, patch=2),
    "LSTM": workloads.lstm_training(2, 3, width=4, vocabulary=5),
    "GPT program": programs.char_gpt(TRANSFORMER, 2),
    "LSTM program": programs.lstm_language_model(5, 4, 2, steps=3, batch=2),
    "MLP": workloads.mlp_training(3, 4),
    "chamfer": workloads.chamfer(2, 5),
    "matmul": workloads.matmul(3, 5, 7),
    "abs(x - w)": workloads.distance_convolution(2, 3, 4, 5),
    "by hand": workloads.hand_written_convolution(2, 3, 4),
    **{name: workloads.rowwise(name, 3, 5, reads=2) for name in ("gated_norm_softmax", "ten_ops")},
    **{
        name: workloads.rowwise(name, 3, 5)
        for name in ("softmax_rows", "layer_norm_gelu", "squares_of_rows", "squares_of_columns")
    },
}


def first_results(workload, contender):
    tasks = make_tasks(workload, contender, "reference" if contender == "jitloom" else "cpu")
    step, count = step_of(tasks), 1 if workload.task == "inference" else workload.first_steps
    return [tasks.read(step()).reshape(-1) for _ in range(count)]


@pytest.mark.parametrize("name", [name for name in TINY if name != "ResNet-50"])  # slow in NumPy
def test_the_contenders_agree(name):
    workload = TINY[name]
    expected = first_results(workload, "eager")
    for contender in set(entrants(workload, ["jitloom", "eager"])) - {"eager", "baseline"}:
        with jt.flag_scope(device="reference"):
            check_agreement(first_results(workload, contender), expected, workload.tolerance)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_research_program_gives_pytorchs_result_in_both_front_ends(name):
    expected, *ours = (Stepper(name, each).step() for each in CONTENDERS)
    assert ours == pytest.approx([expected] * 2, rel=1e-3)


@pytest.mark.parametrize("wrong", [[1.0, 2.01], [1.0, np.nan], [1.0]])
def test_a_wrong_result_is_noticed(wrong):
    right = np.array([1.0, 2.0])
    with pytest.raises(AssertionError, match="result 2"):
        check_agreement([right, np.array(wrong)], [right, right], 1e-4)


@pytest.mark.parametrize("name", ["ResNet-18", "ResNet-50", "MobileNetV2", "GPT", "matmul"])
def test_the_work_is_counted_as_pytorch_counts_it(name):
    workload, step = TINY[name], make_step(TINY[name], "eager")
    with FlopCounterMode(display=False) as counter:
        step()
    classifier = counter.get_flop_counts()["Global"] if workload.has_images else {}
    left_out = sum(count for op, count in classifier.items() if "addmm" in str(op))
    assert 2 * workload.multiply_adds == pytest.approx(counter.get_total_flops() - left_out, 1e-3)


def test_a_match_gives_every_figure(tmp_path):
    parts = frozenset({"speed", "start", "memory"})
    row = Match("Small function", Rules(("jitloom",), parts, "cpu", 2, tmp_path)).play()
    figures = row["jitloom"]
    assert {"cold", "settled", "warm", "bytes", "seconds"} <= set(figures)
    assert (len(figures["seconds"]), figures["late_compiles"]) == (2, 0)


def timed(*seconds, match=0):
    return {"seconds": seconds, "peaks": [], "match": match}


def test_verdicts_follow_the_fastest_peer_through_merged_runs():
    name, results = "ResNet-18 inference", Results({"bandwidth": 1})

    def verdict(measure):
        (target,) = (each for each in targets(results) if each.measure == f"{name} {measure}")
        return target.figure, target.verdict

    results.merge(name, {"jitloom": timed(2), "eager": timed(8), "channels-last": timed(4)})
    assert verdict("against the faster PyTorch") == (2, "met")
    assert verdict("against ONNX Runtime")[1] == "not measured"
    assert "†" not in tables.SECTIONS["speed"](results)

    results.merge(name, {"compile": timed(1, match=1), "onnx": {"error": "it differs"}})
    assert verdict("against the faster PyTorch") == (0.5, "**missed**")
    page = (
        "a\n<!-- benchmark: speed -->\nold\n<!-- end -->\n<!-- benchmark: errors -->\n<!-- end -->"
    )
    page = report.filled(page, results)
    assert all(text in page for text in ("a\n", f"{name} †", "4,000 ms", "it differs"))
    assert "old" not in page
