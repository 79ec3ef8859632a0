import pytest
import torch
import torchmetrics as tm


def streamed(metrics, *batches):
    """The results for each batch, and then for all."""
    collection = tm.MetricCollection(metrics)
    return [*(collection(*batch) for batch in batches), collection.compute()]


@pytest.fixture
def normal(rng):
    return lambda *shape: torch.tensor(rng.standard_normal(shape, "float32"))


def test_classification(pytorch, normal):
    kinds = tm.Accuracy, tm.F1Score, tm.ConfusionMatrix, tm.AUROC
    batches = [(normal(16, 3), normal(16, 3).argmax(1)) for _ in range(2)]
    pytorch.check(streamed([kind(task="multiclass", num_classes=3) for kind in kinds], *batches))


def test_regression(pytorch, normal):
    metrics = [tm.MeanSquaredError(), tm.R2Score(), tm.PearsonCorrCoef()]
    pytorch.check(streamed(metrics, *[(normal(16), normal(16)) for _ in range(2)]))


def test_images(pytorch, normal):
    metrics = [
        tm.image.StructuralSimilarityIndexMeasure(data_range=1.0),
        tm.image.PeakSignalNoiseRatio(data_range=1.0),
    ]
    x = normal(2, 1, 16, 16).sigmoid()
    pytorch.check(streamed(metrics, (x, x.square())))
