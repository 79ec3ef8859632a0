"""Each kind of datum as TensorBoard's `Summary` message."""

from __future__ import annotations

import io
import json
import numbers
import wave
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.utils.tensorboard import _images
from jitloom.torch.utils.tensorboard._library import as_array, tensorboard

MAX_THRESHOLDS = 127
_POSITIVE_EDGES = np.cumprod([1e-12, *[1.1] * 773])
DEFAULT_BINS = [*-_POSITIVE_EDGES[::-1], 0.0, *_POSITIVE_EDGES]
"""TensorFlow's: each a tenth wider than the last, from 1e-12 up to 1e20."""


def _summary(tag: str, **fields: Any) -> Any:
    return tensorboard("compat.proto.summary_pb2").Summary(value=[{"tag": tag, **fields}])


def _tensor_summary(tag: str, values: Any, metadata: Any) -> Any:
    tensor = tensorboard("util.tensor_util").make_tensor_proto(values)
    return _summary(tag, tensor=tensor, metadata=metadata)


def _metadata(plugin: str, *args: Any) -> Any:
    return tensorboard(f"plugins.{plugin}.metadata").create_summary_metadata(*args)


def scalar(
    name: str,
    tensor: Any,
    collections: Any = None,
    new_style: bool = False,
    double_precision: bool = False,
) -> Any:
    """`collections` is a relic of TensorFlow 1, without effect in PyTorch too."""
    array = as_array(tensor)
    if array.size != 1:
        raise ValueError(f"The scalar {name!r} must be one number, but has shape {array.shape}.")
    if not new_style:
        return _summary(name, simple_value=float(array.item()))
    number = np.array(array.item(), np.float64 if double_precision else np.float32)
    return _tensor_summary(name, number, {"plugin_data": {"plugin_name": "scalars"}})


def tensor_proto(tag: str, tensor: Any) -> Any:
    return _tensor_summary(tag, as_array(tensor), {"plugin_data": {"plugin_name": "tensor"}})


def text(tag: str, text: str) -> Any:
    return tensorboard("plugins.text.summary_v2").text_pb(f"{tag}/text_summary", [text])


def histogram(name: str, values: Any, bins: Any, max_bins: int | None = None) -> Any:
    data = as_array(values).astype(np.float64).ravel()
    counts, edges = np.histogram(data, bins)
    if max_bins is not None and len(counts) > max_bins:
        starts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    used = np.flatnonzero(counts)
    if not len(used):
        raise ValueError(f"The histogram {name!r} has no value that lies in a bin.")
    # Only right edges are stored, so an empty bin in front gives the first one its left edge.
    first, end = used[0], used[-1] + 1
    moments = data.min(), data.max(), data.size, data.sum(), data @ data
    return histogram_raw(name, *moments, edges[first : end + 1], [0, *counts[first:end]])


def histogram_raw(
    name: str,
    min: Any,
    max: Any,
    num: Any,
    sum: Any,
    sum_squares: Any,
    bucket_limits: Any,
    bucket_counts: Any,
) -> Any:
    if len(bucket_limits) != len(bucket_counts):
        raise ValueError(f"There are {len(bucket_limits)} limits, but {len(bucket_counts)} counts.")
    fields = {"min": min, "max": max, "num": num, "sum": sum, "sum_squares": sum_squares}
    fields |= {"bucket_limit": bucket_limits, "bucket": bucket_counts}
    return _summary(name, histo={key: as_array(x).tolist() for key, x in fields.items()})


def _image_summary(tag: str, picture: Any, content: bytes) -> Any:
    size = {"height": picture.height, "width": picture.width, "colorspace": len(picture.mode)}
    return _summary(tag, image={**size, "encoded_image_string": content})


def image(tag: str, tensor: Any, rescale: float = 1, dataformats: str = "NCHW") -> Any:
    return image_boxes(tag, tensor, [], rescale, dataformats)


def image_boxes(
    tag: str,
    tensor_image: Any,
    tensor_boxes: Any,
    rescale: float = 1,
    dataformats: str = "CHW",
    labels: Any = None,
) -> Any:
    picture = _images.grid(_images.as_batch(tensor_image, dataformats))
    _images.draw_boxes(picture, tensor_boxes, labels)
    size = int(picture.width * rescale), int(picture.height * rescale)
    return _image_summary(tag, picture, _images.encoded(picture.resize(size)))


def video(tag: str, tensor: Any, fps: float = 4) -> Any:
    """[N, T, C, H, W] as a GIF, with the clips side by side."""
    clips = as_array(tensor)
    if clips.ndim != 5:
        raise ValueError(f"A video is [N, T, C, H, W], but got {clips.shape}.")
    first, *rest = (_images.grid(_images.as_batch(x, "NCHW")) for x in clips.swapaxes(0, 1))
    options = {"save_all": True, "append_images": rest, "duration": 1000 / fps, "loop": 0}
    return _image_summary(tag, first, _images.encoded(first, "GIF", **options))


def audio(tag: str, tensor: Any, sample_rate: int = 44100) -> Any:
    """One channel. Samples are clipped to [-1, 1]."""
    samples = as_array(tensor).squeeze()
    if samples.ndim != 1:
        raise ValueError(f"Audio is one channel of samples, but got shape {samples.shape}.")
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, sample_rate, len(samples), "NONE", ""))
        sound.writeframes((samples.astype(np.float32).clip(-1, 1) * 32767).astype("i2").tobytes())
    fields = {"sample_rate": sample_rate, "num_channels": 1, "length_frames": len(samples)}
    content = {"encoded_audio_string": file.getvalue(), "content_type": "audio/wav"}
    return _summary(tag, audio=fields | content)


def pr_curve(
    tag: str, labels: Any, predictions: Any, num_thresholds: int = 127, weights: Any = None
) -> Any:
    count, truth = min(num_thresholds, MAX_THRESHOLDS), as_array(labels).astype(np.float64)
    levels = np.floor(as_array(predictions) * (count - 1))
    weights = 1 if weights is None else as_array(weights)
    tp, fp = (
        np.histogram(levels, count, (0, count - 1), weights=each * weights)[0][::-1].cumsum()[::-1]
        for each in (truth, 1 - truth)
    )
    precision, recall = tp / np.maximum(tp + fp, 1e-7), tp / max(tp[0], 1e-7)
    return pr_curve_raw(tag, tp, fp, fp[0] - fp, tp[0] - tp, precision, recall, count)


def pr_curve_raw(
    tag: str,
    tp: Any,
    fp: Any,
    tn: Any,
    fn: Any,
    precision: Any,
    recall: Any,
    num_thresholds: int = 127,
    weights: Any = None,
) -> Any:
    if weights is not None:
        raise ValueError("A raw curve's counts must already be weighted.")
    rows = np.array([as_array(x) for x in (tp, fp, tn, fn, precision, recall)], np.float32)
    metadata = _metadata("pr_curve", "", "", min(num_thresholds, MAX_THRESHOLDS))
    return _tensor_summary(tag, rows, metadata)


def mesh(tag: str, vertices: Any, colors: Any, faces: Any, config_dict: Any) -> Any:
    plugin = tensorboard("plugins.mesh.metadata")
    kinds = tensorboard("plugins.mesh.plugin_data_pb2").MeshPluginData
    given = {kinds.VERTEX: vertices, kinds.FACE: faces, kinds.COLOR: colors}
    parts = {kind: as_array(x).astype(np.float32) for kind, x in given.items() if x is not None}
    components, config = plugin.get_components_bitmask(list(parts)), json.dumps(config_dict or {})
    message = tensorboard("compat.proto.summary_pb2").Summary()
    for kind, x in parts.items():
        metadata = _metadata("mesh", tag, None, kind, components, x.shape, None, config)
        message.MergeFrom(_tensor_summary(plugin.get_instance_name(tag, kind), x, metadata))
    return message


def custom_scalars(layout: Mapping[str, Mapping[str, Any]]) -> Any:
    """`layout[category][title]` is ("Multiline", tags) or ("Margin", [value, lower, upper])."""

    def chart(title: str, kind: str, tags: list[str]) -> dict[str, Any]:
        if kind != "Margin":
            return {"title": title, "multiline": {"tag": tags}}
        if len(tags) != 3:
            raise ValueError(f"A margin chart has a value and two bounds, but got {tags}.")
        series = dict(zip(("value", "lower", "upper"), tags, strict=True))
        return {"title": title, "margin": {"series": [series]}}

    categories = [
        {"title": category, "chart": [chart(title, *each) for title, each in charts.items()]}
        for category, charts in layout.items()
    ]
    message = tensorboard("plugins.custom_scalar.layout_pb2").Layout(category=categories)
    tag = tensorboard("plugins.custom_scalar.metadata").CONFIG_SUMMARY_TAG
    return _tensor_summary(tag, message.SerializeToString(), _metadata("custom_scalar"))


def hparams(
    hparam_dict: Any = None, metric_dict: Any = None, hparam_domain_discrete: Any = None
) -> tuple[Any, Any, Any]:
    """The summaries of an experiment, of its session's start, and of that session's end."""
    domains = hparam_domain_discrete or {}
    if not all(isinstance(each, dict) for each in (hparam_dict, metric_dict, domains)):
        raise TypeError("Hyperparameters, metrics and domains must each be a dict.")
    if unknown := domains.keys() - hparam_dict.keys():
        raise TypeError(f"There are domains for {sorted(unknown)}, which are no hyperparameters.")
    values = {name: _hparam(name, x) for name, x in hparam_dict.items() if x is not None}
    infos = []
    for name, value in values.items():
        kind = "DATA_TYPE_STRING" if "string_value" in value else "DATA_TYPE_FLOAT64"
        infos.append({"name": name, "type": kind})
        if name in domains:
            choices = tensorboard("plugins.hparams.api_pb2").HParamInfo().domain_discrete
            choices.extend([x if isinstance(x, str) else float(x) for x in domains[name]])
            infos[-1]["domain_discrete"] = choices
    metrics = [{"name": {"tag": name}} for name in metric_dict]
    tags = tensorboard("plugins.hparams.metadata")

    def summary(tag: str, **content: Any) -> Any:
        data = tensorboard("plugins.hparams.plugin_data_pb2").HParamsPluginData(**content)
        return _summary(tag, metadata=_metadata("hparams", data))

    return (
        summary(tags.EXPERIMENT_TAG, experiment={"hparam_infos": infos, "metric_infos": metrics}),
        summary(tags.SESSION_START_INFO_TAG, session_start_info={"hparams": values}),
        summary(tags.SESSION_END_INFO_TAG, session_end_info={"status": "STATUS_SUCCESS"}),
    )


def _hparam(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"string_value": value}
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return {"number_value": float(as_array(value).item())}
    raise ValueError(f"The hyperparameter {name!r} must be a number or a string, not {value!r}.")


publish_module(globals())
