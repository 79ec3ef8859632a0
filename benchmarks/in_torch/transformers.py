"""A GPT whose attention is written out, GPT-2 with a cache, and a vision transformer."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional


def written_out_attention(q, k, v, future):
    scores = (q @ k.transpose(2, 3)) * q.shape[-1] ** -0.5
    return scores.masked_fill(future, float("-inf")).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self, size, approximate="none"):
        super().__init__()
        width, self.heads, self.gelu = size.width, size.heads, nn.GELU(approximate)
        self.norm1, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.norm2 = nn.Linear(width, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, attend, past=None):
        """Also gives the keys and values, with those of the `past` before them."""
        batch, length, width = x.shape
        q, k, v = (
            part.reshape(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        x = x + self.out(attend(q, k, v).transpose(1, 2).reshape(batch, length, width))
        return x + self.down(self.gelu(self.up(self.norm2(x)))), (k, v)


class GPT(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.length, size.width)
        self.blocks = nn.ModuleList([Block(size) for _ in range(size.layers)])
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary)

    def forward(self, tokens):
        steps = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.tokens(tokens) + self.positions(steps)
        attend = partial(written_out_attention, future=steps[None] > steps[:, None])
        for block in self.blocks:
            x, _ = block(x, attend)
        return self.head(self.norm(x)).flatten(0, 1)


class GPT2(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.context = size.length
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.length, size.width)
        self.blocks = nn.ModuleList([Block(size, "tanh") for _ in range(size.layers)])
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens, cache):
        """The next token's logits and the longer cache, from a prompt or from one more token."""
        seen = cache[0][0].shape[2] if cache else 0
        steps = torch.arange(seen, seen + tokens.shape[1], device=tokens.device)
        x = self.tokens(tokens) + self.positions(steps)
        attend, longer = partial(functional.scaled_dot_product_attention, is_causal=not cache), []
        for number, block in enumerate(self.blocks):
            x, present = block(x, attend, cache[number] if cache else None)
            longer.append(present)
        return functional.linear(self.norm(x[:, -1]), self.tokens.weight), longer


class ViT(nn.Module):
    def __init__(self, size, patch):
        super().__init__()
        self.patches = nn.Conv2d(3, size.width, patch, patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, size.width))
        self.positions = nn.Parameter(torch.zeros(size.length, size.width))
        self.blocks = nn.ModuleList([Block(size) for _ in range(size.layers)])
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        for block in self.blocks:
            x, _ = block(x, functional.scaled_dot_product_attention)
        return self.head(self.norm(x[:, 0]))
