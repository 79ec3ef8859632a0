"""The tuples with named fields that `max`, `sort`, `topk` and others return."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, Self

from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor


class _Result(tuple[Tensor, ...]):
    __slots__ = ()
    _fields: tuple[str, ...] = ()

    def __new__(cls, *items: Any) -> Self:
        return super().__new__(cls, items[0] if len(items) == 1 else items)

    def __repr__(self) -> str:
        fields = ",\n".join(f"{k}={v!r}" for k, v in zip(self._fields, self, strict=True))
        return f"torch.return_types.{type(self).__name__}(\n{fields})"


class ValuesAndIndices(_Result):
    __slots__ = ()
    values: Tensor
    indices: Tensor


@cache
def named(name: str, fields: str = "values indices") -> Any:
    """The type of tuple that the function `name` returns."""
    getters = {field: property(operator.itemgetter(n)) for n, field in enumerate(fields.split())}
    members = {"__slots__": (), "__module__": __name__, "_fields": tuple(getters), **getters}
    # PyTorch's are struct sequences, which also have these.
    members |= dict.fromkeys(("n_fields", "n_sequence_fields"), len(getters))
    members |= {"n_unnamed_fields": 0, "__match_args__": tuple(getters)}
    return type(name, (ValuesAndIndices if "indices" in getters else _Result,), members)


_pair: Callable[[str], type[ValuesAndIndices]] = named
max, min, cummax, cummin = map(_pair, ("max", "min", "cummax", "cummin"))
sort, topk, kthvalue = map(_pair, ("sort", "topk", "kthvalue"))
median, nanmedian, mode = map(_pair, ("median", "nanmedian", "mode"))
aminmax = named("aminmax", "min max")
frexp = named("frexp", "mantissa exponent")
histogram = named("histogram", "hist bin_edges")
histogramdd = named("histogramdd", "hist bin_edges")
geqrf = named("geqrf", "a tau")
lu_unpack = named("lu_unpack", "P L U")
triangular_solve = named("triangular_solve", "solution cloned_coefficient")
svd = named("svd", "U S V")
linalg_cholesky_ex = named("linalg_cholesky_ex", "L info")
linalg_eig = named("linalg_eig", "eigenvalues eigenvectors")
linalg_eigh = named("linalg_eigh", "eigenvalues eigenvectors")
linalg_inv_ex = named("linalg_inv_ex", "inverse info")
linalg_ldl_factor = named("linalg_ldl_factor", "LD pivots")
linalg_ldl_factor_ex = named("linalg_ldl_factor_ex", "LD pivots info")
linalg_lu = named("linalg_lu", "P L U")
linalg_lu_factor = named("linalg_lu_factor", "LU pivots")
linalg_lu_factor_ex = named("linalg_lu_factor_ex", "LU pivots info")
linalg_solve_ex = named("linalg_solve_ex", "result info")
linalg_lstsq = named("linalg_lstsq", "solution residuals rank singular_values")
linalg_qr = named("linalg_qr", "Q R")
linalg_slogdet = named("linalg_slogdet", "sign logabsdet")
linalg_svd = named("linalg_svd", "U S Vh")

publish_module(globals())
