import pytest
from numpy.testing import assert_array_equal

import jitloom as jt
from jitloom import nn
from jitloom.dataset import VarDataset


@pytest.mark.parametrize("suffix", [".safetensors", ".pth", ".pkl"])
def test_training_resumed_from_a_file_has_the_same_bits(suffix, tmp_path, rng, device):
    x, y = rng.standard_normal((16, 4)), rng.integers(3, size=16)

    def parts():
        model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm(5), nn.Dropout(), nn.Linear(5, 3))
        optimizer = nn.AdamW(model.train().parameters(), 0.1, weight_decay=0.1)
        schedule = jt.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        return model, optimizer, schedule, VarDataset(x, y).set_attrs(batch_size=8, shuffle=True)

    def train(model, optimizer, schedule, data):
        for _ in range(2):
            for inputs, labels in data:
                optimizer.backward(nn.cross_entropy_loss(model(inputs), labels))
                optimizer.clip_grad_norm(0.5)
                optimizer.step()
            schedule.step()
        return [each.numpy() for each in model.parameters()]

    first, path = parts(), tmp_path / f"stopped{suffix}"
    train(*first)
    jt.save({"parts": [each.state_dict() for each in first], "random": jt.get_rng_state()}, path)
    wanted = train(*first)

    second, saved = parts(), jt.load(path)
    for each, state in zip(second, saved["parts"], strict=True):
        each.load_state_dict(state)
    jt.set_rng_state(saved["random"])
    for got, want in zip(train(*second), wanted, strict=True):
        assert_array_equal(got, want)
