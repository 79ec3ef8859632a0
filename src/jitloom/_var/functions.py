"""Every function on Vars, for the modules that offer them all."""
# Named one by one, since not every editor heeds `__all__`.
# ruff: noqa: F401, I001
# fmt: off

from jitloom._var.adopting import float_auto, new, reuse_np_array
from jitloom._var.arithmetic import (
    abs, acos, acosh, add, arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, asin, asinh,
    atan, atan2, atanh, binary, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, cast, ceil,
    ceil_int, clamp, cos, cosh, deg2rad, div, divide, equal, erf, erfinv, exp, expm1, floor,
    floor_divide, floor_int, greater, greater_equal, hypot, isfinite, isinf, isnan, isneginf,
    isposinf, left_shift, less, less_equal, log, log1p, log2, logical_and, logical_not, logical_or,
    logical_xor, matmul, maximum, minimum, mod, mul, multiply, ne, negative, not_equal, pow,
    rad2deg, right_shift, round, round_int, rsqrt, safe_clip, safe_log, sigmoid, sign, sin, sinh,
    sqr, sqrt, sub, subtract, tan, tanh, ternary, type_as, unary,
)
from jitloom._var.assigning import (
    abs_, add_, clamp_, erf_, erfinv_, index_add_, index_fill_, multiply_, scatter_, sigmoid_,
    sqrt_, triu_,
)
from jitloom._var.creation import (
    arange, array, array64, empty, full, full_like, get_seed, index, linspace, new_empty, new_full,
    new_ones, new_zeros, ones, ones_like, rand, randn, random, seed, set_global_seed, set_seed,
    zeros, zeros_like,
)
from jitloom._var.dtypes import (
    bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64,
)
from jitloom._var.dtypes import bool_ as bool
from jitloom._var.dtypes import float16 as half
from jitloom._var.dtypes import float32 as float
from jitloom._var.dtypes import float64 as double
from jitloom._var.dtypes import int32 as int
from jitloom._var.exchange import cpu, cuda, from_dlpack, from_torch, to
from jitloom._var.execution import sync, sync_all, tolist
from jitloom._var.gradients import detach, detach_inplace, grad
from jitloom._var.images import make_grid, save_image
from jitloom._var.indexing import (
    gather, getitem, index_add, index_fill, index_select, masked_fill, scatter, setitem,
)
from jitloom._var.inspection import Finfo, attrs, finfo, iinfo, is_var, peek, size
from jitloom._var.joining import cat, chunk, concat, split, stack, unbind
from jitloom._var.matrices import (
    baddbmm, bmm, bmm_transpose, cross, diag, diagonal, einsum, outer, tril, triu,
)
from jitloom._var.meta import reindex, reindex_reduce, reindex_var
from jitloom._var.ordering import argsort, cumprod, cumsum, kthvalue, median, sort, topk
from jitloom._var.points import candidate, histc, knn
from jitloom._var.rearranging import flip, meshgrid, repeat, repeat_interleave, roll
from jitloom._var.reductions import (
    all, all_, all_equal, any, any_, arg_reduce, argmax, argmin, max, mean, min, norm, normalize,
    prod, product, reduce, reduce_add, reduce_bitwise_and, reduce_bitwise_or, reduce_bitwise_xor,
    reduce_logical_and, reduce_logical_or, reduce_logical_xor, reduce_maximum, reduce_minimum,
    reduce_multiply, std, sum, var,
)
from jitloom._var.sampling import (
    bernoulli, multinomial, normal, rand_like, randint, randint_like, randn_like, randperm,
)
from jitloom._var.searching import isin, nms, nonzero, searchsorted, unique, where
from jitloom._var.shaping import (
    broadcast, broadcast_var, clone, contiguous, copy, expand, flatten, permute, reshape, squeeze,
    t, transpose, unsqueeze, view, view_as,
)
from jitloom._var.special import digamma, igamma, lgamma, polygamma

# Older names.
from jitloom._var.creation import index as index_var
from jitloom._var.ordering import cumprod as numpy_cumprod
from jitloom._var.ordering import cumsum as numpy_cumsum
