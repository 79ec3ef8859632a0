"""Which functions are also methods of `Var`."""

from __future__ import annotations

from jitloom._var import (
    adopting,
    arithmetic,
    assigning,
    creation,
    custom_code,
    exchange,
    execution,
    fetching,
    function,
    gradients,
    indexing,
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
from jitloom._var.arithmetic import caster, reflected
from jitloom._var.assigning import in_place, initialiser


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

    __radd__, __iadd__ = reflected(add), in_place(add)
    __rsub__, __isub__ = reflected(subtract), in_place(subtract)
    __rmul__, __imul__ = reflected(multiply), in_place(multiply)
    __rtruediv__, __itruediv__ = reflected(divide), in_place(divide)
    __rfloordiv__, __ifloordiv__ = reflected(floor_divide), in_place(floor_divide)
    __rmod__, __imod__ = reflected(mod), in_place(mod)
    __rpow__, __ipow__ = reflected(pow), in_place(pow)
    __rmatmul__, __imatmul__ = reflected(matmul), in_place(matmul)
    __rand__, __iand__ = reflected(bitwise_and), in_place(bitwise_and)
    __ror__, __ior__ = reflected(bitwise_or), in_place(bitwise_or)
    __rxor__, __ixor__ = reflected(bitwise_xor), in_place(bitwise_xor)
    __rlshift__, __ilshift__ = reflected(left_shift), in_place(left_shift)
    __rrshift__, __irshift__ = reflected(right_shift), in_place(right_shift)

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

    cast = astype = arithmetic.cast
    type_as, unary, binary = arithmetic.type_as, arithmetic.unary, arithmetic.binary
    bool = caster("bool")
    int8, int16, int64 = caster("int8"), caster("int16"), caster("int64")
    uint8, uint16 = caster("uint8"), caster("uint16")
    uint32, uint64 = caster("uint32"), caster("uint64")
    int32 = int = long = caster("int32")
    float16 = half = caster("float16")
    bfloat16 = caster("bfloat16")
    float32 = float = caster("float32")
    float64 = double = caster("float64")

    reduce, sum, mean, prod = reductions.reduce, reductions.sum, reductions.mean, reductions.prod
    max, min, var, std = reductions.max, reductions.min, reductions.var, reductions.std
    arg_reduce, argmax, argmin = reductions.arg_reduce, reductions.argmax, reductions.argmin
    all, any, all_, any_ = reductions.all, reductions.any, reductions.all_, reductions.any_
    product, norm, normalize = reductions.product, reductions.norm, reductions.normalize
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
    new_empty, new, index_var = creation.new_empty, adopting.new, creation.index
    float_auto, location = adopting.float_auto, inspection.location

    tape, register_hook = function.tape, function.register_hook
    fetch, fetch_sync = fetching.fetch, fetching.fetch_sync
    mpi_all_reduce, mpi_broadcast = mpi.mpi_all_reduce, mpi.mpi_broadcast
    mpi_reduce, mpi_all_gather = mpi.mpi_reduce, mpi.mpi_all_gather
    compile_options = custom_code.compile_options

    __getitem__, __setitem__ = indexing.getitem, indexing.write
    getitem, setitem = indexing.getitem, indexing.setitem
    gather, scatter, index_select = indexing.gather, indexing.scatter, indexing.index_select
    masked_fill, index_add = indexing.masked_fill, indexing.index_add
    index_fill, slice_var = indexing.index_fill, indexing.getitem
    stack, candidate = joining.stack, points.candidate
    split, chunk, unbind = joining.split, joining.chunk, joining.unbind
    where, nonzero, unique = searching.where, searching.nonzero, searching.unique

    add_, sub_, pow_, div_ = __iadd__, __isub__, __ipow__, __itruediv__
    mul_ = multiply_ = __imul__
    abs_, clamp_, erf_ = assigning.abs_, assigning.clamp_, assigning.erf_
    erfinv_, sigmoid_, sqrt_ = assigning.erfinv_, assigning.sigmoid_, assigning.sqrt_
    scatter_, index_add_ = assigning.scatter_, assigning.index_add_
    index_fill_, triu_ = assigning.index_fill_, assigning.triu_
    sqr_, rsqrt_, log2_ = in_place(sqr), in_place(rsqrt), in_place(log2)
    deg2rad_, rad2deg_, masked_fill_ = in_place(deg2rad), in_place(rad2deg), in_place(masked_fill)
    cumsum_, cumprod_, tril_ = in_place(cumsum), in_place(cumprod), in_place(tril)
    squeeze_, unsqueeze_, transpose_ = in_place(squeeze), in_place(unsqueeze), in_place(transpose)
    t_ = in_place(t)
    fill_ = constant_ = initialiser("constant_")
    gauss_ = normal_ = initialiser("gauss_")
    zero_, one_ = initialiser("zero_"), initialiser("one_")
    uniform_, random_ = initialiser("uniform_"), initialiser("random_")
    eye_ = initialiser("eye_")
    trunc_normal_ = initialiser("trunc_normal_")
    invariant_uniform_ = initialiser("invariant_uniform_")
    relu_invariant_gauss_ = initialiser("relu_invariant_gauss_")
    kaiming_normal_ = initialiser("kaiming_normal_")
    kaiming_uniform_ = initialiser("kaiming_uniform_")
    xavier_gauss_ = initialiser("xavier_gauss_")
    xavier_uniform_ = initialiser("xavier_uniform_")
