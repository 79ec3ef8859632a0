"""Which functions are also methods of `Var`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitloom._engine.runtime.lock import LOCK
from jitloom._var import (
    adopting,
    arithmetic,
    assigning,
    casts,
    creation,
    custom_code,
    exchange,
    execution,
    fetching,
    function,
    gradients,
    hooks,
    indexing,
    initialisers,
    inspection,
    joining,
    matrices,
    meta,
    mpi,
    ordering,
    points,
    rearranging,
    reductions,
    searching,
    shaping,
)
from jitloom._var.arithmetic import cast as _cast  # by name, so that mypy reads it first

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

Operator = Callable[[Any, Any], "Var"]


def _variants(operator: Operator) -> tuple[Operator, Operator]:
    """The operator with the Var on its right, and the one that assigns."""

    def assign(x: Var, y: Any) -> Var:
        with LOCK:
            return x.assign(operator(x, y))

    return lambda x, y: operator(y, x), assign


class Methods:
    negative = __neg__ = arithmetic.negative
    abs = __abs__ = arithmetic.abs
    bitwise_not = __invert__ = arithmetic.bitwise_not
    add = __add__ = arithmetic.add
    subtract = sub = __sub__ = arithmetic.subtract
    multiply = mul = __mul__ = arithmetic.multiply
    divide = div = __truediv__ = arithmetic.divide
    floor_divide = __floordiv__ = arithmetic.floor_divide
    mod = __mod__ = arithmetic.mod
    pow = __pow__ = arithmetic.pow
    matmul = __matmul__ = arithmetic.matmul
    bitwise_and = __and__ = arithmetic.bitwise_and
    bitwise_or = __or__ = arithmetic.bitwise_or
    bitwise_xor = __xor__ = arithmetic.bitwise_xor
    left_shift = __lshift__ = arithmetic.left_shift
    right_shift = __rshift__ = arithmetic.right_shift
    less = __lt__ = arithmetic.less
    less_equal = __le__ = arithmetic.less_equal
    greater = __gt__ = arithmetic.greater
    greater_equal = __ge__ = arithmetic.greater_equal
    equal = arithmetic.equal
    not_equal = ne = arithmetic.not_equal

    __radd__, __iadd__ = _variants(add)
    __rsub__, __isub__ = _variants(subtract)
    __rmul__, __imul__ = _variants(multiply)
    __rtruediv__, __itruediv__ = _variants(divide)
    __rfloordiv__, __ifloordiv__ = _variants(floor_divide)
    __rmod__, __imod__ = _variants(mod)
    __rpow__, __ipow__ = _variants(pow)
    __rmatmul__, __imatmul__ = _variants(matmul)
    __rand__, __iand__ = _variants(bitwise_and)
    __ror__, __ior__ = _variants(bitwise_or)
    __rxor__, __ixor__ = _variants(bitwise_xor)
    __rlshift__, __ilshift__ = _variants(left_shift)
    __rrshift__, __irshift__ = _variants(right_shift)

    sign, sqr, sqrt = arithmetic.sign, arithmetic.sqr, arithmetic.sqrt
    exp, log, erf, sigmoid = arithmetic.exp, arithmetic.log, arithmetic.erf, arithmetic.sigmoid
    sin, cos, tan = arithmetic.sin, arithmetic.cos, arithmetic.tan
    asin, acos, atan = arithmetic.asin, arithmetic.acos, arithmetic.atan
    sinh, cosh, tanh = arithmetic.sinh, arithmetic.cosh, arithmetic.tanh
    asinh, acosh, atanh = arithmetic.asinh, arithmetic.acosh, arithmetic.atanh
    floor, ceil, clamp = arithmetic.floor, arithmetic.ceil, arithmetic.clamp
    maximum, minimum, ternary = arithmetic.maximum, arithmetic.minimum, arithmetic.ternary
    round, floor_int, ceil_int = arithmetic.round, arithmetic.floor_int, arithmetic.ceil_int
    round_int, safe_clip, safe_log = arithmetic.round_int, arithmetic.safe_clip, arithmetic.safe_log
    log2, log1p, expm1 = arithmetic.log2, arithmetic.log1p, arithmetic.expm1
    rsqrt, erfinv, deg2rad = arithmetic.rsqrt, arithmetic.erfinv, arithmetic.deg2rad
    rad2deg, isnan, isinf = arithmetic.rad2deg, arithmetic.isnan, arithmetic.isinf
    isfinite, isposinf, isneginf = arithmetic.isfinite, arithmetic.isposinf, arithmetic.isneginf
    arcsin, arccos, arctan, arcsinh, arccosh, arctanh = asin, acos, atan, asinh, acosh, atanh
    logical_and, logical_or = arithmetic.logical_and, arithmetic.logical_or
    logical_xor, logical_not = arithmetic.logical_xor, arithmetic.logical_not

    cast = astype = _cast
    type_as, unary, binary = arithmetic.type_as, arithmetic.unary, arithmetic.binary
    bool = casts.bool
    int8, int16, int64 = casts.int8, casts.int16, casts.int64
    uint8, uint16 = casts.uint8, casts.uint16
    uint32, uint64 = casts.uint32, casts.uint64
    int32 = int = long = casts.int32
    float16 = half = casts.float16
    bfloat16 = casts.bfloat16
    float32 = float = casts.float32
    float64 = double = casts.float64

    reduce, sum, mean, prod = reductions.reduce, reductions.sum, reductions.mean, reductions.prod
    max, min, var, std = reductions.max, reductions.min, reductions.var, reductions.std
    arg_reduce, argmax, argmin = reductions.arg_reduce, reductions.argmax, reductions.argmin
    all, any = all_, any_ = reductions.all, reductions.any
    product, norm, normalize = prod, reductions.norm, reductions.normalize
    logsumexp, softmax = reductions.logsumexp, reductions.softmax
    log_softmax, log_sigmoid = reductions.log_softmax, reductions.log_sigmoid
    reduce_add, reduce_multiply, reduce_maximum, reduce_minimum = sum, prod, max, min
    reduce_logical_and, reduce_logical_or = all, any
    reduce_logical_xor = reductions.reduce_logical_xor
    reduce_bitwise_and = reductions.reduce_bitwise_and
    reduce_bitwise_or = reductions.reduce_bitwise_or
    reduce_bitwise_xor = reductions.reduce_bitwise_xor
    sort, argsort, topk = ordering.sort, ordering.argsort, ordering.topk
    kthvalue, median, cumsum = ordering.kthvalue, ordering.median, ordering.cumsum
    cumprod = ordering.cumprod

    reshape = view = shaping.reshape
    transpose = permute = shaping.transpose
    broadcast = broadcast_var = shaping.broadcast
    flatten, squeeze, unsqueeze = shaping.flatten, shaping.squeeze, shaping.unsqueeze
    clone = copy = contiguous = __pos__ = shaping.clone
    expand, expand_as, view_as, t = shaping.expand, shaping.expand_as, shaping.view_as, shaping.t
    flip, roll, repeat = rearranging.flip, rearranging.roll, rearranging.repeat
    repeat_interleave = rearranging.repeat_interleave
    outer, cross, tril, triu = matrices.outer, matrices.cross, matrices.tril, matrices.triu
    diag, diagonal = matrices.diag, matrices.diagonal

    reindex, reindex_var, reindex_reduce = meta.reindex, meta.reindex_var, meta.reindex_reduce
    index, stop_fuse = creation.index, meta.stop_fuse

    detach, is_stop_grad = gradients.detach, gradients.is_stop_grad
    stop_grad, start_grad = gradients.stop_grad, gradients.start_grad
    detach_inplace, opt_grad = gradients.detach_inplace, gradients.opt_grad

    numpy, item, tolist = execution.numpy, execution.item, execution.tolist
    size, attrs, peek = inspection.size, inspection.attrs, inspection.summary
    to, cpu, cuda = exchange.to, exchange.cpu, exchange.cuda
    __dlpack__, __dlpack_device__ = exchange.to_dlpack, exchange.dlpack_device
    __cuda_array_interface__ = property(exchange.cuda_array_interface)
    new_zeros, new_ones, new_full = creation.new_zeros, creation.new_ones, creation.new_full
    new_empty, new, index_var = new_zeros, adopting.new, creation.index
    float_auto, location = adopting.float_auto, inspection.location

    tape, register_hook = function.tape, hooks.register_hook
    fetch, fetch_sync = fetching.fetch, fetching.fetch_sync
    mpi_all_reduce, mpi_broadcast = mpi.mpi_all_reduce, mpi.mpi_broadcast
    mpi_reduce, mpi_all_gather = mpi.mpi_reduce, mpi.mpi_all_gather
    compile_options = property(custom_code.get_options, custom_code.set_options)
    """Keys of the form "FLAGS: -O2" reach the compiler of any `code` that is given this Var."""

    __getitem__, __setitem__ = indexing.getitem, indexing.write
    getitem, setitem = indexing.getitem, indexing.setitem
    gather, scatter, index_select = indexing.gather, indexing.scatter, indexing.index_select
    masked_fill, index_add = indexing.masked_fill, indexing.index_add
    index_fill, slice_var = indexing.index_fill, indexing.getitem
    stack, candidate = joining.stack, points.candidate
    split, chunk, unbind = joining.split, joining.chunk, joining.unbind
    where, nonzero, unique = searching.where, searching.nonzero, searching.unique

    add_, sub_, pow_ = assigning.add_, assigning.subtract_, assigning.pow_
    mul_ = multiply_ = assigning.multiply_
    div_, sqr_, rsqrt_ = assigning.divide_, assigning.sqr_, assigning.rsqrt_
    abs_, clamp_, erf_ = assigning.abs_, assigning.clamp_, assigning.erf_
    erfinv_, sigmoid_, sqrt_ = assigning.erfinv_, assigning.sigmoid_, assigning.sqrt_
    scatter_, index_add_ = assigning.scatter_, assigning.index_add_
    index_fill_, triu_ = assigning.index_fill_, assigning.triu_
    deg2rad_, rad2deg_, log2_ = assigning.deg2rad_, assigning.rad2deg_, assigning.log2_
    cumsum_, cumprod_, tril_ = assigning.cumsum_, assigning.cumprod_, assigning.tril_
    squeeze_, unsqueeze_, t_ = assigning.squeeze_, assigning.unsqueeze_, assigning.t_
    transpose_, masked_fill_ = assigning.transpose_, assigning.masked_fill_

    fill_ = constant_ = initialisers.constant_
    gauss_ = normal_ = initialisers.gauss_
    zero_, one_ = initialisers.zero_, initialisers.one_
    uniform_, random_ = initialisers.uniform_, initialisers.random_
    eye_ = initialisers.eye_
    trunc_normal_ = initialisers.trunc_normal_
    invariant_uniform_ = initialisers.invariant_uniform_
    relu_invariant_gauss_ = initialisers.relu_invariant_gauss_
    kaiming_normal_ = initialisers.kaiming_normal_
    kaiming_uniform_ = initialisers.kaiming_uniform_
    xavier_gauss_ = initialisers.xavier_gauss_
    xavier_uniform_ = initialisers.xavier_uniform_
