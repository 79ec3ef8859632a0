"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import fft as frames
from jitloom.torch import fft
from jitloom.torch._ops.autocast import CPU_FP32
from jitloom.torch._ops.registry import FUNCTIONS
from jitloom.torch._tensor.memory_formats import is_reordered, with_axis_order
from jitloom.torch._tensor.recording import record_linear
from jitloom.torch._tensor.tensor import Tensor


def _window_and_hop(
    who: str, x: Tensor, n_fft: int, hop: int | None, length: int | None, window: Tensor | None
) -> tuple[Tensor, int]:
    hop, length = n_fft // 4 if hop is None else hop, n_fft if length is None else length
    window = x.real.new_ones(max(length, 0)) if window is None else window
    if hop < 1 or not 0 < length <= n_fft or window.shape != (length,):
        raise ShapeError(
            f"{who} needs a positive hop_length, and a window of win_length up to n_fft, but got "
            f"{hop}, shape {list(window.shape)}, {length} and {n_fft}."
        )
    before, after = (n_fft - length) // 2, (n_fft - length + 1) // 2
    return FUNCTIONS["cat"]([window.new_zeros(before), window, window.new_zeros(after)]), hop


@CPU_FP32
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Tensor:
    """The spectra of overlapping frames of [batch, time] or [time], as [..., frequency, frame]."""
    window, hop = _window_and_hop("stft", input, n_fft, hop_length, win_length, window)
    margin = n_fft // 2 if center else 0
    segments = record_linear(
        frames.stft_frames, input, width=n_fft, hop=hop, margin=margin, mode=pad_mode
    )
    segments = segments * window
    if not center and input.ndim == 2 and is_reordered(input):
        across, along = input.stride()
        if 0 < across < hop * along:  # the frames are a view of the signals, which are interleaved
            with_axis_order(segments, (1, 0, 2))
    if return_complex is None and not segments.is_complex():
        raise ShapeError("stft of a real signal needs return_complex=True or False.")
    is_half = not segments.is_complex() if onesided is None else onesided
    spectra = (fft.rfft if is_half else fft.fft)(segments, norm="ortho" if normalized else None).mT
    return FUNCTIONS["view_as_real"](spectra) if return_complex is False else spectra


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is nearest to `input`."""
    window, hop = _window_and_hop("istft", input, n_fft, hop_length, win_length, window)
    bins = input.shape[-2] if input.ndim in (2, 3) and input.is_complex() else None
    is_half = bins != n_fft if onesided is None else onesided
    if bins != (n_fft // 2 + 1 if is_half else n_fft) or (is_half and return_complex):
        raise ShapeError(
            f"istft needs a complex [batch, frequency, frame] that suits n_fft={n_fft}, and all "
            f"frequencies for a complex result, but got {input.dtype} of {list(input.shape)}."
        )
    invert, count = fft.ifft if return_complex else fft.irfft, input.shape[-1]
    segments = invert(input.mT, n_fft, norm="ortho" if normalized else None) * window
    start, whole = n_fft // 2 if center else 0, n_fft + hop * (count - 1)
    length = whole - 2 * start if length is None else length
    span = {"hop": hop, "start": start, "length": length}
    envelope = record_linear(frames.overlap_add, window.square().expand(count, n_fft), **span)
    if (envelope[: whole - start].abs() < 1e-11).any():
        raise ShapeError("istft cannot invert this window: it leaves some samples uncovered.")
    signal = record_linear(frames.overlap_add, segments, **span)
    return signal / envelope.masked_fill(envelope.eq(0), 1)
