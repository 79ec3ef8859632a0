"""Trains with each library on two processes. Rank 0 saves the results in `results.pt`."""

import torch
from conftest import let_torchvision_import

if "jitloom" not in torch.__version__:
    let_torchvision_import(torch)  # which torchmetrics imports

import accelerate
import lightning
import numpy as np
import torchmetrics
import transformers
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rng = np.random.default_rng(0)
SAMPLES = torch.tensor(rng.standard_normal((32, 4), "float32"))
DATA = TensorDataset(SAMPLES, SAMPLES[:, :3].argmax(1))


def initialized(model):
    for each in model.parameters():
        each.data.copy_(torch.tensor(rng.standard_normal(tuple(each.shape), "float32")))
    return model


def network():
    return initialized(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))


def with_transformers():
    """A step takes all the samples, so their order does not matter."""
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 16, "n_positions": 4}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = initialized(transformers.GPT2LMHeadModel(config))
    rows = [{"input_ids": x, "labels": x} for x in rng.integers(16, size=(8, 4)).tolist()]
    settings = {"per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.5}
    arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=2, **settings)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    return [arguments.world_size, trainer.evaluate()["eval_loss"], model.state_dict()]


def with_accelerate():
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(DATA, 3))
    for x, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := nn.functional.cross_entropy(model(x), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    accelerator.load_state("state")
    with torch.no_grad():
        outputs = torch.cat([accelerator.gather_for_metrics(model(x)) for x, _ in loader])
    return [accelerator.num_processes, outputs, accelerator.reduce(loss.detach(), "mean")]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.accuracy = network(), torchmetrics.Accuracy("multiclass", num_classes=3)

    def train_dataloader(self):
        return DataLoader(DATA, 4, sampler=DistributedSampler(DATA, shuffle=False))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        self.accuracy(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.05)


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, _):
        for sign in (1, -0.5):
            self.optimizers().zero_grad()
            rows = self.all_gather(self.net(batch[0]), sync_grads=True)
            self.manual_backward(sign * (rows[0] * rows[self.global_rank]).mean())
            self.optimizers().step()


def trainer(epochs, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=epochs, **quiet, **options
    )


def with_lightning():
    checks = DataLoader(DATA, 8)
    (first := trainer(1, accumulate_grad_batches=2)).fit(Classifier(), val_dataloaders=checks)
    path = first.checkpoint_callback.best_model_path
    (second := trainer(2)).fit(resumed := Classifier(), val_dataloaders=checks, ckpt_path=path)
    metrics = dict(second.callback_metrics)
    trainer(1, enable_checkpointing=False).fit(manual := Manual())
    scores = second.validate(resumed, checks, verbose=False)
    return [second.world_size, metrics, scores, resumed.state_dict(), manual.state_dict()]


def with_fabric():
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for step, (x, labels) in enumerate(fabric.setup_dataloaders(DataLoader(DATA, 4))):
        with fabric.no_backward_sync(model, enabled=step % 2 == 0):
            fabric.backward(loss := nn.functional.cross_entropy(model(x), labels))
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return [fabric.all_gather(loss), fabric.all_reduce(loss.detach()), model.state_dict()]


results = {"accelerate": with_accelerate(), "lightning": with_lightning(), "fabric": with_fabric()}
results["transformers"] = with_transformers()
if torch.distributed.get_rank() == 0:
    torch.save(results, "results.pt")
