"""What Jittor programs call to tidy up."""

from __future__ import annotations

import gc as collector

from jitloom._engine.tensor.fetches import FETCHES
from jitloom._engine.tensor.mode import PLACEMENT
from jitloom._jittor.memory import clean_graph, gc
from jitloom._var.scopes import forget_all


def clean() -> None:
    """Forget the Vars of `make_var`, and run Python's collector, `clean_graph` and `gc`."""
    forget_all()
    collector.collect()
    clean_graph()
    gc()


def cleanup() -> None:
    """Finish every `fetch`, wait for the device, and run `gc`. jitloom stays usable."""
    FETCHES.deliver(wait=True)
    PLACEMENT.device.synchronize()
    gc()


def dirty_fix_pytorch_runtime_error() -> None:
    """Does nothing: jitloom and PyTorch can be imported in either order."""
