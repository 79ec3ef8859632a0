"""Anomaly detection: backward passes run op by op, and stop at the first NaN."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar


class set_detect_anomaly:  # noqa: N801
    """Takes effect as soon as it is made, and ends with its `with` block if it has one."""

    _settings: ClassVar[tuple[bool, bool]] = False, True

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._outer, set_detect_anomaly._settings = self._settings, (mode, check_nan)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        set_detect_anomaly._settings = self._outer


def detect_anomaly(check_nan: bool = True) -> set_detect_anomaly:
    return set_detect_anomaly(True, check_nan)


def is_anomaly_enabled() -> bool:
    return set_detect_anomaly._settings[0]


def watching() -> AbstractContextManager[None]:
    if not all(set_detect_anomaly._settings):
        return nullcontext()
    from jitloom.insight import detect_nan  # noqa: PLC0415 - keeps the import of torch quick

    return detect_nan()
