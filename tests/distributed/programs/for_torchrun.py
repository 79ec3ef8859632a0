import os
import sys

rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
assert (os.environ["GROUP_RANK"], os.environ["MASTER_ADDR"]) == ("0", "localhost")

import torch.distributed as dist  # noqa: E402 - the variables must be there before it

dist.init_process_group("gloo", rank=rank, world_size=size)
assert dist.is_torchelastic_launched()
dist.all_gather_object(ranks := [None] * size, rank)
if rank == 0:
    print(dist.__name__.partition(".")[0], ranks, sys.argv[1:])
