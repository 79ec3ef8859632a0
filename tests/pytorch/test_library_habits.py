"""What libraries rely on besides the maths: attributes of tensors, hooks into classes, probes."""

import copy
import pickle

import pytest
from differential import agree

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")


def test_the_dict_of_a_tensor_holds_only_what_the_user_set():
    def snippet(torch):
        p = torch.nn.Parameter(torch.ones(2, 3).t()[1:])
        (p * p).sum().backward()
        found = [dict(vars(p))]
        p.tag, p.__dict__["other"] = 1, 2
        found += [vars(p) == {"tag": 1, "other": 2}, p.other, vars(p).pop("tag"), hasattr(p, "tag")]
        found += [copy.deepcopy(p.__dict__), pickle.loads(pickle.dumps(p)).other]
        p.__dict__ = {"new": 3}
        return found, sorted(vars(p)), dir(p).count("new"), p, p.grad, p.stride()

    agree(snippet)


def test_a_parameter_is_remade_from_its_dict():
    p = ours.nn.Linear(2, 3).weight
    keywords = p.__dict__
    keywords["requires_grad"] = False
    remade = type(p)(p.to("meta"), **keywords)
    assert (remade.is_meta, remade.requires_grad, p.requires_grad) == (True, False, True)


@pytest.mark.parametrize("name", ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList"])
def test_an_empty_container_calls_no_overridden_method(name):
    class Container(getattr(ours.nn, name)):
        update = extend = None

    assert len(Container()) == 0


ROWS = """
    [torch.is_autocast_enabled(x) for x in ("cpu", "cuda", "mps", "xpu")]
    [str(torch.get_autocast_dtype(x)) for x in ("cpu", "cuda", "mps", "xpu", "hpu", "xla")]
    x.tensor_split(indices=[1, 4]), torch.tensor_split(x, sections=4, dim=0), x.hsplit(sections=2)
    torch.tensor_split(x, tensor_indices_or_sections=torch.tensor([2]))
    torch.get_deterministic_debug_mode(), torch.get_device_module("cpu").current_device()
    torch.get_device_module(x.device) is torch.cpu, torch.distributed.is_torchelastic_launched()
    torch._check_with(KeyError, True, None), torch._check_tensor_all(x >= 0)
    torch._tensor_str.printoptions(precision=1)(lambda: repr(x / 3))(), repr(x / 3)
    (c := torch.backends.cudnn).flags(deterministic=True)(lambda c=c: c.deterministic)(), c.enabled
    __import__(f"{torch.__name__}.utils.checkpoint", fromlist="_").get_device_states(x, [x])
"""
REFUSED = """
    torch._check_with(KeyError, False, lambda: "no")
    torch._check_value(False)
    torch._check_tensor_all(x > 0)
    torch.get_device_module("meta")
    torch.is_autocast_enabled("nothing")
    x.tensor_split(2, indices=[1])
    x.tensor_split(pieces=2)
"""


def snippet_of(expression):
    return lambda torch: eval(expression, {"torch": torch, "x": torch.arange(6.0)})


@pytest.mark.parametrize("expression", [row.strip() for row in ROWS.strip().splitlines()])
def test_it_agrees(expression):
    agree(snippet_of(expression))


@pytest.mark.parametrize("expression", [row.strip() for row in REFUSED.strip().splitlines()])
def test_it_is_refused(expression):
    agree(snippet_of(expression), raises=True)
