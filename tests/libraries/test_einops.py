import torch
from einops import einsum, pack, reduce, repeat, unpack
from einops.layers.torch import EinMix, Rearrange, Reduce


def test_functions_and_their_gradients(pytorch, rng):
    x = torch.tensor(rng.standard_normal((2, 3, 4), "float32"), requires_grad=True)
    means = repeat(reduce(x, "b c n -> b c", "mean"), "b c -> b c k", k=2)
    packed, shapes = pack([x, einsum(x, means, "b c n, b c k -> b c k")], "b c *")
    packed.square().sum().backward()
    pytorch.check([unpack(packed, shapes, "b c *"), x.grad])


def test_layers(pytorch, rng):
    model = torch.nn.Sequential(
        Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2),
        EinMix("b n d -> b n e", weight_shape="d e", bias_shape="e", d=12, e=5),
        Reduce("b n e -> b e", "max"),
    )
    y = pytorch.copy_weights(model)(torch.tensor(rng.standard_normal((2, 3, 4, 4), "float32")))
    y.square().sum().backward()
    pytorch.check([y, [p.grad for p in model.parameters()]])
