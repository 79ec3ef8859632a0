"""One definition gives all of an op's public forms."""

import pytest

import jitloom.torch as torch
from jitloom.torch._ops import pointwise, registry
from jitloom.torch._ops.autocast import CPU_FP32

pytestmark = pytest.mark.usefixtures("on_reference")


@pytest.fixture
def functions():
    @registry.operation("twice", in_place=True, autocast=CPU_FP32, linear=True)
    def doubled(input, dim=0):
        return pointwise.add(input, input)

    names = "doubled", "doubled_", "twice", "twice_"
    yield registry.FUNCTIONS
    for name in names:
        del registry.FUNCTIONS[name], registry.MEMBERS[name]
        delattr(torch.Tensor, name)


def test_every_registered_function_is_at_the_top_level():
    assert registry.FUNCTIONS.items() <= vars(torch).items()


def test_function_method_alias_and_in_place_form(functions):
    x, out = torch.ones(2), torch.empty(0)
    assert functions["doubled"](x, axis=0, out=out) is out
    assert out.tolist() == x.twice().tolist() == [2, 2]
    assert x.doubled_() is x
    assert x.tolist() == [2, 2]


def test_the_declared_policy_and_complex_rule(functions):
    with torch.autocast("cpu"):
        assert torch.ones(2, dtype=torch.bfloat16).doubled().dtype is torch.float32
    assert torch.tensor([1 + 2j]).doubled().tolist() == [2 + 4j]


def test_dispatch_tells_the_function_from_the_method(functions):
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func

    x = torch.ones(2)
    with Mode():
        seen = functions["doubled"](x), x.doubled()
    assert seen == (functions["doubled"], torch.Tensor.doubled)
    assert seen[0] is not seen[1]
