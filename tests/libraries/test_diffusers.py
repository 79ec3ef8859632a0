import diffusers
import pytest
import torch


def unet(pytorch):
    model = diffusers.UNet2DModel(
        sample_size=4,
        layers_per_block=1,
        block_out_channels=(8, 8),
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
    )
    return pytorch.copy_weights(model)


def test_a_saved_pipeline_draws_an_image(pytorch):
    diffusers.DDIMPipeline(unet(pytorch), diffusers.DDIMScheduler()).save_pretrained("pipeline")
    pipe = diffusers.DDIMPipeline.from_pretrained("pipeline")
    image = pipe(num_inference_steps=2, generator=torch.manual_seed(0)).images[0]
    pytorch.check([image.size, pipe.unet(torch.ones(1, 3, 4, 4), 10).sample], atol=1e-4)


def test_a_training_step(pytorch, rng):
    image, noise = torch.tensor(rng.standard_normal((2, 2, 3, 4, 4), "float32"))
    model, steps = unet(pytorch), torch.tensor([10, 500])
    noisy = diffusers.DDPMScheduler().add_noise(image, noise, steps)
    loss = torch.nn.functional.mse_loss(model(noisy, steps).sample, noise)
    loss.backward()
    pytorch.check([loss, model.conv_in.weight.grad], atol=1e-4)


@pytest.mark.parametrize(
    "name", ["DDIM", "DPMSolverMultistep", "EulerDiscrete", "PNDM", "UniPCMultistep"]
)
def test_a_scheduler(pytorch, rng, name):
    scheduler = getattr(diffusers, f"{name}Scheduler")()
    scheduler.set_timesteps(5)
    x = torch.tensor(rng.standard_normal((1, 3, 4, 4), "float32"))
    for step in scheduler.timesteps:
        x = scheduler.step(scheduler.scale_model_input(x, step).tanh(), step, x).prev_sample
    pytorch.check(x, rtol=1e-3, atol=1e-3)
