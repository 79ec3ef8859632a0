"""A PyTorch program that trains an LSTM to predict the next word.

jitloom run --as torch examples/pytorch_lstm_lm.py [--text FILE]
"""

import argparse
import math
import re
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn


class LanguageModel(nn.Module):
    def __init__(self, vocabulary, width, layers, dropout):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, layers, dropout=dropout)
        self.dropout = nn.Dropout(dropout)
        self.decoder = nn.Linear(width, vocabulary)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, codes, state=None):
        output, state = self.lstm(self.dropout(self.embedding(codes)), state)
        return self.decoder(self.dropout(output)), state


def pieces(columns, length):
    """Runs of [time, batch], each with the same run one word later."""
    for start in range(0, columns.size(0) - 1, length):
        targets = columns[start + 1 : start + 1 + length]
        yield columns[start : start + len(targets)], targets.reshape(-1)


def train_step(model, optimizer, inputs, targets, state):
    """The state carries over to the next run, but the gradient stops there."""
    optimizer.zero_grad()
    logits, state = model(inputs, state)
    loss = nn.functional.cross_entropy(logits.view(-1, logits.size(-1)), targets)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()
    return loss.item(), tuple(part.detach() for part in state)


@torch.no_grad()
def perplexity(model, columns, length):
    total, state, criterion = 0.0, None, nn.CrossEntropyLoss(reduction="sum")
    for inputs, targets in pieces(columns, length):
        logits, state = model(inputs, state)
        total += criterion(logits.flatten(0, 1), targets).item()
    return math.exp(total / columns[1:].numel())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, the Python language reference")
    parser.add_argument("--load", type=Path, help="weights to start from")
    parser.add_argument("--save", type=Path, help="where to put the weights")
    settings = {
        "epochs": 3,
        "batch": 20,
        "length": 35,
        "width": 200,
        "layers": 2,
        "vocabulary": 2000,
        "dropout": 0.2,
        "rate": 5e-3,
        "every": 50,
    }
    for name, default in settings.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = args.text.read_text() if args.text else "".join(topics.values())
    words = re.findall(r"\w+|[.,:()]", text.lower())
    common = Counter(words).most_common(args.vocabulary - 1)
    code_of = {word: code for code, (word, _) in enumerate(common, 1)}
    codes = torch.tensor([code_of.get(word, 0) for word in words], device=device)
    columns = codes[: len(codes) // args.batch * args.batch].view(args.batch, -1).t().contiguous()
    training, held_out = columns.split(len(columns) * 9 // 10)

    model = LanguageModel(args.vocabulary, args.width, args.layers, args.dropout).to(device)
    if args.load:
        model.load_state_dict(torch.load(args.load))
    optimizer = torch.optim.Adam(model.parameters(), args.rate)
    for epoch in range(1, args.epochs + 1):
        model.train()
        state = None
        for step, (inputs, targets) in enumerate(pieces(training, args.length), 1):
            loss, state = train_step(model, optimizer, inputs, targets, state)
            if step % args.every == 0:
                print(f"epoch {epoch}, step {step}: loss {loss:.5f}")
        print(f"epoch {epoch}: perplexity {perplexity(model.eval(), held_out, args.length):.5f}")
    if args.save:
        torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
