"""Collectives on over 2**31 elements, of which each rank holds one array."""

import numpy as np

from jitloom._engine.backends.world import WORLD, Fingerprint
from jitloom._engine.ir.collective import Collective

array = np.empty(2**31 + 6, np.uint8)
ends = {"all_reduce": [3, 3], "broadcast": [1, 1], "all_gather": [1, 2]}
for kind, expected in ends.items():
    array.fill(WORLD.rank + 1)
    WORLD.communicator.wait(WORLD.communicator.start(Fingerprint(kind), Collective(kind), array))
    assert array[[0, -1]].tolist() == expected
print("finished")
