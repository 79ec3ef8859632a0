import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelPruning
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.model_summary import ModelSummary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Classifier(lightning.LightningModule):
    def __init__(self, lr=0.02):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
        self.accuracy = torchmetrics.Accuracy(task="multiclass", num_classes=3)
        self.example_input_array = torch.ones(4, 8)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        self.accuracy(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    test_step = validation_step

    def predict_step(self, batch, _):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.fixture
def loader(rng):
    x = torch.tensor(rng.standard_normal((96, 8), "float32"))
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=16)


@pytest.fixture
def model(pytorch):
    return pytorch.copy_weights(Classifier())


def trainer(epochs, **options):
    logger = TensorBoardLogger("logs", log_graph=True)
    return lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, logger=logger, log_every_n_steps=1, **options
    )


def test_fit_resume_test_and_predict(pytorch, model, loader):
    first = trainer(1, callbacks=[LearningRateMonitor(), EarlyStopping("accuracy", mode="max")])
    first.fit(model, loader, loader)
    events = EventAccumulator(first.logger.log_dir).Reload()
    pytorch.check({tag: [x.value for x in events.Scalars(tag)] for tag in events.Tags()["scalars"]})

    path, second = first.checkpoint_callback.best_model_path, trainer(2)
    second.fit(resumed := Classifier(), loader, loader, ckpt_path=path)
    pytorch.check([second.global_step, second.callback_metrics, resumed.state_dict()])

    loaded = Classifier.load_from_checkpoint(path)
    pytorch.check([second.test(loaded, loader), second.predict(loaded, loader)])


def test_clipping_accumulation_and_pruning(pytorch, model, loader):
    pruning = ModelPruning("l1_unstructured", amount=0.25, use_lottery_ticket_hypothesis=False)
    options = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2, "callbacks": [pruning]}
    trainer(2, **options).fit(model, loader)
    pytorch.check(model.state_dict())


def test_the_summary_of_a_model(pytorch, model):
    pytorch.check(str(ModelSummary(model, max_depth=-1)))


def test_the_profiler_reports_the_steps(model, loader, tmp_path):
    (profiled := trainer(1, profiler="pytorch")).fit(model, loader)
    assert "ProfilerStep*" in profiled.profiler.summary()
    assert list(tmp_path.rglob("*.pt.trace.json"))


def test_fabric_in_mixed_precision(pytorch, model, loader):
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    net, optimizer = fabric.setup(model.net, torch.optim.SGD(model.parameters(), 0.1))
    for x, labels in fabric.setup_dataloaders(loader):
        optimizer.zero_grad()
        fabric.backward(nn.functional.cross_entropy(net(x), labels))
        optimizer.step()
    fabric.save("state.ckpt", {"net": net})
    pytorch.check(fabric.load("state.ckpt")["net"], atol=2e-3)
