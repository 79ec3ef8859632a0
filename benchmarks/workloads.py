"""What is measured, all in float32."""

from dataclasses import replace

from benchmarks.data import labels, normal
from benchmarks.programs import PROGRAMS
from benchmarks.workload import Size, Workload

MULTIPLY_ADDS_PER_PIXEL = {"resnet18": 36_144, "resnet50": 81_456, "mobilenet_v2": 5_969}
SMALL_GPT = Size(vocabulary=4096, length=128, width=256, heads=4, layers=4)
LARGE_GPT = Size(vocabulary=8192, length=512, width=768, heads=12, layers=6)
GPT2 = Size(vocabulary=50257, length=1024, width=768, heads=12, layers=12)
VIT_B16 = Size(vocabulary=1000, length=197, width=768, heads=12, layers=12)


def _by(*extents):
    return "×".join(map(str, extents))  # noqa: RUF001


def convnet_inference(name, batch, side=224):
    return Workload(
        _by(batch, 3, side, side),
        "inference",
        lambda models: getattr(models, name)(),
        (normal(batch, 3, side, side),),
        multiply_adds=MULTIPLY_ADDS_PER_PIXEL[name] * batch * side**2,
        has_images=True,
    )


def convnet_training(name, batch, side=224, tolerance=2e-3):
    """One ReLU that rounding flips changes the gradients by 1%, hence the tolerance."""
    forward = convnet_inference(name, batch, side)
    return replace(
        forward,
        task="training",
        inputs=(*forward.inputs, labels(1000, batch)),
        multiply_adds=3 * forward.multiply_adds,
        tolerance=tolerance,
    )


def gpt_training(size, batch, optimizer="AdamW"):
    head = size.length * size.width * size.vocabulary
    return Workload(
        f"{size.layers} layers of {size.width}, {_by(batch, size.length)} tokens",
        "training",
        lambda models: models.GPT(size),
        (labels(size.vocabulary, batch, size.length), labels(size.vocabulary, batch * size.length)),
        multiply_adds=3 * batch * (size.multiply_adds() + head),
        optimizer=optimizer,
        learning_rate=0.01 if optimizer == "SGD" else 3e-4,
    )


def lstm_training(batch, steps, width=256, vocabulary=128):
    return Workload(
        f"width {width}, {_by(batch, steps)} tokens",
        "training",
        lambda models: models.LoopLSTM(vocabulary, width),
        (labels(vocabulary, steps, batch), labels(vocabulary, steps * batch)),
        multiply_adds=3 * batch * steps * width * (8 * width + vocabulary),
        optimizer="AdamW",
    )


def mlp_training(batch, width, classes=10):
    return Workload(
        f"3 layers of {width}, batch {batch}",
        "training",
        lambda models: models.mlp(width, classes),
        (normal(batch, width), labels(classes, batch)),
        multiply_adds=batch * width * (5 * width + 3 * classes),
        learning_rate=0.01,
    )


def vit_inference(size, patch=16):
    side = patch * round((size.length - 1) ** 0.5)
    return Workload(
        _by(1, 3, side, side),
        "inference",
        lambda models: models.ViT(size, patch),
        (normal(1, 3, side, side),),
        multiply_adds=size.multiply_adds() + size.width * (3 * side**2 + size.vocabulary),
    )


def gpt2_decoding(size, prompt):
    """A step is one token, and reads every weight."""
    return Workload(
        f"{size.layers} layers of {size.width}, one token",
        "decoding",
        lambda models: models.GPT2(size),
        (labels(size.vocabulary, 1, prompt),),
        bytes=4 * size.width * (12 * size.width * size.layers + size.vocabulary),
        without=("compile",),
    )


def function(name, *shapes, **facts):
    inputs = tuple(normal(*shape) for shape in shapes)
    size = ", ".join(dict.fromkeys(_by(*shape) for shape in shapes))
    return Workload(size, "inference", lambda models: getattr(models, name), inputs, **facts)


def rowwise(name, rows, columns, *, reads=1, writes=1):
    return function(name, *[(rows, columns)] * reads, bytes=4 * rows * columns * (reads + writes))


def matmul(rows, inner, columns):
    shapes = (rows, inner), (inner, columns)
    return function("matmul", *shapes, multiply_adds=rows * inner * columns)


def chamfer(batch, points):
    cloud = batch, points, 3
    written_out = function("chamfer", cloud, cloud, multiply_adds=3 * batch * points**2)
    return replace(written_out, shortcut=lambda models: models.chamfer_by_cdist)


def convolution(batch, channels, side, filters, name="convolution"):
    shapes = (batch, channels, side, side), (filters, channels, 3, 3)
    work = 9 * batch * channels * side**2 * filters
    return function(name, *shapes, multiply_adds=work, has_images=name == "convolution")


def distance_convolution(*extents):
    invented = convolution(*extents, name="distance_convolution")
    return replace(
        invented,
        baseline=lambda models: models.convolution,
        shortcut=lambda models: models.distance_convolution_by_cdist,
    )


def hand_written_convolution(batch, channels, side):
    forward = convolution(batch, channels, side, channels, name="convolution_by_hand")
    return replace(
        forward,
        task="gradients",
        inputs=(*forward.inputs, normal(batch, channels, side, side)),
        multiply_adds=3 * forward.multiply_adds,
        baseline=lambda models: models.convolution,
        has_images=True,
    )


def _against_eager(rows):
    """Compiling these for PyTorch would double the length of a run."""
    return {name: replace(row, without=("compile", "onnx")) for name, row in rows.items()}


def _with_and_without_tf32(name, row):
    return _against_eager({name: row}) | {
        f"{name}, TF32": replace(row, tf32=True, tolerance=max(row.tolerance, 2e-3))
    }


CORE = {
    "ResNet-18 inference": convnet_inference("resnet18", batch=8),
    "ResNet-18 training": convnet_training("resnet18", batch=16, side=128),
    "MobileNetV2 inference": convnet_inference("mobilenet_v2", batch=8),
    "GPT training": gpt_training(SMALL_GPT, batch=8),
    "LSTM training": lstm_training(batch=32, steps=32),
    "Tiny MLP training": mlp_training(batch=32, width=64),
    "Gated norm and softmax": rowwise("gated_norm_softmax", 2048, 4096, reads=2),
    "Chamfer distance": chamfer(batch=4, points=2048),
    "abs(x - w) convolution": distance_convolution(4, 32, 32, 64),
    "Odd matmul": matmul(1103, 901, 1297),
}
SUITE = CORE | {
    "GPT-2 decoding": gpt2_decoding(GPT2, prompt=32),
    "ResNet-50 inference": convnet_inference("resnet50", batch=1),
    "ViT-B/16 inference": vit_inference(VIT_B16),
}
NEAR_PEAK = _against_eager(
    {
        "Matmul 1024": matmul(1024, 1024, 1024),
        "Matmul 2048": matmul(2048, 2048, 2048),
        "Convolution, 64 channels": convolution(8, 64, 56, 64),
        "Convolution, 256 channels": convolution(8, 256, 28, 256),
    }
)
OTHERS = _against_eager(
    {
        "Ten-op chain": rowwise("ten_ops", 1024, 4096, reads=2),
        "Small function": function("ten_ops", (16,), (16,)),
        "Hand-written convolution": hand_written_convolution(8, 64, 56),
        "ResNet-18 training, small images": convnet_training("resnet18", batch=32, side=64),
        "ResNet-18 training, large images": convnet_training("resnet18", batch=16),
    }
)
CPU = SUITE | NEAR_PEAK | OTHERS | PROGRAMS

_TIMES = {
    "Batch": lambda times: convnet_training("resnet18", batch=8 * times, side=64),
    "Sequence": lambda times: gpt_training(SMALL_GPT._replace(length=128 * times), batch=1),
    "Graph length": lambda times: lstm_training(batch=32, steps=20 * times),
}
GROWTH = {what: (f"{what}, once", f"{what}, ten times") for what in _TIMES}
SCALING = _against_eager(
    {
        name: _TIMES[what](times)
        for what, names in GROWTH.items()
        for name, times in zip(names, (1, 10), strict=True)
    }
)

CUDA = {
    **_against_eager(
        {
            "Ten-op chain, 128M elements": rowwise("ten_ops", 1 << 15, 4096, reads=2),
            "Softmax": rowwise("softmax_rows", 1 << 15, 4096),
            "Layer norm and GELU": rowwise("layer_norm_gelu", 1 << 17, 1024),
            "Sum of squares, rows": rowwise("squares_of_rows", 1 << 15, 4096, writes=0),
            "Sum of squares, columns": rowwise("squares_of_columns", 1 << 15, 4096, writes=0),
            "Matmul 4096": matmul(4096, 4096, 4096),
        }
    ),
    **_with_and_without_tf32(
        "ResNet-50 training", convnet_training("resnet50", 64, tolerance=3e-2)
    ),
    **_with_and_without_tf32("Large GPT training", gpt_training(LARGE_GPT, 16, optimizer="SGD")),
}

WORKLOADS = CPU | SCALING | CUDA
