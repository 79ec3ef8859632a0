"""What the processor can do."""

from jitloom._engine.backends.cpu.host import AVX2, AVX512, instruction_set
from jitloom.torch._compat.absent import publish_module


def get_cpu_capability() -> str:
    return {AVX2.name: "AVX2", AVX512.name: "AVX512"}.get(instruction_set().name, "DEFAULT")


publish_module(globals())
