"""Generators and random tensors. Each op reserves its range of a stream when it is called."""

from __future__ import annotations

import math
import operator
import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError, JitloomError, ShapeError
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ops import random
from jitloom._engine.ops.checks import check_shape, checked
from jitloom._engine.ops.host import HostOp
from jitloom._engine.purity import impure
from jitloom._engine.tensor import generator as engine
from jitloom._engine.tensor.host_ops import run_host_op
from jitloom._engine.tensor.vmap import draw, reduce_slices
from jitloom.torch._ops import creation
from jitloom.torch._ops.creation import shaped_like, with_options
from jitloom.torch._ops.dispatch import is_on_meta
from jitloom.torch._ops.manipulation import broadcast_shapes
from jitloom.torch._ops.registry import function, method, operation
from jitloom.torch._tensor import devices, dtypes
from jitloom.torch._tensor.dtypes import DEFAULT, NAMED, as_dtype
from jitloom.torch._tensor.recording import Op, ints, record, shape_of, spread_ints
from jitloom.torch._tensor.tensor import Tensor

_STATE = struct.Struct("<QQ")
"""The seed, and the offset into its stream."""
_DEFAULT_SEED = 67280421310721


class Generator:
    __module__ = "jitloom.torch"

    def __init__(self, device: Any = "cpu") -> None:
        self.device = devices.device(device)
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
        return creation.from_array(np.frombuffer(state, np.uint8), NAMED["uint8"])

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
    return draw(Tensor, (generator or default_generator)._stream, 0 if is_on_meta() else count)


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
    return _seeded_by(*stream(1, generator))


def _seeded_by(key: int, offset: int) -> np.random.Generator:
    return np.random.default_rng([key % (1 << 64), offset])


def _sample(
    op: Op, shape: Sequence[int], dtype: dtypes.dtype, generator: Any, a: Any, b: Any
) -> Tensor:
    """`a` and `b` are the ends of the range, or the mean and the standard deviation."""
    if dtype.is_complex:
        b = b * math.sqrt(0.5) if op is random.normal else b
        parts = [_sample(op, shape, dtype.to_real(), generator, a, b) for _ in range(2)]
        return Tensor._from_parts(*parts)
    if op is not random.randint and not dtype.is_floating_point:
        raise NotImplementedError(f"{op.name} numbers are floats, but {dtype} was asked for.")
    check_shape(op.name, shape)
    counter = stream(math.prod(shape), generator)
    return record(op, *counter, a, b, shape=tuple(shape), dtype=dtype._engine)


def _register_standard(name: str, op: Op) -> None:
    def draw(
        *extents: Any, size: Any = None, generator: Any = None, dtype: Any = None, **options: Any
    ) -> Tensor:
        shape, target = spread_ints(name, extents, size), as_dtype(dtype or DEFAULT.dtype)
        return with_options(_sample(op, shape, target, generator, 0.0, 1.0), **options)

    def like(input: Tensor, *, dtype: Any = None, **options: Any) -> Tensor:
        return shaped_like(input, draw, dtype, **options)

    function(name=name)(draw)
    function(name=f"{name}_like")(like)


_register_standard("rand", random.uniform)
_register_standard("randn", random.normal)


def _floor_to_dtype(number: int, dtype: dtypes.dtype) -> int:
    """The greatest integer up to `number` that `dtype` represents, so no sample rounds past it."""
    if not dtype.is_floating_point:
        return number
    spacing = 1 << (abs(number) // _greatest_exact_integer(dtype)).bit_length()
    return number // spacing * spacing


def _integers(shape: Any, dtype: dtypes.dtype, generator: Any, low: int, high: int) -> Tensor:
    low, high = ints("randint", (low, high))
    if low >= high:
        raise JitloomError(f"Random integers need low < high, but got {low} and {high}.")
    least, greatest = dtype._engine.limits
    if dtype.is_floating_point:
        least, greatest = dtypes.finfo(dtype).min, dtypes.finfo(dtype).max
    if low < least or high - 1 > greatest:
        raise JitloomError(f"{dtype} does not hold the integers from {low} up to {high}.")
    first, last = -_floor_to_dtype(-low, dtype), _floor_to_dtype(high - 1, dtype)
    if first > last:
        raise JitloomError(f"{dtype} holds no integer from {low} up to {high}.")
    integers = _sample(random.randint, shape, NAMED["int64"], generator, first, last)
    return integers.to(dtype)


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
    return with_options(_integers(ints("randint", size), target, generator, low, high), **options)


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
    creation.check_fits(max(count - 1, 0), target)
    if target.is_floating_point and count - 1 > _greatest_exact_integer(target):
        raise JitloomError(f"{target} does not hold every integer below {count}.")
    order = record(random.randperm, *stream(count, generator), count=count, dtype=INT64)
    return with_options(order.to(target), **options)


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
    if not isinstance(std, Tensor) and not std >= 0:
        raise JitloomError(f"normal needs a std of at least 0, but got {std}.")
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if size is None and not tensors:
        raise TypeError("normal needs a size when both mean and std are numbers.")
    shape = broadcast_shapes(*map(shape_of, tensors)) if size is None else ints("normal", size)
    target = as_dtype(dtype or (tensors[0].dtype if tensors else DEFAULT.dtype))
    if isinstance(std, Tensor):
        std = record(checked, std.detach(), what="normal's std", domain="at least 0")
    parameters = [each.detach() if isinstance(each, Tensor) else each for each in (mean, std)]
    return with_options(_sample(random.normal, shape, target, generator, *parameters), **options)


@operation()
def bernoulli(input: Tensor, p: Any = None, *, generator: Generator | None = None) -> Tensor:
    if isinstance(p, Tensor):
        probabilities = p.expand(input.shape)
    elif p is None:
        probabilities = input
    elif 0 <= p <= 1:
        probabilities = creation.filled(shape_of(input), p, NAMED["float32"])
    else:
        raise JitloomError(f"bernoulli takes a probability from 0 to 1, but got {p}.")
    if not probabilities.is_floating_point():
        raise DTypeError(f"bernoulli takes probabilities as floats, but got {probabilities.dtype}.")
    if p is None or isinstance(p, Tensor):
        probabilities = record(
            checked, probabilities.detach(), what="bernoulli's probabilities", domain="from 0 to 1"
        )
    counter = stream(input.numel(), generator)
    return record(random.bernoulli, *counter, probabilities).to(input.dtype)


def check_weights(weights: Tensor) -> None:
    if reduce_slices("minimum", record(random.min_positive_count, weights)).item() < 1:
        raise JitloomError("multinomial needs finite weights, none negative and some positive.")


@operation(exact_out=True)
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    """The weights are checked eagerly."""
    count, weights = operator.index(num_samples), input.detach()
    if input.ndim not in (1, 2) or count < 1 or not input.is_floating_point():
        raise ShapeError(f"multinomial cannot draw {count} from {input._stored.type}.")
    if not replacement and count > input.shape[-1]:
        raise ShapeError(f"multinomial cannot draw {count} different ones of {input.shape[-1]}.")
    check_weights(weights)
    if replacement or count == 1:
        op, used = random.multinomial, input.shape[:-1].numel() * count
    else:
        op, used = random.multinomial_without_replacement, input.numel()
    return record(op, *stream(used, generator), weights, count=count, dtype=INT64)


def _poisson(rates: Any, *, stream: tuple[int, int]) -> Any:
    if not ((rates >= 0) & (rates < 2.0**62)).all():
        raise JitloomError("poisson takes rates from 0 up to 2**62.")
    return _seeded_by(*stream).poisson(rates)


def _binomial(counts: Any, chances: Any, *, stream: tuple[int, int]) -> Any:
    return _seeded_by(*stream).binomial(counts.astype(np.int64), chances)


def _sampled_on_host(sample: Any, generator: Generator | None, *parameters: Tensor) -> Tensor:
    operands, op = [x.detach().double() for x in parameters], HostOp("a sample", sample)
    drawn: Tensor = run_host_op(Tensor, op, *operands, stream=stream(1, generator))[0]
    return drawn.to(parameters[0].dtype)


@function()
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Sampled eagerly, on the host."""
    return _sampled_on_host(_poisson, generator, input)


@function()
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """Sampled eagerly, on the host."""
    return _sampled_on_host(_binomial, generator, count, prob)


def _check_keywords(who: str, given: dict[str, Any], *known: str) -> None:
    """For `from`, which no parameter can be called."""
    if unknown := [key for key in given if key not in known]:
        raise TypeError(f"{who} got the unexpected keyword {unknown[0]!r}.")


@method()
def uniform_(
    input: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Any = None, **ends: Any
) -> Tensor:
    _check_keywords("uniform_", ends, "from", "to")
    low, high = ends.get("from", a), ends.get("to", b)
    if not low <= high:
        raise JitloomError(f"uniform_ needs from <= to, but got {low} and {high}.")
    if input.is_floating_point() and max(-low, high, high - low) > dtypes.finfo(input.dtype).max:
        raise JitloomError(f"The range from {low} to {high} is too wide for {input.dtype}.")
    return input._write(_sample(random.uniform, input.shape, input.dtype, generator, low, high))


@method()
def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Any = None) -> Tensor:
    return input._write(normal(mean, std, input.shape, generator=generator, dtype=input.dtype))


@method()
def bernoulli_(input: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    return input._write(bernoulli(input, p, generator=generator))


def _greatest_exact_integer(dtype: dtypes.dtype) -> int:
    if dtype.is_floating_point:
        return round(2 / dtypes.finfo(dtype).eps)
    return int(dtype._engine.limits[1])


@method()
def random_(
    input: Tensor,
    a: int | None = None,
    to: int | None = None,
    *,
    generator: Any = None,
    **start: int,
) -> Tensor:
    """Below `to`, or from `a` up to it. By default, from 0 to the greatest exact integer."""
    _check_keywords("random_", start, "from")
    if to is None and not start:
        a, to = None, a
    if to is None:
        to = _greatest_exact_integer(input.dtype) + 1
    low = start.get("from", a or 0)
    return input._write(_integers(input.shape, input.dtype, generator, low, to))


def _fill_with_samples(x: Tensor, op: Op, generator: Any, *parameters: float) -> Tensor:
    if op is not random.geometric and not x.is_floating_point():
        raise DTypeError(f"{op.name} numbers are floats, but the tensor is {x.dtype}.")
    counter = stream(x.numel(), generator)
    return x._write(record(op, *counter, *parameters, shape=shape_of(x), dtype=x.dtype._engine))


def _check_positive(who: str, name: str, value: float) -> None:
    if not value > 0:
        raise JitloomError(f"{who} needs a positive {name}, but got {value}.")


@method()
def exponential_(input: Tensor, lambd: float = 1.0, *, generator: Any = None) -> Tensor:
    _check_positive("exponential_", "lambd", lambd)
    return _fill_with_samples(input, random.exponential, generator, lambd)


@method()
def geometric_(input: Tensor, p: float, *, generator: Any = None) -> Tensor:
    if not 0 < p < 1:
        raise JitloomError(f"geometric_ needs a p between 0 and 1, but got {p}.")
    return _fill_with_samples(input, random.geometric, generator, p)


@method()
def cauchy_(
    input: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Any = None
) -> Tensor:
    _check_positive("cauchy_", "sigma", sigma)
    return _fill_with_samples(input, random.cauchy, generator, median, sigma)


@method()
def log_normal_(
    input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Any = None
) -> Tensor:
    _check_positive("log_normal_", "std", std)
    working = dtypes.REAL[input.dtype._engine.working]
    return input._write(normal(mean, std, input.shape, generator=generator, dtype=working).exp())
