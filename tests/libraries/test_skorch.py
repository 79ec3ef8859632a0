import pickle

import numpy as np
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from skorch.callbacks import GradientNormClipping, LRScheduler
from torch import nn


def test_a_classifier_in_a_pipeline(pytorch, rng):
    x = rng.normal(size=(40, 5)).astype(np.float32)
    y = (x[:, 0] + x[:, 1] > 0).astype(np.int64)
    module = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 2), nn.Softmax(-1))
    net = NeuralNetClassifier(
        pytorch.copy_weights(module),
        optimizer=torch.optim.Adam,
        max_epochs=3,
        batch_size=16,
        callbacks=[GradientNormClipping(0.5), LRScheduler("StepLR", step_size=1, gamma=0.5)],
    )
    pipeline = pickle.loads(pickle.dumps(make_pipeline(StandardScaler(), net).fit(x, y)))
    history = [[epoch[key] for key in ("train_loss", "valid_acc")] for epoch in net.history]
    pytorch.check([history, pipeline.predict_proba(x)])
