"""There is no exporter. Models ask whether it is running."""

from jitloom.torch._compat.absent import publish_module


def is_in_onnx_export() -> bool:
    return False


publish_module(globals())
