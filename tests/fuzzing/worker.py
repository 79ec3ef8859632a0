"""Run some programs in one setup, and print a line of JSON for each."""

import faulthandler
import gc
import json
import sys

import torch

from fuzzing.families import FAMILIES
from fuzzing.setups import SETUPS

LONGEST_SECONDS = 600


def main(setup, family, first, stop, count):
    SETUPS[setup].take()
    torch.backends.mkldnn.enabled = False  # with AVX-512, its GELU of infinity is NaN
    gc.freeze()  # or every collection would walk all of PyTorch
    for seed in range(int(first), int(stop)):
        faulthandler.dump_traceback_later(LONGEST_SECONDS, exit=True)
        reports = list(FAMILIES[family](seed, int(count)))
        outcome = {"seed": seed, "cases": len(reports), "report": reports[-1] if reports else None}
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    faulthandler.enable()
    main(*sys.argv[1:])
