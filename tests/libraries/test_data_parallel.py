import subprocess
import sys
from pathlib import Path

import torch

PROGRAM = Path(__file__).with_name("two_processes.py")


def test_lightning_accelerate_and_transformers_on_two_processes(pytorch):
    launcher = ["torch.distributed.run"] if pytorch.is_recording else ["jitloom", "run"]
    command = [sys.executable, "-m", *launcher, "--standalone", "--nproc-per-node", "2", PROGRAM]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as job:
        try:
            assert job.wait(timeout=600) == 0
        finally:
            job.terminate()  # which the launcher passes on to its ranks
    results = torch.load("results.pt")
    assert (results["accelerate"][0], results["lightning"][0]) == (2, 2)
    pytorch.check(results)
