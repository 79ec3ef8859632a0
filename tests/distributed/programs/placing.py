"""The device that a program's argument names."""

from contextlib import ExitStack, contextmanager

import jitloom as jt


@contextmanager
def placed_on(name):
    """Gives the emulated GPU, if that is the device."""
    gpu = None
    with ExitStack() as scopes:
        if name == "emulated":
            from emulated_gpu import new_gpu  # noqa: PLC0415 - it is slow to import

            gpu = new_gpu()
            gpu.driver.device_count = jt.world_size
            scopes.enter_context(gpu.installed())
        with jt.flag_scope(device=name.replace("emulated", "cuda")):
            yield gpu
