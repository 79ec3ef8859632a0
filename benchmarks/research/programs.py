"""Each takes a `Kit`, and gives a function that does one step and returns a float."""

import itertools
import time

import numpy as np

from benchmarks.research.kits import CONTENDERS


def spiking_network(k):
    """Leaky neurons with a surrogate gradient, for 30 to 90 ticks."""
    into, across, out = k.weight(100, 256), k.weight(256, 256), k.weight(256, 10)

    def loss():
        ticks = k.count(30, 90)
        charge = spikes = total = k.lib.zeros((64, 256))
        for current in k.normal(ticks, 64, 100) @ into:
            charge = 0.9 * charge * (1 - spikes) + current + spikes @ across
            spikes = ((charge - 1) * 2).sigmoid()
            total = total + spikes
        return k.cross_entropy(total / ticks @ out, k.labels(10, 64))

    return k.training(loss)


def n_body(k):
    """Fits the masses of 100 to 200 bodies through 5 to 20 leapfrog steps."""
    masses = k.weight(200, scale=0.1)

    def loss():
        n = k.count(100, 200)
        place, speed, mass = k.normal(n, 3), k.normal(n, 3), masses[:n].exp()
        for _ in range(k.count(5, 20)):
            gap = place[None] - place[:, None]
            pull = mass / ((gap * gap).sum(2) + 0.5) ** 1.5
            speed = speed + 0.01 * (gap * pull[:, :, None]).sum(1)
            place = place + 0.01 * speed
        return (place * place).mean()

    return k.training(loss)


def pondering(k):
    """Repeats a layer until the batch is ready to halt."""
    layer, halt = k.mlp(128, 256, 128), k.weight(128, 1)

    def loss():
        h, left, answer = k.normal(256, 128), 1.0, 0
        least = float(k.rng.uniform(0.001, 0.1))
        for _ in range(30):
            h = layer(h).tanh()
            chance = ((h @ halt) - 1).sigmoid()
            answer, left = answer + left * chance * h, left * (1 - chance)
            if left.mean().item() < least:
                break
        return (answer * answer).mean()

    return k.training(loss)


def tree_network(k):
    """A recursion over 4 random trees of 5 to 25 leaves, for a batch of 32."""
    words, left, right = k.weight(50, 32, 128, scale=1), k.weight(128, 128), k.weight(128, 128)

    def tree(leaves):
        if leaves == 1:
            return words[k.count(0, 49)]
        split = k.count(1, leaves - 1)
        return (tree(split) @ left + tree(leaves - split) @ right).tanh()

    return k.training(lambda: sum((tree(k.count(5, 25)) ** 2).mean() for _ in range(4)))


def pooled_convolutions(k):
    """A pool directly after each convolution, and a batch of 24 to 64."""
    filters = k.weight(16, 1, 5, 5, scale=0.2), k.weight(32, 16, 5, 5, scale=0.05)
    head = k.weight(512, 10)

    def loss():
        n = k.count(24, 64)
        x = k.normal(n, 1, 28, 28)
        for each in filters:
            x = k.functional.max_pool2d(k.functional.conv2d(x, each), 2).tanh()
        return k.cross_entropy(x.reshape(n, -1) @ head, k.labels(10, n))

    return k.training(loss)


def ensemble(k):
    """`vmap` over the weights of 16 networks."""
    shapes = (32, 128), (128, 128), (128, 1)
    weights = [k.weight(16, *shape, scale=shape[0] ** -0.5) for shape in shapes]

    def loss():
        x = k.normal(k.count(64, 256), 32)
        outputs = k.vmap(lambda a, b, c: ((x @ a).tanh() @ b).tanh() @ c)(*weights)
        return ((outputs - x[:, :1]) ** 2).mean()

    return k.training(loss)


def jacobian_penalty(k):
    """The gradient of each sample's Jacobian."""
    net = k.mlp(16, 128, 128, 16)
    return k.training(lambda: (k.vmap(k.jacobian(net))(k.normal(k.count(32, 96), 16)) ** 2).mean())


def diffusion_sampler(k):
    """20 to 50 denoising steps, each with its own Python numbers."""
    net = k.mlp(65, 256, 256, 64)

    def step():
        with k.lib.no_grad():
            x, levels = k.normal(128, 64), np.linspace(0.05, 0.95, k.count(20, 50)).tolist()
            for now, then in itertools.pairwise(levels):
                noise = net(k.lib.cat([x, k.lib.full((128, 1), now)], 1))
                clean = (x - (1 - now) ** 0.5 * noise) / now**0.5
                x = then**0.5 * clean.clamp(-3, 3) + (1 - then) ** 0.5 * noise
            return x.abs().mean().item()

    return step


def k_means(k):
    """Up to 25 of Lloyd's iterations on 2,000 to 4,000 points."""

    def step():
        points, names = k.normal(k.count(2000, 4000), 16), k.lib.arange(12)
        centres = points[:12]
        for _ in range(25):
            distances = ((points[:, None] - centres) ** 2).sum(2)
            members = (k.argmax(-distances, 1) == names[:, None]).float()
            before, centres = centres, members @ points / members.sum(1)[:, None]
            if (centres - before).abs().mean().item() < 0.01:
                break
        return (distances * members.transpose(0, 1)).sum(1).mean().item()

    return step


def beam_search(k):
    """8 beams over 2,000 words, for 10 to 40 tokens."""
    words, across, out = k.weight(2000, 128, scale=1), k.weight(128, 128), k.weight(128, 2000)

    def step():
        with k.lib.no_grad():
            h, scores, tokens = k.normal(8, 128), k.normal(8), k.labels(2000, 8)
            for _ in range(k.count(10, 40)):
                h = (h @ across + words[tokens]).tanh()
                total = scores[:, None] + k.functional.log_softmax(h @ out, 1)
                scores, best = total.reshape(-1).topk(8)
                h, tokens = h[best // 2000], best % 2000
                if tokens[0].item() == 0:
                    break
            return scores[0].item()

    return step


def order_statistics(k):
    """Large single ops: a sort, a scan, a transpose and a cast."""
    x = k.normal(1000, 700)

    def step():
        ordered = (x + k.normal(700)).sort(1)[0]
        return ordered.cumsum(0).transpose(0, 1).half().float().abs().mean().item()

    return step


PROGRAMS = {
    "Spiking network": spiking_network,
    "N bodies": n_body,
    "Pondering": pondering,
    "Tree network": tree_network,
    "Pooled convolutions": pooled_convolutions,
    "Ensemble": ensemble,
    "Jacobian penalty": jacobian_penalty,
    "Diffusion sampler": diffusion_sampler,
    "K-means": k_means,
    "Beam search": beam_search,
    "Order statistics": order_statistics,
}


class Stepper:
    """One contender's run of a program."""

    def __init__(self, name, contender):
        kind, library = CONTENDERS[contender]
        self.step = PROGRAMS[name](kind(library))

    def timed(self):
        start = time.perf_counter()
        return self.step(), time.perf_counter() - start
