"""Rank 0 waits for something that rank 1 never does. The argument says what."""

import sys
from datetime import timedelta

import jitloom.torch.distributed as dist

dist.init_process_group()
way = sys.argv[1]
group = dist.new_group(timeout=timedelta(seconds=0.2) if way == "timeout" else None)
if dist.get_rank() == 0:
    if way == "recv":
        dist.recv_object_list([None], 1)
    else:
        dist.barrier(group)
    print("unreachable")
elif way == "timeout":
    dist.barrier()
