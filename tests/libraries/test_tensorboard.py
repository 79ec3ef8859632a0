import io
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter


@pytest.fixture
def writer():
    with SummaryWriter("logs") as writer:
        yield writer


def decoded(value):
    plugin = value.metadata.plugin_data
    kind = value.WhichOneof("value")
    if plugin.plugin_name == "hparams":
        return str(HParamsPluginData.FromString(plugin.content))
    if kind == "tensor":
        return plugin.plugin_name, plugin.content, make_ndarray(value.tensor).tolist()
    if kind == "image":
        pixels = np.array(Image.open(io.BytesIO(value.image.encoded_image_string)))
        return value.image.height, value.image.width, value.image.colorspace, pixels
    if kind == "audio":
        with wave.open(io.BytesIO(value.audio.encoded_audio_string)) as sound:
            return value.audio.sample_rate, tuple(sound.getparams()), sound.readframes(1000)
    if kind == "histo":
        fields = value.histo.ListFields()
        return {field.name: np.array(x if isinstance(x, float) else list(x)) for field, x in fields}
    return value.simple_value


def logged(writer):
    """What TensorBoard reads, by run."""
    writer.close()
    return {
        str(file.parent): [
            (value.tag, event.step, decoded(value))
            for event in LegacyEventFileLoader(str(file)).Load()
            for value in event.summary.value
        ]
        for file in sorted(Path("logs").rglob("events*"))
    }


def test_numbers_and_text(pytorch, writer):
    writer.add_scalar("loss", torch.tensor([0.25], requires_grad=True), 3)
    writer.add_scalar("half", torch.tensor(0.5, dtype=torch.bfloat16), torch.tensor(4))
    writer.add_scalar("exact", 0.1, new_style=True, double_precision=True)
    writer.add_scalars("a/b", {"train": 1, "test": np.float32(2)}, 5)
    writer.add_tensor("tensor", torch.arange(6).view(2, 3))
    writer.add_text("note", "größer\n*als*", 1)
    writer.add_custom_scalars({"c": {"m": ["Margin", ["x", "y", "z"]], "l": ["Multiline", ["x"]]}})
    settings = {"lr": 0.1, "name": "adam", "on": True, "none": None, "n": torch.tensor([2.0])}
    domains = {"lr": [0.1, 0.2], "name": ["adam", "sgd"]}
    writer.add_hparams(settings, {"accuracy": 0.5}, domains, "trial", 7)
    pytorch.check(logged(writer))


def test_histograms_and_curves(pytorch, writer, rng):
    x = torch.tensor(rng.standard_normal(200))
    for options in ({}, {"bins": "auto"}, {"bins": 23, "max_bins": 5}, {"max_bins": 100}):
        writer.add_histogram("x", x, **options)
    writer.add_histogram("extremes", torch.tensor([0, 9e19], dtype=torch.float64))
    writer.add_histogram_raw("raw", 0, 2, 3, 3, 5, [1, 2], [1, 2])
    labels, scores = torch.tensor(rng.random(50) > 0.5), torch.tensor(rng.random(50))
    writer.add_pr_curve("curve", labels, scores, 1)
    writer.add_pr_curve("weighted", labels, scores, num_thresholds=9, weights=rng.random(50))
    pytorch.check(logged(writer))


def test_images_audio_and_meshes(pytorch, writer, rng):
    x = torch.tensor(rng.uniform(-0.2, 1.2, (10, 3, 4, 5)).astype("float32"))
    writer.add_images("grid", x)
    writer.add_images("grey", x[:3, :1])
    writer.add_image("one", x[0])
    writer.add_image("plane", x[0, 0], dataformats="HW")
    writer.add_image("bytes", rng.integers(0, 256, (4, 5, 4), "uint8"), dataformats="HWC")
    writer.add_audio("sound", x.view(1, -1), sample_rate=8000)
    corners = x[:1, :, 0, :3].contiguous()
    writer.add_mesh("mesh", corners, torch.full((1, 3, 3), 9), torch.tensor([[[0, 1, 2]]]))
    pytorch.check(logged(writer))


def test_embeddings(pytorch, writer, rng):
    points, images = torch.tensor(rng.random((5, 2))), torch.tensor(rng.random((5, 1, 3, 3)))
    writer.add_embedding(points, list("abcdé"), images, 2, "words")
    writer.add_embedding(points, [[n, -n] for n in range(5)], metadata_header=["n", "minus"])
    files = sorted([*Path("logs").rglob("*.tsv"), *Path("logs").glob("*.pbtxt")])
    pytorch.check({str(path): path.read_text("utf-8") for path in files})
    pytorch.check(np.array(Image.open("logs/00002/words/sprite.png")))


def test_a_resumed_run_hides_the_steps_that_it_repeats():
    for first, purge_step in ((0, None), (2, 2)):
        with SummaryWriter("logs", purge_step=purge_step, filename_suffix=f".{first}") as writer:
            for step in range(first, 4):
                writer.add_scalar("x", first, step)
    assert [each.value for each in EventAccumulator("logs").Reload().Scalars("x")] == [0, 0, 2, 2]


@pytest.mark.jitloom_only
def test_boxes_and_video(writer):
    boxes = torch.tensor([[2, 2, 30, 30]])
    writer.add_image_with_boxes("boxes", torch.zeros(3, 32, 32), boxes, labels=["a"])
    writer.add_video("video", torch.linspace(0, 1, 3).view(1, 3, 1, 1, 1).expand(2, 3, 1, 4, 4))
    writer.close()
    events = EventAccumulator("logs").Reload()
    boxed, video = (
        Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string))
        for tag in ("boxes", "video")
    )
    assert [boxed.getpixel(at) for at in ((16, 2), (16, 10))] == [(255, 0, 0), (0, 0, 0)]
    assert (video.n_frames, video.size, video.info["duration"]) == (3, (8, 4), 250)


@pytest.mark.jitloom_only
def test_a_graph_has_the_calls_under_their_modules(writer):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.ReLU())
    writer.add_graph(model, torch.ones(4, 2))
    writer.close()
    nodes = EventAccumulator("logs").Reload().Graph().node
    assert {node.name: list(node.input) for node in nodes} == {
        "input/x": [],
        "Sequential/0/weight": [],
        "Sequential/0/linear": ["input/x", "Sequential/0/weight"],
        "Sequential/1/relu": ["Sequential/0/linear"],
        "output/y": ["Sequential/1/relu"],
    }
    assert [axis.size for axis in nodes[2].attr["_output_shapes"].list.shape[0].dim] == [4, 3]
    assert model[0].training


@pytest.mark.jitloom_only
def test_bad_data_is_refused(writer):
    with pytest.raises(ValueError, match="one number"):
        writer.add_scalar("x", torch.ones(2))
    with pytest.raises(ValueError, match="8 channels"):
        writer.add_image("x", torch.ones(8, 8, 3))
    with pytest.raises(ValueError, match="no value"):
        writer.add_histogram("x", torch.tensor([float("nan")]))
    with pytest.raises(ValueError, match="2 points, but 1 labels"):
        writer.add_embedding(torch.ones(2, 2), ["a"])
    assert logged(writer) == {"logs": []}
