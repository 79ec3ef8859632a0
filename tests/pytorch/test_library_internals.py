"""Settings, hooks and semi-private names that libraries rely on."""

import copy
import importlib
import itertools

import pytest
from differential import agree

import jitloom.torch as torch

pytestmark = pytest.mark.usefixtures("on_reference")


def module_of(torch, path):
    return importlib.import_module(f"{torch.__name__}.{path}")


def test_a_subclass_whose_mixin_comes_first_can_copy_its_dict():
    def snippet(torch):
        class Labels:
            pass

        class Labelled(Labels, torch.Tensor):
            pass

        x = torch.arange(6.0).reshape(2, 3).as_subclass(Labelled)
        x.label = "x"
        y = x[None]
        y.__dict__ = copy.deepcopy(x.__dict__)
        return dict(vars(y)), y.as_subclass(torch.Tensor)

    agree(snippet)


def test_collating_keeps_a_subclass_and_takes_a_programs_own_types(monkeypatch):
    def snippet(torch):
        class Image(torch.Tensor):
            pass

        collate = module_of(torch, "utils.data._utils.collate")
        monkeypatch.setitem(collate.default_collate_fn_map, set, lambda batch, **_: len(batch))
        sample = {"image": torch.ones(2).as_subclass(Image), "tags": {1}, "size": (1, 2.0)}
        batch = collate.default_collate([sample] * 3)
        return batch, type(batch["image"]) is Image

    agree(snippet)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_subclass_swaps_its_sampler_and_wraps_its_passes(workers):
    def snippet(torch):
        class Endless(torch.utils.data.DataLoader):
            def _get_iterator(self):
                return (-batch for batch in super()._get_iterator())

        loader = Endless(range(5), 2, num_workers=workers)
        loader._DataLoader__initialized = False
        loader.batch_sampler = itertools.cycle(loader.batch_sampler)
        return list(itertools.islice(loader, 5))

    agree(snippet)


def test_the_hooks_of_a_tensor_share_one_gradient():
    def snippet(torch):
        x, seen = torch.ones(2, requires_grad=True), []
        y = x * 2
        for hook in seen.append, lambda grad: grad.mul_(3), seen.append, torch.neg, seen.append:
            y.register_hook(hook)
        y.square().sum().backward()
        return seen, seen[0] is seen[1], x.grad

    agree(snippet)


def test_hooks_on_an_optimizers_state():
    def snippet(torch):
        optimizer, calls = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5), []
        optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
        optimizer.register_state_dict_post_hook(lambda _, state: state | {"extra": 1})
        optimizer.register_load_state_dict_pre_hook(lambda _, x: calls.append(x.pop("extra")))
        optimizer.register_load_state_dict_post_hook(lambda _: calls.append("second"))
        optimizer.register_load_state_dict_post_hook(lambda _: calls.append("first"), prepend=True)
        optimizer.load_state_dict(state := optimizer.state_dict())
        return calls, sorted(state)

    agree(snippet)


def test_autocast_is_switched_within_a_region_and_casts_within_containers():
    def snippet(torch):
        x, cast = torch.ones(2, 2), module_of(torch, "amp.autocast_mode")._cast
        with torch.autocast("cpu", enabled=False):
            torch.set_autocast_enabled("cpu", True)
            torch.set_autocast_dtype("cpu", torch.float16)
            inside = x @ x
        nest = {"a": [x, x.double(), x.long()], "b": "text"}
        return inside, x @ x, cast(nest, "cpu", torch.half), cast(x, "cuda", torch.half)

    agree(snippet)


def test_precisions_are_inherited_and_reach_the_engine(monkeypatch):
    monkeypatch.setattr("jitloom.torch.backends._settings._REQUESTED", {})
    backends, matmul = torch.backends, torch.backends.cuda.matmul
    monkeypatch.setattr(matmul, "allow_tf32", False)
    with backends.cudnn.flags(allow_tf32=False):
        backends.fp32_precision = "tf32"
        assert matmul.allow_tf32 is backends.cudnn.allow_tf32 is True
        backends.cudnn.conv.fp32_precision = "ieee"
        assert (matmul.fp32_precision, backends.cudnn.allow_tf32) == ("tf32", False)
        assert backends.mkldnn.matmul.fp32_precision == "tf32"
        matmul.allow_tf32 = False
        assert matmul.fp32_precision == "ieee"
        with pytest.raises(RuntimeError, match="bf16"):
            matmul.fp32_precision = "bf16"


@pytest.mark.parametrize(
    "source",
    [
        "torch._shape_as_tensor(x), torch.torch is torch, torch.is_storage(x.untyped_storage())",
        "torch.selu_(x).clone(), torch.celu_(x, 2.0).clone(), torch.threshold_(x, 0.5, 7), x",
        "[(t.is_complex, t.is_floating_point, t.itemsize) for t in (torch.chalf, torch.qint8)]",
        "[*torch.nn.Linear(1, 1)._named_members(lambda m: [('n', m.in_features)], 'top')]",
        "[(r.n_fields, r.n_unnamed_fields, r.__match_args__) for r in (x.max(0), x.aminmax())]",
        "torch._assert_async(x.sum() > 0), torch._C._are_functorch_transforms_active()",
    ],
)
def test_small_names(source):
    agree(lambda torch: eval(source, {"torch": torch, "x": torch.arange(-1.0, 3)}))
