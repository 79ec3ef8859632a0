"""Rank 1 raises just "before" or "after" it imports jitloom."""

import importlib
import os
import sys

is_culprit = "1" in (os.environ.get("PMI_RANK"), os.environ.get("PMIX_RANK"))
if not is_culprit or sys.argv[1] == "after":
    jt = importlib.import_module("jitloom")
if is_culprit:
    raise LookupError("no such data")
jt.mpi.barrier()
