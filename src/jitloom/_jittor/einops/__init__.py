"""The einops package, taught to work on Vars. It needs the `einops` extra."""

from importlib.util import find_spec as _find_spec

if _find_spec("einops") is None:
    raise ModuleNotFoundError(
        "jitloom.einops needs the einops package: pip install 'jitloom[einops]'", name="einops"
    )

from einops import (
    EinopsError,
    asnumpy,
    einsum,
    pack,
    parse_shape,
    rearrange,
    reduce,
    repeat,
    unpack,
)

from jitloom._jittor.einops import backend, layers
