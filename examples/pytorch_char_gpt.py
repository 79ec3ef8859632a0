"""A PyTorch program that trains a character-level GPT, and then writes with it.

jitloom run --as torch examples/pytorch_char_gpt.py [--text FILE]
"""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        batch, length, width = x.size()
        parts = self.qkv(self.norm1(x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(y.transpose(1, 2).contiguous().view(batch, length, width)))
        return x + self.dropout(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    def __init__(self, vocabulary, length, width, heads, layers, dropout):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self, codes):
        x = self.tokens(codes) + self.places(torch.arange(codes.size(1), device=codes.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    @torch.no_grad()
    def generate(self, codes, count):
        for _ in range(count):
            logits = self(codes[:, -self.places.num_embeddings :])[:, -1]
            codes = torch.cat((codes, torch.multinomial(F.softmax(logits, dim=-1), 1)), dim=1)
        return codes


def make_optimizer(model, rate):
    matrices = [p for p in model.parameters() if p.dim() >= 2]
    vectors = [p for p in model.parameters() if p.dim() < 2]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=rate, betas=(0.9, 0.99), weight_decay=0.1)


def train_step(model, optimizer, inputs, targets):
    optimizer.zero_grad(set_to_none=True)
    logits = model(inputs)
    loss = F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, the Python language reference")
    parser.add_argument("--load", type=Path, help="weights to start from")
    parser.add_argument("--save", type=Path, help="where to put the weights")
    settings = {
        "steps": 1000,
        "batch": 16,
        "length": 64,
        "width": 128,
        "heads": 4,
        "layers": 4,
        "dropout": 0.1,
        "rate": 3e-3,
        "every": 100,
        "sample": 300,
    }
    for name, default in settings.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = args.text.read_text() if args.text else "".join(topics.values())
    letters = sorted(set(text))
    code_of = {letter: code for code, letter in enumerate(letters)}
    data = torch.tensor([code_of[letter] for letter in text])

    model = GPT(len(letters), args.length, args.width, args.heads, args.layers, args.dropout)
    if args.load:
        model.load_state_dict(torch.load(args.load))
    optimizer = make_optimizer(model.to(device), args.rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for step in range(1, args.steps + 1):
        starts = random.sample(range(len(data) - args.length), args.batch)
        inputs = torch.stack([data[i : i + args.length] for i in starts])
        targets = torch.stack([data[i + 1 : i + 1 + args.length] for i in starts])
        loss = train_step(model, optimizer, inputs.to(device), targets.to(device))
        schedule.step()
        if step % args.every == 0:
            print(f"step {step}: loss {loss:.5f}")
    if args.save:
        torch.save(model.state_dict(), args.save)

    written = model.eval().generate(data[None, :1].to(device), args.sample)
    print("".join(letters[code] for code in written[0].tolist()))


if __name__ == "__main__":
    main()
