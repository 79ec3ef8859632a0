"""Random tensors. Each takes its numbers from a generator's stream when it is called."""

from __future__ import annotations

import math
import operator
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError, JitloomError, ShapeError
from jitloom._engine.handles import generator as engine
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.maths import creation, sampling
from jitloom._engine.maths.checks import check_shape
from jitloom.torch import _creation, _device, _dtypes
from jitloom.torch._creation import finished, shaped_like
from jitloom.torch._dtypes import DEFAULT, NAMED, as_dtype
from jitloom.torch._joining import broadcast_shapes
from jitloom.torch._publishing import function, method, named, operation
from jitloom.torch._recording import ints, record, shape_of, spread_ints
from jitloom.torch._tensor import Tensor

_STATE = struct.Struct("<QQ")
"""The seed, and how much of its stream has been used."""
_FIRST_SEED = 67280421310721


class Generator:
    __module__ = "jitloom.torch"

    def __init__(self, device: Any = "cpu") -> None:
        self.device = _device.device(device)
        self._stream = engine.Generator(_FIRST_SEED)

    def manual_seed(self, seed: int) -> Generator:
        self._stream.reseed(operator.index(seed) % (1 << 64))
        return self

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        return self._stream.seed

    def get_state(self) -> Tensor:
        state = _STATE.pack(self._stream.seed % (1 << 64), self._stream.offset)
        return _creation.tensor(np.frombuffer(state, np.uint8))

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


def stream(count: int, generator: Generator | None = None) -> tuple[Any, Any]:
    """Reserve `count` numbers: the key and the offset that a random composite takes."""
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator must be a torch.Generator, not a {type(generator).__name__}.")
    return (generator or default_generator)._stream.take(count)


@function()
def manual_seed(seed: int) -> Generator:
    return default_generator.manual_seed(int(seed))


@function()
def seed() -> int:
    return default_generator.seed()


@function()
def initial_seed() -> int:
    return default_generator.initial_seed()


@function()
def get_rng_state() -> Tensor:
    return default_generator.get_state()


@function()
def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)


def _drawn(
    op: Any, shape: Sequence[int], dtype: _dtypes.dtype, generator: Any, a: Any, b: Any
) -> Tensor:
    """`a` and `b` are the ends of the range, or the mean and the standard deviation."""
    if dtype.is_complex:
        b = b * math.sqrt(0.5) if op is creation.normal else b
        parts = [_drawn(op, shape, dtype.to_real(), generator, a, b) for _ in range(2)]
        return Tensor._from_parts(*parts)
    if op is not creation.integers and not dtype.is_floating_point:
        raise NotImplementedError(f"{op.name} numbers are floats, but {dtype} was asked for.")
    check_shape(op.name, shape)
    position = stream(math.prod(shape), generator)
    return record(op, *position, a, b, shape=tuple(shape), dtype=dtype._engine)


def _standard(name: str, op: Any) -> None:
    def draw(
        *extents: Any, size: Any = None, generator: Any = None, dtype: Any = None, **options: Any
    ) -> Tensor:
        shape, target = spread_ints(name, extents, size), as_dtype(dtype or DEFAULT.dtype)
        return finished(_drawn(op, shape, target, generator, 0.0, 1.0), **options)

    def like(input: Tensor, *, dtype: Any = None, **options: Any) -> Tensor:
        return shaped_like(input, draw, dtype, **options)

    function()(named(name, draw))
    function()(named(f"{name}_like", like))


_standard("rand", creation.uniform)
_standard("randn", creation.normal)


def _integers(shape: Any, dtype: _dtypes.dtype, generator: Any, low: int, high: int) -> Tensor:
    low, high = ints("randint", (low, high))
    if low >= high:
        raise JitloomError(f"Random integers need low < high, but got {low} and {high}.")
    _creation.check_fits(low, dtype)
    _creation.check_fits(high - 1, dtype)
    whole = _drawn(creation.integers, shape, NAMED["int64"], generator, low, high - 1)
    return whole.to(dtype)  # type: ignore[no-any-return]


@function()
def randint(
    low: Any = None,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    given = [each for each in (low, high, size) if each is not None]
    if len(given) < 2 or not isinstance(given[-1], tuple | list):
        raise TypeError("randint takes (high, size) or (low, high, size), where size is a tuple.")
    low, high, size = [0, *given][-3:]
    target = as_dtype(dtype or NAMED["int64"])
    return finished(_integers(ints("randint", size), target, generator, low, high), **options)


@function()
def randint_like(
    input: Tensor, low: Any = None, high: Any = None, *, dtype: Any = None, **options: Any
) -> Tensor:
    return shaped_like(
        input, lambda size, **rest: randint(low, high, size, **rest), dtype, **options
    )


@function()
def randperm(n: int, *, generator: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    count, target = operator.index(n), as_dtype(dtype or NAMED["int64"])
    check_shape("randperm", [count])
    _creation.check_fits(max(count - 1, 0), target)
    order = record(creation.permutation, *stream(count, generator), count=count, dtype=INT64)
    return finished(order.to(target), **options)


@function()
def normal(
    mean: Any = 0.0,
    std: Any = 1.0,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    **options: Any,
) -> Tensor:
    if not isinstance(std, Tensor) and std < 0:
        raise JitloomError(f"normal needs a std of at least 0, but got {std}.")
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if size is None and not tensors:
        raise TypeError("normal needs a size when both mean and std are numbers.")
    shape = broadcast_shapes(*map(shape_of, tensors)) if size is None else ints("normal", size)
    target = as_dtype(dtype or (tensors[0].dtype if tensors else DEFAULT.dtype))
    parameters = [each.detach() if isinstance(each, Tensor) else each for each in (mean, std)]
    return finished(_drawn(creation.normal, shape, target, generator, *parameters), **options)


@operation()
def bernoulli(input: Tensor, p: Any = None, *, generator: Generator | None = None) -> Any:
    if isinstance(p, Tensor):
        chance = p.expand(input.shape)
    elif p is None:
        chance = input
    elif 0 <= p <= 1:
        chance = _creation.filled(shape_of(input), p, NAMED["float32"])
    else:
        raise JitloomError(f"bernoulli takes a probability from 0 to 1, but got {p}.")
    if not chance.is_floating_point():
        raise DTypeError(f"bernoulli takes probabilities as floats, but got {chance.dtype}.")
    position = stream(input.numel(), generator)
    return record(creation.bernoulli, *position, chance.detach()).to(input.dtype)


@operation()
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    """The weights are checked at once."""
    count, weights = operator.index(num_samples), input.detach()
    if input.ndim not in (1, 2) or count < 1 or not input.is_floating_point():
        raise ShapeError(f"multinomial cannot draw {count} from {input._stored.type}.")
    if not replacement and count > input.shape[-1]:
        raise ShapeError(f"multinomial cannot draw {count} different ones of {input.shape[-1]}.")
    if record(sampling.fewest_choices, weights).item() < 1:
        raise JitloomError("multinomial needs finite weights, none negative and some positive.")
    if replacement or count == 1:
        op, used = sampling.with_replacement, input.shape[:-1].numel() * count
    else:
        op, used = sampling.without_replacement, input.numel()
    return record(op, *stream(used, generator), weights, count=count, dtype=INT64)


def host_generator(generator: Generator | None) -> np.random.Generator:
    """NumPy's generator, which needs no kernel, seeded by the next number of ours."""
    key, offset = stream(1, generator)
    return np.random.default_rng([key % (1 << 64), offset])


@function()
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Drawn at once, on the host."""
    counts = host_generator(generator).poisson(input.double()._read())
    return _creation.tensor(counts, dtype=input.dtype)


@function()
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """Drawn at once, on the host."""
    counts = host_generator(generator).binomial(count.long()._read(), prob.double()._read())
    return _creation.tensor(counts, dtype=count.dtype)


@method()
def uniform_(
    input: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Any = None, **ends: Any
) -> Tensor:
    low, high = ends.pop("from", a), ends.pop("to", b)
    if ends:
        raise TypeError(f"uniform_ got the unexpected keyword {min(ends)!r}.")
    if low > high:
        raise JitloomError(f"uniform_ needs from <= to, but got {low} and {high}.")
    return input._write(_drawn(creation.uniform, input.shape, input.dtype, generator, low, high))


@method()
def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Any = None) -> Tensor:
    return input._write(normal(mean, std, input.shape, generator=generator, dtype=input.dtype))


@method()
def bernoulli_(input: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    return input._write(bernoulli(input, p, generator=generator))


@method()
def random_(
    input: Tensor, a: int | None = None, to: int | None = None, *, generator: Any = None
) -> Tensor:
    """Below `to`, or from `a` up to it. By default, from 0 to the greatest exact integer."""
    if input.is_floating_point():
        greatest = round(2 / _dtypes.finfo(input.dtype).eps)
    else:
        greatest = int(input._stored.type.dtype.limits[1])
    low, high = (0, a or greatest + 1) if to is None else (a or 0, to)
    return input._write(_integers(input.shape, input.dtype, generator, low, high))


def _by_quantile(name: str, quantile: Callable[..., Any]) -> None:
    def fill(input: Tensor, *args: Any, generator: Any = None, **parameters: Any) -> Tensor:
        position = stream(input.numel(), generator)
        unit = record(creation.open_uniform, *position, shape=shape_of(input))
        return input._write(quantile(unit, *args, **parameters).to(input.dtype))

    method()(named(name, fill))


_by_quantile("exponential_", lambda u, lambd=1.0: u.log() / -lambd)
_by_quantile("geometric_", lambda u, p: (u.log() / math.log1p(-p)).ceil())
_by_quantile(
    "cauchy_", lambda u, median=0.0, sigma=1.0: ((u - 0.5) * math.pi).tan() * sigma + median
)


@method()
def log_normal_(
    input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Any = None
) -> Any:
    return normal_(input, mean, std, generator=generator).exp_()
