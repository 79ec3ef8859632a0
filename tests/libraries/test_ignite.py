import torch
from ignite import engine, handlers, metrics
from torch import nn


def test_training_with_metrics_and_checkpoints(pytorch, rng):
    x = torch.tensor(rng.normal(size=(24, 5)), dtype=torch.float32)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :3].argmax(1)), 8)
    model, loss = pytorch.copy_weights(nn.Linear(5, 3)), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    trainer = engine.create_supervised_trainer(model, optimizer, loss)
    saver = handlers.ModelCheckpoint("checkpoints")
    trainer.add_event_handler(engine.Events.EPOCH_COMPLETED, saver, {"model": model})
    trainer.run(loader, max_epochs=2)
    restored = nn.Linear(5, 3)
    handlers.Checkpoint.load_objects({"model": restored}, saver.last_checkpoint)
    measures = {
        "loss": metrics.Loss(loss),
        "f1": metrics.Fbeta(1),
        "confusion": metrics.ConfusionMatrix(3),
    }
    pytorch.check(engine.create_supervised_evaluator(restored, measures).run(loader).metrics)
