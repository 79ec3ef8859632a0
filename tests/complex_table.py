"""Op-table rows for complex arrays, which enter and leave as pairs on a last axis."""

import torch
from op_table import OpCase

from jitloom import nn


def _listed(results):
    return results if isinstance(results, tuple | list) else [results]


def complex_case(name, ours, theirs, inputs, *, real_inputs=0, **options):
    """All but the last `real_inputs` inputs are complex."""
    count = len(inputs) - real_inputs

    def op(*args):
        results = _listed(ours(*map(nn.view_as_complex, args[:count]), *args[count:]))
        return [nn.view_as_real(y) if isinstance(y, nn.ComplexNumber) else y for y in results]

    def reference(*args):
        results = _listed(theirs(*map(torch.view_as_complex, args[:count]), *args[count:]))
        results = map(torch.atleast_1d, results)
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]

    return OpCase(name, op, reference, inputs, **options)
