"""Training loops on the real PyTorch give the same losses with `backend="jitloom"`, dropout too."""

import copy
import importlib

import lightning
import pytest
import torch
import transformers
from tiny_models import SIZES, TEXTS, tokenizer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from jitloom._engine.counters import COUNTERS

pytestmark = [
    pytest.mark.skipif(torch.__spec__.name != "torch", reason="it needs PyTorch itself"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]


@pytest.fixture(autouse=True)
def _registered():
    """A source tree that is only on the path has no entry point."""
    if "jitloom" not in torch.compiler.list_backends():
        torch._dynamo.register_backend(importlib.import_module("jitloom.dynamo").backend, "jitloom")
    torch.compiler.reset()


def assert_same_run(train, model):
    twin, launches = copy.deepcopy(model), COUNTERS.launches
    twin.compile(backend="jitloom")
    expected, found = train(model), train(twin)
    assert COUNTERS.launches > launches
    assert len(expected) >= 6
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


def test_the_trainer_of_transformers_with_batches_of_several_lengths():
    words = tokenizer()
    data = [{**words(text), "label": n % 2} for n, text in enumerate(TEXTS * 2)]

    def train(model):
        options = {"logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "no"}
        arguments = transformers.TrainingArguments(
            "run", per_device_train_batch_size=2, learning_rate=0.1, optim="sgd", **options
        )
        trainer = transformers.Trainer(model, arguments, None, data, data, processing_class=words)
        trainer.train()
        return [row.get("loss", row.get("eval_loss", 0.0)) for row in trainer.state.log_history]

    assert_same_run(
        train, transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))
    )


class Classifier(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.losses = net, []

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        block = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.2)
        self.layers = nn.Sequential(*block, nn.Flatten(), nn.Linear(64, 3))

    def forward(self, x):
        return self.layers(x)


def test_lightning():
    loader = DataLoader(TensorDataset(torch.randn(24, 1, 6, 6), torch.randint(3, (24,))), 8)

    def train(net):
        lightning.seed_everything(0)
        options = {"logger": False, "enable_checkpointing": False}
        lightning.Trainer(accelerator="cpu", max_epochs=2, **options).fit(
            module := Classifier(net), loader, loader
        )
        return module.losses

    assert_same_run(train, Net())
