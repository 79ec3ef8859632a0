import os

bound = os.sched_getaffinity(0)

from jitloom._engine.backends.host import usable_cpus  # noqa: E402 - joining the job rebinds

print(f"from {len(bound)} to {usable_cpus()} cores")
