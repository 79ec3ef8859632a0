"""A Wasserstein GAN (Gulrajani et al., 2017) that learns to draw points from a ring.

The critic's loss holds a gradient, so its update differentiates twice.
"""

import math

import jitloom as jt
from jitloom import nn

STEPS, CRITIC_STEPS, BATCH = 500, 4, 128
RADIUS, NOISE = 2.0, 4


def network(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def ring(count: int) -> jt.Var:
    angles = jt.rand(count, 1) * 2 * math.pi
    return RADIUS * jt.concat([angles.cos(), angles.sin()], dim=1)


def length(points: jt.Var) -> jt.Var:
    return (points.sqr().sum(1) + 1e-12).sqrt()


def gradient_penalty(critic: nn.Module, real: jt.Var, fake: jt.Var) -> jt.Var:
    """How far the critic's slope is from 1, between real and fake points."""
    between = real + jt.rand(len(real), 1) * (fake - real)
    return (length(jt.grad(critic(between), between)) - 1).sqr().mean()


def main() -> None:
    jt.set_global_seed(0)
    generator, critic = network(NOISE, 2), network(2, 1)
    generator_optimizer = nn.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.9))
    critic_optimizer = nn.Adam(critic.parameters(), 3e-3, betas=(0.5, 0.9))
    for _ in range(STEPS):
        for _ in range(CRITIC_STEPS):
            real, fake = ring(BATCH), generator(jt.randn(BATCH, NOISE))
            gap = critic(fake).mean() - critic(real).mean()
            critic_optimizer.step(gap + 0.2 * gradient_penalty(critic, real, fake))
        generator_optimizer.step(-critic(generator(jt.randn(BATCH, NOISE))).mean())

    points = generator(jt.randn(2000, NOISE))
    print(f"offset of the centre: {length(points.mean(0, keepdims=True)).item():.3f}")
    print(f"distance from the ring: {(length(points) - RADIUS).abs().mean().item():.3f}")


if __name__ == "__main__":
    main()
