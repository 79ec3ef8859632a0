"""Every function on Vars, for the modules that offer them all."""

# Named one by one, since not every editor heeds `__all__`.
# ruff: noqa: F401
from jitloom._jittor.array_ops import (
    Finfo,
    all_equal,
    baddbmm,
    bmm,
    bmm_transpose,
    cat,
    concat,
    digamma,
    einsum,
    finfo,
    histc,
    igamma,
    iinfo,
    is_var,
    isin,
    knn,
    lgamma,
    make_grid,
    meshgrid,
    nms,
    peek,
    polygamma,
    save_image,
    searchsorted,
)
from jitloom._jittor.autograd import grad
from jitloom._jittor.creation import (
    arange,
    array,
    array64,
    bernoulli,
    bfloat16,
    empty,
    float16,
    float32,
    float64,
    full,
    full_like,
    get_seed,
    int8,
    int16,
    int32,
    int64,
    linspace,
    multinomial,
    normal,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    random,
    randperm,
    reuse_np_array,
    seed,
    set_global_seed,
    set_seed,
    uint8,
    uint16,
    uint32,
    uint64,
    zeros,
    zeros_like,
)
from jitloom._jittor.creation import bool_ as bool
from jitloom._jittor.creation import float16 as half
from jitloom._jittor.creation import float32 as float
from jitloom._jittor.creation import float64 as double
from jitloom._jittor.creation import int32 as int
from jitloom._jittor.execution import sync, sync_all
from jitloom._jittor.methods import base as _methods
from jitloom._jittor.var import Var, from_dlpack, from_torch
from jitloom._pickle_paths import set_public_module as _set_public_module

# A function that is also a method is defined once, as the method.
float_auto = Var.float_auto

new, new_empty, new_full, new_ones = Var.new, Var.new_zeros, Var.new_full, Var.new_ones
new_zeros, cpu, cuda, to, attrs = Var.new_zeros, Var.cpu, Var.cuda, Var.to, Var.attrs
candidate = Var.candidate

abs, acos, acosh, add, arccos, arccosh = Var.abs, Var.acos, Var.acosh, Var.add, Var.acos, Var.acosh
arcsin, arcsinh, arctan, arctan2, arctanh = Var.asin, Var.asinh, Var.atan, Var.atan2, Var.atanh
asin, asinh, atan, atan2, atanh = Var.asin, Var.asinh, Var.atan, Var.atan2, Var.atanh
binary, bitwise_and, bitwise_not = Var.binary, Var.bitwise_and, Var.bitwise_not
bitwise_or, bitwise_xor, cast, ceil = Var.bitwise_or, Var.bitwise_xor, Var.cast, Var.ceil
ceil_int, clamp, cos, cosh, deg2rad = Var.ceil_int, Var.clamp, Var.cos, Var.cosh, Var.deg2rad
div, divide, equal, erf, erfinv = Var.divide, Var.divide, Var.equal, Var.erf, Var.erfinv
exp, expm1, floor, floor_divide = Var.exp, Var.expm1, Var.floor, Var.floor_divide
floor_int, greater, greater_equal, hypot = Var.floor_int, Var.greater, Var.greater_equal, Var.hypot
isfinite, isinf, isnan, isneginf = Var.isfinite, Var.isinf, Var.isnan, Var.isneginf
isposinf, left_shift, less, less_equal = Var.isposinf, Var.left_shift, Var.less, Var.less_equal
log, log1p, log2, logical_and = Var.log, Var.log1p, Var.log2, Var.logical_and
logical_not, logical_or, logical_xor = Var.logical_not, Var.logical_or, Var.logical_xor
matmul, maximum, minimum, mod, mul = Var.matmul, Var.maximum, Var.minimum, Var.mod, Var.multiply
multiply, ne, negative, not_equal = Var.multiply, Var.not_equal, Var.negative, Var.not_equal
pow, rad2deg, right_shift, round = Var.pow, Var.rad2deg, Var.right_shift, Var.round
round_int, rsqrt, safe_clip, safe_log = Var.round_int, Var.rsqrt, Var.safe_clip, Var.safe_log
sigmoid, sign, sin, sinh, sqr, sqrt = Var.sigmoid, Var.sign, Var.sin, Var.sinh, Var.sqr, Var.sqrt
sub, subtract, tan, tanh, ternary = Var.subtract, Var.subtract, Var.tan, Var.tanh, Var.ternary
type_as, unary = Var.type_as, Var.unary

abs_, add_, clamp_, erf_, erfinv_ = Var.abs_, Var.add_, Var.clamp_, Var.erf_, Var.erfinv_
index_add_, index_fill_, multiply_ = Var.index_add_, Var.index_fill_, Var.multiply_
scatter_, sigmoid_, sqrt_, triu_ = Var.scatter_, Var.sigmoid_, Var.sqrt_, Var.triu_

index, chunk, split, stack, unbind = Var.index, Var.chunk, Var.split, Var.stack, Var.unbind
cross, diag, diagonal, outer, tril = Var.cross, Var.diag, Var.diagonal, Var.outer, Var.tril
triu, flip, repeat, repeat_interleave = Var.triu, Var.flip, Var.repeat, Var.repeat_interleave
roll, broadcast, broadcast_var, clone = Var.roll, Var.broadcast, Var.broadcast_var, Var.clone
contiguous, copy, expand, flatten = Var.clone, Var.clone, Var.expand, Var.flatten
permute, reshape, squeeze, t = Var.transpose, Var.reshape, Var.squeeze, Var.t
transpose, unsqueeze, view, view_as = Var.transpose, Var.unsqueeze, Var.reshape, Var.view_as
index_var, fuse_transpose = Var.index, Var.transpose
to_bool, to_float, to_int = Var.__bool__, Var.__float__, Var.__int__

tolist, detach, detach_inplace, size = Var.tolist, Var.detach, Var.detach_inplace, Var.size

gather, getitem, index_add, index_fill = Var.gather, Var.getitem, Var.index_add, Var.index_fill
index_select, masked_fill, scatter = Var.index_select, Var.masked_fill, Var.scatter
setitem, reindex, reindex_reduce = Var.setitem, Var.reindex, Var.reindex_reduce
reindex_var, nonzero, unique, where = Var.reindex_var, Var.nonzero, Var.unique, Var.where

argsort, cumprod, cumsum, kthvalue = Var.argsort, Var.cumprod, Var.cumsum, Var.kthvalue
median, sort, topk, all, all_, any = Var.median, Var.sort, Var.topk, Var.all, Var.all, Var.any
any_, arg_reduce, argmax, argmin, max = Var.any, Var.arg_reduce, Var.argmax, Var.argmin, Var.max
mean, min, norm, normalize, prod = Var.mean, Var.min, Var.norm, Var.normalize, Var.prod
product, reduce, reduce_add = Var.prod, Var.reduce, Var.sum
reduce_bitwise_and, reduce_bitwise_or = Var.reduce_bitwise_and, Var.reduce_bitwise_or
reduce_bitwise_xor, reduce_logical_and, reduce_logical_or = Var.reduce_bitwise_xor, Var.all, Var.any
reduce_logical_xor, reduce_maximum, reduce_minimum = Var.reduce_logical_xor, Var.max, Var.min
reduce_multiply, std, sum, var, numpy_cumprod = Var.prod, Var.std, Var.sum, Var.var, Var.cumprod
numpy_cumsum = Var.cumsum

_set_public_module(
    globals() | {"NanoString": _methods.NanoString, "NanoVector": _methods.NanoVector}, "jitloom"
)
for _base in Var.__mro__:
    _set_public_module(vars(_base), "jitloom", "Var.")
