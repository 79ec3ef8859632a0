"""What is timed. Each function sets up both sides on a device, from the same numbers."""

import numpy as np
import torch

import jitloom as jt
from benchmarks import gpt, torch_models
from benchmarks.harness import Match
from jitloom import models, nn

RNG = np.random.default_rng(0)


def normal(device, *shape):
    array = RNG.standard_normal(shape, np.float32)
    return jt.array(array), torch.tensor(array, device=device)


def labels(device, classes, *shape):
    array = RNG.integers(0, classes, shape)
    return jt.array(array), torch.tensor(array, device=device)


def copy_weights(ours, peer):
    state = peer.state_dict()
    for name, parameter in ours.named_parameters():
        parameter.data = state[name].cpu().numpy()


def matmul(device, size=1024):
    (a, peer_a), (b, peer_b) = normal(device, size, size), normal(device, size, size)
    return Match(lambda: (a @ b).sync(), lambda: peer_a @ peer_b, flops=2 * size**3)


def ten_ops(x, y):
    return (((x * y + x) * 0.5 - y).abs().sqrt() + x * 2).tanh() * y


def elementwise_chain(device, size=1 << 22):
    (x, peer_x), (y, peer_y) = normal(device, size), normal(device, size)
    assert len(jt.explain(ten_ops(x, y)).kernels) == 1
    return Match(lambda: ten_ops(x, y).sync(), lambda: ten_ops(peer_x, peer_y), bytes=12 * size)


def convolution_by_hand(x, weight):
    """A padded 3x3 convolution, as a user would write it."""
    (batch, channels, height, width), filters = x.shape, weight.shape[0]
    space = [batch, filters, channels, height, width, 3, 3]
    windows = x.reindex(space, ["i0", "i2", "i3-1+i5", "i4-1+i6"])
    return (windows * weight.broadcast(space, [0, 3, 4])).sum([2, 5, 6])


def hand_written_convolution(device):
    """Forward and backward. The peer here is our own `nn.Conv`."""
    (x, _), (seed, _) = normal(device, 8, 64, 56, 56), normal(device, 8, 64, 56, 56)
    layer = nn.Conv(64, 64, 3, padding=1, bias=False)

    def both_ways(convolve):
        y = convolve(x)
        by_x, by_weight = jt.grad(y * seed, [x, layer.weight])
        jt.sync([y, by_x, by_weight])
        return by_weight

    return Match(
        lambda: both_ways(lambda x: convolution_by_hand(x, layer.weight)),
        lambda: both_ways(layer),
        flops=6 * 9 * 64 * x.numel(),
    )


def training_match(ours, peer, inputs, targets, *, tolerance=2e-3, compiled=False):
    """One step of SGD with momentum on a fixed batch."""
    copy_weights(ours, peer)
    forward = torch.compile(peer) if compiled else peer
    optimizer = nn.SGD(ours.parameters(), 0.01, momentum=0.9)
    peer_optimizer = torch.optim.SGD(peer.parameters(), 0.01, momentum=0.9)

    def our_step():
        loss = nn.cross_entropy_loss(ours(inputs[0]), targets[0])
        optimizer.step(loss)
        return loss

    def peer_step():
        peer_optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(inputs[1]), targets[1])
        loss.backward()
        peer_optimizer.step()
        return loss

    return Match(our_step, peer_step, tolerance)


def resnet18_training(device, batch=16, side=224):
    peer = torch_models.ResNet((2, 2, 2, 2), bottleneck=False).to(device)
    images = normal(device, batch, 3, side, side)
    return training_match(models.resnet18(), peer, images, labels(device, 1000, batch))


def resnet50_training(device, batch=64, compiled=False):
    """PyTorch gets channels-last where that is its faster layout, which is with TF32."""
    peer = torch_models.ResNet((3, 4, 6, 3), bottleneck=True).to(device)
    images, peer_images = normal(device, batch, 3, 224, 224)
    if torch.backends.cudnn.allow_tf32:
        peer = peer.to(memory_format=torch.channels_last)
        peer_images = peer_images.contiguous(memory_format=torch.channels_last)
    inputs, targets = (images, peer_images), labels(device, 1000, batch)
    # At its initial weights this network is chaotic, so rounding shows in the second loss.
    return training_match(
        models.resnet50(), peer, inputs, targets, tolerance=3e-2, compiled=compiled
    )


def gpt_training(device, batch=16, compiled=False):
    size = gpt.Size(vocabulary=8192, length=512, width=768, heads=12, layers=6)
    tokens = labels(device, size.vocabulary, batch, size.length)
    targets = labels(device, size.vocabulary, batch * size.length)
    peer = torch_models.GPT(size).to(device)
    return training_match(gpt.GPT(size), peer, tokens, targets, compiled=compiled)


def _memory_bound(device, shape, ours, peer, passes):
    x, peer_x = normal(device, *shape)
    return Match(lambda: ours(x).sync(), lambda: peer(peer_x), bytes=4 * passes * x.numel())


def softmax_rows(device):
    return _memory_bound(
        device, (1 << 15, 4096), lambda x: nn.softmax(x, 1), lambda x: x.softmax(1), 2
    )


def layer_norm_gelu(device):
    def peer(x):
        return torch.nn.functional.gelu(torch.nn.functional.layer_norm(x, (1024,)))

    return _memory_bound(
        device, (1 << 17, 1024), lambda x: nn.gelu(nn.layer_norm(x, (1024,))), peer, 2
    )


def sum_of_squares(device, axis):
    def work(x):
        return (x * x).sum(axis)

    return _memory_bound(device, (1 << 15, 4096), work, work, 1)
