"""What layers, hooks, loaders and `vmap` do in the corners where PyTorch has a rule of its own."""

import pytest
from differential import agree
from module_twins import filled, normal

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")

AT_THE_END = [[False, False, True], [False, False, False]]
INSIDE = [[False, False, True], [False, True, False]]


@pytest.mark.parametrize(
    ("padding", "layer", "encoder", "grad_enabled"),
    [
        (AT_THE_END, {}, {}, False),
        (AT_THE_END, {}, {}, True),
        (AT_THE_END, {"norm_first": True}, {}, False),
        (AT_THE_END, {}, {"enable_nested_tensor": False}, False),
        (INSIDE, {}, {}, False),
        (INSIDE, {}, {"mask_check": False}, False),
    ],
)
def test_an_encoder_zeroes_its_padding_where_pytorch_nests(padding, layer, encoder, grad_enabled):
    def snippet(torch):
        nn = torch.nn
        block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **layer)
        model = filled(torch, nn.TransformerEncoder(block, 2, nn.LayerNorm(4), **encoder)).eval()
        with torch.set_grad_enabled(grad_enabled):
            return model(torch.tensor(normal(2, 3, 4)), src_key_padding_mask=torch.tensor(padding))

    agree(snippet, tolerance=1e-4)


def hooked(torch, source, hook):
    """The gradient of the input, with the older kind of hook on the layer."""
    layer = filled(torch, eval(source, vars(torch.nn)))
    layer.register_backward_hook(hook)
    x = torch.tensor(normal(2, 3, 3), requires_grad=True)
    given = x * 1
    (layer(given).sin().sum() + given.cos().sum()).backward()
    return x.grad


@pytest.mark.parametrize("source", ["ReLU()", "ReLU(inplace=True)", "Tanh()", "MaxPool1d(2)"])
def test_an_older_backward_hook_may_replace_the_gradient_of_one_op(source):
    agree(lambda torch: hooked(torch, source, lambda _, grads, __: (grads[0].clamp(0),)))


@pytest.mark.parametrize("source", ["Conv1d(3, 2, 2)", "BatchNorm1d(3)", "LayerNorm(3)"])
def test_an_older_backward_hook_sees_the_gradient_of_a_layers_input_first(source):
    def snippet(torch):
        shown = []
        hooked(torch, source, lambda _, ins, outs: shown.extend([ins[0], *outs]))
        return shown

    agree(snippet, tolerance=1e-4)


@pytest.mark.parametrize("source", ["Linear(3, 2)", "Sequential(Tanh(), ReLU())"])
def test_an_older_backward_hook_gets_no_other_gradient_than_pytorchs(source):
    def snippet(torch):
        shown = []
        return hooked(torch, source, lambda _, ins, outs: shown.extend(outs)), shown

    agree(snippet)
    with pytest.raises(NotImplementedError, match="register_full_backward_hook"):
        hooked(ours, source, lambda _, ins, outs: print(ins[0]))


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_loader_draws_alike_with_any_workers(own_generator):
    def draws(**settings):
        generator = ours.Generator().manual_seed(1) if own_generator else ours.manual_seed(1)
        settings |= {"generator": generator} if own_generator else {}
        loader = ours.utils.data.DataLoader(range(9), 3, shuffle=True, **settings)
        epochs = [batch.tolist() for _ in range(2) for batch in loader]
        return epochs, ours.rand(1, generator=generator).item()

    assert draws() == draws(num_workers=2) == draws(num_workers=1, persistent_workers=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_goes_on_after_a_batch_has_failed(workers):
    loader = ours.utils.data.DataLoader(
        [1, 0, 2, 4], None, collate_fn=lambda n: 4 // n, num_workers=workers
    )
    batches = iter(loader)
    assert next(batches) == 4
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [2, 1]


GENERATOR = ours.Generator()
DRAWS = {
    "rand": lambda x: x * ours.rand(8),
    "generator": lambda x: x * ours.randn(8, generator=GENERATOR),
    "on the host": lambda x: ours.poisson(x * 9) + ours.distributions.Gamma(x, 1.0).sample(),
    "dropout": lambda x: ours.nn.functional.dropout(x.repeat(4)),
    "attention": lambda x: ours.nn.functional.scaled_dot_product_attention(
        *[x.expand(8, 8)] * 3, dropout_p=0.5
    ),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("compiled", [False, True])
def test_vmap_draws_as_its_randomness_says(name, compiled):
    def mapped(**how):
        function = ours.vmap(DRAWS[name], **how)
        return ours.compile(function) if compiled else function

    x, same = ours.ones(2, 8), mapped(randomness="same")
    with pytest.raises(RuntimeError, match="randomness"):
        mapped()(x)
    calls = [same(x) for _ in range(3)]
    assert all(ours.equal(*each) for each in calls)
    assert not ours.equal(calls[1], calls[2])
    assert not ours.equal(*mapped(randomness="different")(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_vmap_repeats_no_write_to_a_tensor_from_outside(compiled):
    def mapped(function):
        return ours.compile(ours.vmap(function)) if compiled else ours.vmap(function)

    x, calls = ours.ones(3, 2), ours.zeros(1)
    assert mapped(lambda row: row.mul_(2).clone().add_(1))(x).tolist() == [[3, 3]] * 3
    assert x.tolist() == [[2, 2]] * 3
    assert mapped(lambda row: row + calls.add_(1))(x).tolist() == [[3, 3]] * 3
    assert calls.item() == 1
    with pytest.raises(RuntimeError, match="does not map over"):
        mapped(lambda row: calls.add_(row[0]))(x)


@pytest.mark.parametrize(("outer", "inner"), [("same", "different"), ("different", "same")])
def test_nested_maps_each_keep_their_randomness(outer, inner):
    def snippet(torch):
        draw = torch.vmap(lambda x: x + torch.rand(()), randomness=inner)
        y = torch.vmap(draw, randomness=outer)(torch.zeros(2, 2))
        return y[0] == y[1], y[:, 0] == y[:, 1]

    agree(snippet)


def test_skip_init_draws_no_random_numbers():
    def snippet(torch):
        before = torch.get_rng_state()
        layer = torch.nn.utils.skip_init(torch.nn.Linear, 3, 2)
        return torch.equal(before, torch.get_rng_state()), layer.weight.device, layer.weight.shape

    agree(snippet)
