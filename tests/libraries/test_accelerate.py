import accelerate
import torch
from torch import nn


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def test_a_training_loop_and_its_saved_state(pytorch, rng):
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
    model = pytorch.copy_weights(network())
    rows = torch.tensor(rng.standard_normal((8, 3), "float32"))
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters(), 0.1), torch.utils.data.DataLoader(rows, 2)
    )

    def epoch():
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        return accelerator.gather_for_metrics(model(rows)).detach()

    first = epoch()
    accelerator.save_state("state")
    second = epoch()
    accelerator.load_state("state")
    pytorch.check([first, second, epoch()])


def test_empty_weights_are_filled_from_a_checkpoint_or_left_on_disk(pytorch, rng):
    torch.save(pytorch.copy_weights(network()).state_dict(), "weights.bin")
    with accelerate.init_empty_weights():
        model = network()
    assert all(p.is_meta and p.requires_grad for p in model.parameters())
    places = {"0": "cpu", "1": "cpu", "2": "disk"}
    model = accelerate.load_checkpoint_and_dispatch(
        model, "weights.bin", places, offload_folder="offload"
    )
    pytorch.check(
        [model(torch.tensor(rng.standard_normal((2, 3), "float32"))), model[2].bias.is_meta]
    )
