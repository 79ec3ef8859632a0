"""Real jobs under `mpiexec`. Each program checks much, since a launch is dear."""

import re

import pytest
from emulated_gpu import new_gpu
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from jitloom._engine.backends import gpu_count


@pytest.mark.parametrize(("ranks", "device"), [(3, "reference"), (2, "cpu"), (2, "emulated")])
def test_collectives_agree_with_numpy_in_any_order_of_reading(launch, ranks, device):
    if device == "emulated":
        new_gpu()
    assert f"ranks that took part: {ranks}" in launch(ranks, "collectives.py", device)


def test_collectives_between_hosts(launch):
    """MPICH takes the ranks for those of two hosts, so a thread moves the data."""
    output = launch(2, "collectives.py", "reference", MPIR_CVAR_NUM_CLIQUES="2")
    assert "ranks that took part: 2" in output


def test_steps_with_collectives_are_replayed_as_graphs(launch):
    new_gpu()
    assert "replayed" in launch(2, "graphs.py")


@pytest.mark.gpu
def test_nccl_on_real_gpus(launch):
    ranks = min(gpu_count(), 2)
    if not ranks:
        pytest.skip("No GPU can be used.")
    assert f"ranks that took part: {ranks}" in launch(ranks, "collectives.py", "cuda")


@pytest.fixture(scope="module")
def lone_weights(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    launch(None, "train.py", folder, "reference", "lazy")
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("ranks", "device", "mode"),
    [
        (2, "cpu", "peeking"),
        pytest.param(2, "cpu", "peeking", id="from stored plans"),
        (3, "cpu", "static"),
        (3, "reference", "peeking"),
    ],
)
def test_a_cnn_ends_as_in_one_process(launch, lone_weights, tmp_path, ranks, device, mode):
    launch(ranks, "train.py", tmp_path, device, mode)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    weights = load_file(tmp_path / "model.safetensors")
    assert weights.keys() == lone_weights.keys()
    for name, expected in lone_weights.items():
        assert_allclose(weights[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)


def test_ranks_share_cores_files_and_batches_and_overlap_their_buckets(launch, tmp_path):
    assert launch(2, "sharing.py", tmp_path).count("finished") == 2


def test_uneven_batches_are_weighted_however_they_are_drawn(launch):
    assert launch(2, "drawing_ahead.py").count("finished") == 2


def test_sharded_optimisers_give_the_plain_weights_and_resume_on_other_ranks(launch, tmp_path):
    assert launch(2, "sharded.py", tmp_path, "cpu", 0).count("finished") == 2
    assert launch(3, "sharded.py", tmp_path, "reference", 2).count("finished") == 3
    assert "finished" in launch(None, "sharded.py", tmp_path, "reference", 2)


def test_sharded_optimisers_on_emulated_gpus(launch, tmp_path):
    new_gpu()
    assert launch(2, "sharded.py", tmp_path, "emulated", 0).count("finished") == 2


def test_a_long_flush_takes_its_turns_and_can_be_interrupted(launch):
    output = launch(2, "long_flush.py", fails=True)
    assert "rank 0 can go on alone" in output, output
    assert "out of step since this error: KeyboardInterrupt" in output


FAILURES = {
    "raise": ["Rank 1 of 2 has failed", "LookupError: rank 1 has lost its data"],
    "kill": ["Killed|signal 9"],
    "leave": [r"rank 0: all_reduce \(add\) of gradients", "rank 1: the end of its program"],
    "shape": [
        "caught: The ranks disagree",
        r"rank 0: all_reduce \(add\), with float32\[2, 3\], at .*failing.py:\d+",
        r"rank 1: all_reduce \(add\), with float32\[3, 2\], at .*failing.py:\d+",
    ],
    "label": ["Rank 1 of 2 has failed", "out of step since .* 7 is out of range"],
}


@pytest.mark.parametrize("way", FAILURES)
def test_a_failure_ends_the_job_with_its_cause(launch, tmp_path, way):
    output = launch(2, "failing.py", tmp_path, way, fails=True)
    assert "unreachable" not in output
    for pattern in FAILURES[way]:
        assert re.search(pattern, output), output
    assert load_file(tmp_path / "last.safetensors")["weight"].shape == (2, 3)
