"""`Module`, its containers, hooks and state dicts, and `nn.init` and `nn.utils`."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from differential import agree, real_torch
from module_twins import filled, normal, observed

import jitloom as jt
import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")

X = normal(5, 3)


def network(torch):
    nn = torch.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(3))
            self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True))
            self.heads = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3), self.body[0], None])
            self.heads[1].weight = self.heads[0].weight
            self.named = nn.ModuleDict({"b": nn.Tanh(), "a": nn.PReLU()})
            self.register_buffer("count", torch.zeros(2, dtype=torch.int64))
            self.register_buffer("mask", torch.ones(3), persistent=False)
            self.offset = nn.Buffer(torch.ones(3))
            self.register_parameter("absent", None)

        def forward(self, x):
            return self.heads[1](self.named["a"](self.body(x * self.scale))) + self.offset

    return filled(torch, Network())


def names(pairs):
    return [name for name, _ in pairs]


def test_walks_and_printing():
    def run(torch):
        net = network(torch)
        return (
            names(net.named_parameters()),
            names(net.named_parameters("p", False)),
            repr(net),
            names(net.named_parameters(remove_duplicate=False)),
            names(net.named_buffers()),
            names(net.named_modules()),
            names(net.named_children()),
            len(list(net.modules())),
            net.state_dict(),
            dict(net.state_dict()._metadata),
            list(net.state_dict(prefix="x.")),
            net.get_submodule("body.0") is net.heads[2],
            net.get_parameter("body.0.bias"),
            net.get_buffer("mask"),
            {"scale", "body", "mask"} <= set(dir(net)),
            repr(net.scale),
            [m.training for m in net.eval().modules()],
            observed(torch, net.train(), X),
        )

    agree(run, tolerance=1e-4)


def test_members_are_replaced_and_deleted():
    def run(torch):
        net, order = network(torch), []
        net.count = net.count + 1
        net.mask = net.mask * 2
        net.scale, net.named = None, torch.nn.Parameter(torch.ones(1), requires_grad=False)
        net.plain = 3
        net.plain = torch.nn.Linear(1, 1, bias=False)
        net.set_submodule("body.2", torch.nn.Tanh())
        del net.heads, net.offset
        net.apply(lambda module: order.append(type(module).__name__))
        return list(net.state_dict()), net.count, order, hasattr(net, "heads")

    agree(run)


@pytest.mark.parametrize(
    "statement",
    [
        "net.scale = torch.ones(3)",
        "net.body = 3",
        "net.count = 3",
        "net.nothing",
        "del net.nothing",
        "net.register_buffer('a.b', None)",
        "net.register_buffer('scale', None)",
        "net.train(1)",
        "net.add_module('x', 3)",
        "net.register_parameter('p', torch.ones(1))",
        "net.body[3]",
        "net.to(torch.int64)",
        "net.get_submodule('scale')",
        "net.get_parameter('mask')",
        "net.named['c']",
        "net.heads(1)",
        "net.load_state_dict(3)",
        "net.load_state_dict({})",
        "net.load_state_dict(net.state_dict() | {'body.9.w': torch.ones(1)})",
        "net.load_state_dict({'scale': torch.ones(2)}, strict=False)",
        "object.__new__(torch.nn.Module).p = net.scale",
        "torch.nn.Sequential([net])",
        "torch.nn.Parameter(torch.ones(1, dtype=torch.int64))",
        "torch.nn.Module(1)",
    ],
)
def test_misuse(statement):
    agree(lambda torch: exec(statement, {"torch": torch, "net": network(torch)}), raises=True)


def test_loading_reports_keys_and_shares_no_memory():
    def run(torch):
        net, other = network(torch), network(torch)
        state = {key: x + 1 for key, x in other.state_dict().items() if "body.1" not in key}
        report = net.load_state_dict(state | {"extra": torch.ones(1), "heads.3.w": X}, strict=False)
        state["scale"].zero_()
        net.state_dict()["offset"].fill_(5)
        matched = other.load_state_dict(net.state_dict(), assign=True)
        net.scale.data.mul_(2)
        return repr(report), repr(matched), net.state_dict(), other.scale

    agree(run)


def test_a_mismatch_names_its_keys_and_the_remedy():
    net = network(ours)
    wrapped = {f"module.{key}": x for key, x in net.state_dict().items()}
    with pytest.raises(RuntimeError, match=r"(?s)missing.*scale.*Removing the prefix 'module\.'"):
        net.load_state_dict(wrapped)
    ours.nn.modules.utils.consume_prefix_in_state_dict_if_present(wrapped, "module.")
    assert not any(net.load_state_dict(wrapped))


def test_state_dict_hooks_and_extra_state():
    def run(torch):
        class Counter(torch.nn.Linear):
            def get_extra_state(self):
                return {"seen": 3}

            def set_extra_state(self, state):
                log.append(state)

        log, net = [], torch.nn.Sequential(Counter(1, 1))
        net[0].register_state_dict_pre_hook(lambda m, prefix, keep: log.append(prefix))
        net.register_state_dict_post_hook(lambda m, state, *_: state.update(more=torch.ones(1)))
        net._register_load_state_dict_pre_hook(lambda state, *_: log.append(state.pop("more")))
        net.register_load_state_dict_post_hook(lambda m, keys: log.append(repr(keys)))
        net.load_state_dict(state := net.state_dict())
        return log, list(state)

    agree(run)


def test_conversion_keeps_parameters_and_their_gradients():
    def run(torch):
        net = network(torch)
        held = net.scale
        net(torch.tensor(X)).square().sum().backward()
        net.double().to("cpu").requires_grad_(False).heads[1].zero_grad(set_to_none=False)
        grads = held.grad.dtype, net.heads[1].bias.grad.clone()
        kinds = [x.dtype for x in net.half().state_dict().values()]
        return (
            held is net.scale,
            held.requires_grad,
            grads,
            kinds,
            net.to_empty(device="cpu").count.shape,
        )

    agree(run)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_ties_and_nothing_else(duplicate):
    def run(torch):
        net = torch.nn.Sequential(
            torch.nn.TransformerEncoderLayer(3, 1, 3, 0.0), torch.nn.Linear(3, 3)
        )
        net[1].weight = net[0].linear1.weight
        twin = duplicate(filled(torch, net))
        torch.nn.init.zeros_(net[1].weight)
        return twin[1].weight is twin[0].linear1.weight, twin(torch.tensor(X))

    agree(run, tolerance=1e-4)


def test_containers():
    def run(torch):
        nn = torch.nn
        row = nn.Sequential(OrderedDict(a=nn.ReLU(), b=nn.Tanh(), c=nn.GELU()))
        listed = nn.ModuleList([nn.ReLU(), nn.ReLU()]) + nn.ModuleList([nn.ELU()])
        listed.insert(1, nn.Tanh())
        listed += [nn.SiLU(), nn.SiLU()]
        del listed[0]
        longer = (nn.Sequential(*row) * 2).append(nn.ELU()).insert(0, nn.SELU())
        longer[-2] = longer.pop(1)
        weights = nn.ParameterList([torch.ones(2)]).append(nn.Parameter(torch.zeros(1)))
        keyed = nn.ParameterDict({"z": torch.ones(1), "y": torch.zeros(2)})
        keyed["x"] = keyed.pop("z")
        table = nn.ModuleDict([("q", nn.ReLU())])
        table.update({"p": nn.Tanh()})
        shown = map(repr, [row[1:], row[-1], listed, listed[::2], longer, table])
        return (
            *shown,
            weights.state_dict(),
            weights[-1],
            keyed.state_dict(),
            list(keyed),
            "p" in table,
        )

    agree(run)


def test_forward_hooks():
    def run(torch):
        layer, x, log = filled(torch, torch.nn.Linear(3, 2)), torch.tensor(X), []
        layer.register_forward_pre_hook(lambda m, args: args[0] * 2)
        layer.register_forward_pre_hook(
            lambda m, a, k: ((a[0] + 1,), k), with_kwargs=True, prepend=True
        )
        added = layer.register_forward_hook(lambda m, args, y: y + args[0].sum())
        layer.register_forward_hook(
            lambda m, a, k, y: log.append(y), with_kwargs=True, always_call=True
        )
        with torch.nn.modules.module.register_module_forward_hook(
            lambda m, *_: log.append(repr(m))
        ):
            first = layer(x)
        added.remove()
        with pytest.raises(RuntimeError):
            layer(x.T)
        return first, layer(x), log

    agree(run)


@pytest.mark.parametrize("input_needs_grad", [True, False])
def test_backward_hooks(input_needs_grad):
    def run(torch):
        layer, log = filled(torch, torch.nn.Linear(3, 2)), []
        x = torch.tensor(X, requires_grad=input_needs_grad)

        def tripled(module, inputs, outputs):
            log.append((inputs, outputs))
            return (inputs[0] * 3,) if input_needs_grad else None

        layer.register_full_backward_pre_hook(lambda m, grads: (grads[0] * 2,))
        layer.register_full_backward_hook(tripled)
        layer(x).square().sum().backward()
        return log, x.grad, layer.weight.grad

    agree(run)


@pytest.mark.parametrize(
    "call",
    [
        "clip_grad_norm_(p, 0.5)",
        "clip_grad_norm_(p, 1e9)",
        "clip_grad_norm_(p, 0.5, 'inf')",
        "clip_grad_norm_(p[0], 0.1, 3)",
        "clip_grad_norm_([], 1)",
        "clip_grad_value_(p, 0.2)",
        "clip_grads_with_norm_(p, 1, get_total_norm(p))",
        "parameters_to_vector(p)",
        "vector_to_parameters(parameters_to_vector(p).detach().flip(0), p)",
        "fuse_linear_bn_eval(net.body[0].eval(), net.body[1].eval()).state_dict()",
        "remove_weight_norm(weight_norm(net.body[0], dim=1)).state_dict()",
        "remove_parametrizations(parametrizations.weight_norm(net.body[0]), 'weight').weight",
    ],
)
def test_utilities(call):
    def run(torch):
        net, utils = network(torch), torch.nn.utils
        net(torch.tensor(X)).square().sum().backward()
        p = list(net.parameters())
        known = vars(utils.parametrize) | {"parametrizations": utils.parametrizations}
        return eval(call, vars(utils) | known | {"p": p, "net": net}), p, [x.grad for x in p[:2]]

    agree(run, tolerance=1e-4)


def test_a_parametrization_is_computed_at_each_read():
    def run(torch):
        class Symmetric(torch.nn.Module):
            def forward(self, x):
                return x.triu() + x.triu(1).T

        parametrize, layer = torch.nn.utils.parametrize, torch.nn.Linear(3, 3)
        parametrize.register_parametrization(layer, "weight", Symmetric())
        results = observed(torch, layer, X), repr(layer), copy.deepcopy(layer).weight
        with parametrize.cached():
            is_cached = layer.weight is layer.weight
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
        return results, is_cached, type(layer).__name__, layer.weight

    agree(run)


def test_clipping_can_refuse_an_infinite_norm():
    x = ours.ones(2, requires_grad=True)
    (x / 0).sum().backward()
    with pytest.raises(RuntimeError, match="non-finite"):
        ours.nn.utils.clip_grad_norm_(x, 1, error_if_nonfinite=True)


@pytest.mark.parametrize(
    "call",
    [
        "uniform_(x, -1, 3)",
        "normal_(x, 1, 2)",
        "trunc_normal_(x, 1, 2, -1, 2)",
        "constant_(x, 3)",
        "xavier_uniform_(x, 2)",
        "xavier_normal_(x)",
        "kaiming_uniform_(x, 2)",
        "ones_(x)",
        "dirac_(x, 2)",
        "kaiming_normal_(x, mode='fan_out', nonlinearity='relu')",
        "orthogonal_(x, 2)",
        "eye_(x[..., 0])",
        "sparse_(x[..., 1], 0.3)",
        "normal_(x[:50])",
    ],
)
def test_initialisers_draw_as_pytorchs_do(call):
    def drawn(torch):
        x = torch.nn.Parameter(torch.zeros(100, 60, 3))
        eval(call, vars(torch.nn.init) | {"x": x})
        assert x.is_leaf
        assert x.requires_grad
        return np.quantile(x.detach().numpy(), [0.01, 0.05, 0.3, 0.5, 0.7, 0.95, 0.99])

    real_torch.manual_seed(0)
    expected = drawn(real_torch)
    np.testing.assert_allclose(drawn(ours), expected, atol=np.ptp(expected) / 20)


@pytest.mark.parametrize("shape", [(3, 5), (6, 2, 2)])
def test_orthogonal_weights_are_orthogonal(shape):
    matrix = ours.nn.init.orthogonal_(ours.empty(shape)).flatten(1).numpy()
    gram = matrix @ matrix.T if shape[0] == 3 else matrix.T @ matrix
    np.testing.assert_allclose(gram, np.eye(len(gram)), atol=1e-6)


def test_data_parallel_has_pytorchs_keys():
    agree(lambda torch: observed(torch, torch.nn.DataParallel(torch.nn.Linear(3, 2)), X))


def test_state_that_is_copied_into_a_buffer_leaves_no_past():
    layer = ours.nn.utils.spectral_norm(ours.nn.utils.skip_init(ours.nn.Linear, 3, 2))
    optimiser = ours.optim.SGD(filled(ours, layer).parameters())
    for _ in range(4):
        before = jt.stats()
        optimiser.zero_grad()
        layer(ours.tensor(X)).sum().backward()
        optimiser.step()
    assert (jt.stats() - before).plans == 0


def test_casting_the_floats_leaves_complex_tensors_alone(on_reference):
    def run(torch):
        layer = filled(torch, torch.nn.Linear(3, 2))
        layer.spectrum = torch.nn.Parameter(torch.tensor(X + 1j))
        layer.load_state_dict(layer.state_dict(), strict=None)
        return layer.half().double().state_dict()

    agree(run)


def test_containers_repeat_in_place_copy_and_pop():
    def run(torch):
        held = row = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
        row *= 3
        table = torch.nn.ParameterDict([("b", torch.ones(1)), ("a", torch.zeros(2))])
        copied = table.copy()
        return repr(held), table.popitem(), list(table), list(copied), copied["b"] is table["b"]

    agree(run)


def test_flex_attention_takes_any_kind_of_mask_of_the_right_size(on_reference):
    flex = ours.nn.attention.flex_attention
    earlier = flex.create_mask(lambda s, b, h, q, k: s.masked_fill(k > q, -np.inf), 1, 1, 2, 2)
    assert earlier.tolist() == [[[[True, False], [True, True]]]]
    assert flex.create_mask(flex.and_masks(), 1, 1, 2, 2).all()
    assert not flex.create_mask(flex.or_masks(), 1, 1, 2, 2).any()
    x, mask = ours.ones(1, 1, 3, 2), flex.create_block_mask(flex.and_masks(), 1, 1, 2, 2)
    with pytest.raises(ValueError, match=r"made for \[2, 2\] queries"):
        flex.flex_attention(x, x, x, block_mask=mask)
