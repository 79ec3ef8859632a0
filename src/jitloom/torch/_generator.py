"""Random state: `Generator`, and the default one."""

from __future__ import annotations

import operator
import os
import struct
from typing import Any

import numpy as np

from jitloom._engine.errors import JitloomError
from jitloom._engine.purity import impure
from jitloom._engine.tensor import generator as engine
from jitloom._engine.tensor.slice_loop import draw
from jitloom.torch import _creation, _device
from jitloom.torch._dtypes import NAMED
from jitloom.torch._meta import is_on_meta
from jitloom.torch._publishing import function
from jitloom.torch._tensor import Tensor

_STATE = struct.Struct("<QQ")
"""The seed, and the offset into its stream."""
_DEFAULT_SEED = 67280421310721


class Generator:
    __module__ = "jitloom.torch"

    def __init__(self, device: Any = "cpu") -> None:
        self.device = _device.device(device)
        self._stream = engine.Generator(_DEFAULT_SEED)

    def manual_seed(self, seed: int) -> Generator:
        self._stream.reseed(operator.index(seed) % (1 << 64))
        return self

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        return self._stream.seed

    def get_state(self) -> Tensor:
        state = _STATE.pack(self._stream.seed % (1 << 64), self._stream.offset)
        return _creation.from_array(np.frombuffer(state, np.uint8), NAMED["uint8"])

    def set_state(self, new_state: Tensor) -> Generator:
        if new_state.dtype is not NAMED["uint8"] or new_state.shape != (_STATE.size,):
            raise JitloomError("set_state takes a state from jitloom's own get_state.")
        seed, offset = _STATE.unpack(bytes(new_state.tolist()))
        self.manual_seed(seed)._stream.offset = offset
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), self.get_state()

    def __setstate__(self, state: Tensor) -> None:
        self.set_state(state)


default_generator = Generator()
default_generator._stream = engine.GENERATOR


@impure
def stream(count: int, generator: Generator | None = None) -> tuple[Any, Any]:
    """Reserve `count` numbers: the key and the offset that a random composite takes."""
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator must be a torch.Generator, not a {type(generator).__name__}.")
    return draw((generator or default_generator)._stream, 0 if is_on_meta() else count)


@function()
@impure
def manual_seed(seed: int) -> Generator:
    return default_generator.manual_seed(int(seed))


@function()
@impure
def seed() -> int:
    return default_generator.seed()


@function()
@impure
def initial_seed() -> int:
    return default_generator.initial_seed()


@function()
@impure
def get_rng_state() -> Tensor:
    return default_generator.get_state()


@function()
@impure
def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)


@impure
def host_generator(generator: Generator | None) -> np.random.Generator:
    """NumPy's generator, which needs no kernel, seeded by the next number of ours."""
    key, offset = stream(1, generator)
    return np.random.default_rng([key % (1 << 64), offset])
