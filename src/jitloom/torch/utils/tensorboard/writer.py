"""Writers of event files."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias
from urllib.parse import quote

from jitloom.torch._compat.absent import publish_module
from jitloom.torch.utils.tensorboard import _graph, _images, summary
from jitloom.torch.utils.tensorboard._library import as_array, tensorboard, write_file

Step: TypeAlias = int | None
Time: TypeAlias = float | None


def _event(**fields: Any) -> Any:
    return tensorboard("compat.proto.event_pb2").Event(**fields)


class FileWriter:
    """One event file, which a thread writes."""

    def __init__(
        self, log_dir: Any, max_queue: int = 10, flush_secs: float = 120, filename_suffix: str = ""
    ) -> None:
        writer = tensorboard("summary.writer.event_file_writer").EventFileWriter
        self.event_writer = writer(str(log_dir), max_queue, flush_secs, filename_suffix)

    def get_logdir(self) -> str:
        return str(self.event_writer.get_logdir())

    def add_event(self, event: Any, step: Step = None, walltime: Time = None) -> None:
        event.step = event.step if step is None else int(step)
        event.wall_time = time.time() if walltime is None else walltime
        self.event_writer.add_event(event)

    def add_summary(self, summary: Any, global_step: Step = None, walltime: Time = None) -> None:
        self.add_event(_event(summary=summary), global_step, walltime)

    def flush(self) -> None:
        self.event_writer.flush()

    def close(self) -> None:
        self.event_writer.close()


class SummaryWriter:
    """Logs into `log_dir`, by default a new folder under runs/ whose name ends in `comment`.

    TensorBoard hides what earlier writers logged there from `purge_step` on. Logging after `close`
    begins a new file.
    """

    def __init__(
        self,
        log_dir: Any = None,
        comment: str = "",
        purge_step: Step = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        stamp = time.strftime("%b%d_%H-%M-%S")
        self.log_dir = log_dir or f"runs/{stamp}_{socket.gethostname()}{comment}"
        self.max_queue, self.flush_secs = max_queue, flush_secs
        self.filename_suffix = filename_suffix
        self.all_writers: dict[str, FileWriter] = {}
        self._embeddings: dict[str, dict[str, Any]] = {}
        writer = self._get_file_writer()
        if purge_step is not None:
            writer.add_event(_event(file_version="brain.Event:2"), purge_step)
            writer.add_event(_event(session_log={"status": "START"}), purge_step)

    def _get_file_writer(self, run: str = "") -> FileWriter:
        folder = f"{self.log_dir}/{run}" if run else str(self.log_dir)
        if folder not in self.all_writers:
            options = self.max_queue, self.flush_secs, self.filename_suffix
            self.all_writers[folder] = FileWriter(folder, *options)
        return self.all_writers[folder]

    @property
    def file_writer(self) -> FileWriter | None:
        return self.all_writers.get(str(self.log_dir))

    def get_logdir(self) -> Any:
        return self.log_dir

    def flush(self) -> None:
        for writer in self.all_writers.values():
            writer.flush()

    def close(self) -> None:
        while self.all_writers:
            self.all_writers.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _add(self, message: Any, step: Step = None, walltime: Time = None) -> None:
        self._get_file_writer().add_summary(message, step, walltime)

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Step = None,
        walltime: Time = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        message = summary.scalar(tag, scalar_value, None, new_style, double_precision)
        self._add(message, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        """Each is a run of its own, so that they share a chart."""
        for name, value in tag_scalar_dict.items():
            writer = self._get_file_writer(f"{main_tag.replace('/', '_')}_{name}")
            writer.add_summary(summary.scalar(main_tag, value), global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: dict[str, Any],
        metric_dict: dict[str, Any],
        hparam_domain_discrete: dict[str, list[Any]] | None = None,
        run_name: str | None = None,
        global_step: Step = None,
    ) -> None:
        messages = summary.hparams(hparam_dict, metric_dict, hparam_domain_discrete)
        metrics = [summary.scalar(name, value) for name, value in metric_dict.items()]
        with SummaryWriter(f"{self.log_dir}/{run_name or time.time()}") as run:
            for message in (*messages, *metrics):
                run._add(message, global_step)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Step = None, walltime: Time = None
    ) -> None:
        self._add(summary.tensor_proto(tag, tensor), global_step, walltime)

    def add_text(
        self, tag: str, text_string: str, global_step: Step = None, walltime: Time = None
    ) -> None:
        self._add(summary.text(tag, text_string), global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Step = None,
        bins: Any = "tensorflow",
        walltime: Time = None,
        max_bins: int | None = None,
    ) -> None:
        bins = summary.DEFAULT_BINS if isinstance(bins, str) and bins == "tensorflow" else bins
        self._add(summary.histogram(tag, values, bins, max_bins), global_step, walltime)

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        figures = min, max, num, sum, sum_squares, bucket_limits, bucket_counts
        self._add(summary.histogram_raw(tag, *figures), global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Step = None,
        walltime: Time = None,
        dataformats: str = "CHW",
    ) -> None:
        self._add(summary.image(tag, img_tensor, 1, dataformats), global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Step = None,
        walltime: Time = None,
        dataformats: str = "NCHW",
    ) -> None:
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Step = None,
        walltime: Time = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Any = None,
    ) -> None:
        message = summary.image_boxes(tag, img_tensor, box_tensor, rescale, dataformats, labels)
        self._add(message, global_step, walltime)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Step = None,
        close: bool = True,
        walltime: Time = None,
    ) -> None:
        figures = figure if isinstance(figure, list) else [figure]
        pictures = [_images.rendered(each, close) for each in figures]
        self.add_image(tag, pictures, global_step, walltime, "NHWC")

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Step = None,
        fps: float = 4,
        walltime: Time = None,
    ) -> None:
        self._add(summary.video(tag, vid_tensor, fps), global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Step = None,
        sample_rate: int = 44100,
        walltime: Time = None,
    ) -> None:
        self._add(summary.audio(tag, snd_tensor, sample_rate), global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: Time = None,
    ) -> None:
        message = summary.pr_curve(tag, labels, predictions, num_thresholds, weights)
        self._add(message, global_step, walltime)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: Time = None,
    ) -> None:
        positives = true_positive_counts, false_positive_counts
        rows = *positives, true_negative_counts, false_negative_counts, precision, recall
        self._add(summary.pr_curve_raw(tag, *rows, num_thresholds, weights), global_step, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Any = None,
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        self._add(summary.mesh(tag, vertices, colors, faces, config_dict), global_step, walltime)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Any]]) -> None:
        self._add(summary.custom_scalars(layout))

    def add_custom_scalars_multilinechart(
        self, tags: list[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ("Multiline", tags)}})

    def add_custom_scalars_marginchart(
        self, tags: list[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ("Margin", tags)}})

    def add_graph(
        self,
        model: Any,
        input_to_model: Any = None,
        verbose: bool = False,
        use_strict_trace: bool = True,
    ) -> None:
        """The calls of one run. Any containers may be among its results, however strict."""
        graph = _graph.graph(model, input_to_model)
        if verbose:
            print(graph)
        self._get_file_writer().add_event(_event(graph_def=graph.SerializeToString()))

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Step = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """Points for the projector, each with a label or a row of them, and an image."""
        points, step = as_array(mat), f"{int(global_step or 0):05}"
        if points.ndim != 2:
            raise ValueError(f"An embedding is [points, features], but got {points.shape}.")
        for what, each in (("labels", metadata), ("images", label_img)):
            if each is not None and len(each) != len(points):
                raise ValueError(f"There are {len(points)} points, but {len(each)} {what}.")
        folder = f"{step}/{quote(tag, safe=' ')}"
        files = {"tensors.tsv": _tab_separated(points.tolist())}
        info: dict[str, Any] = {"tensor_path": f"{folder}/tensors.tsv"}
        if metadata is not None:
            labels = metadata.tolist() if hasattr(metadata, "tolist") else metadata
            rows = [metadata_header, *labels] if metadata_header else [[x] for x in labels]
            files["metadata.tsv"] = _tab_separated(rows)
            info["metadata_path"] = f"{folder}/metadata.tsv"
        if label_img is not None:
            batch, side = _images.as_batch(label_img, "NCHW"), math.ceil(len(points) ** 0.5)
            files["sprite.png"] = _images.encoded(_images.grid(batch, side, side))
            size = batch.shape[2], batch.shape[1]
            info["sprite"] = {"image_path": f"{folder}/sprite.png", "single_image_dim": size}
        for name, content in files.items():
            write_file(str(self.log_dir), f"{folder}/{name}", content)
        self._embeddings[folder] = {"tensor_name": f"{tag}:{step}", **info}
        projector = tensorboard("plugins.projector")
        config = projector.ProjectorConfig(embeddings=self._embeddings.values())
        projector.visualize_embeddings(str(self.log_dir), config)


def _tab_separated(rows: Sequence[Sequence[Any]]) -> bytes:
    """The format has no quoting, so a tab or a line break within a label is written escaped."""
    if len({len(row) for row in rows}) > 1:
        raise ValueError("Each row of labels must be as long as metadata_header.")
    escapes = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})
    lines = ("\t".join(str(cell).translate(escapes) for cell in row) + "\n" for row in rows)
    return "".join(lines).encode()


publish_module(globals())
