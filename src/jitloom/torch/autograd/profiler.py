"""The older interface of `torch.profiler`."""

from __future__ import annotations

from typing import Any

from jitloom.torch._compat.absent import publish_module
from jitloom.torch.profiler import profiler as _newer
from jitloom.torch.profiler._events import EventList as EventList
from jitloom.torch.profiler._events import FunctionEvent as FunctionEvent
from jitloom.torch.profiler.profiler import record_function as record_function


class profile(_newer.profile):  # noqa: N801
    def __init__(
        self,
        enabled: bool = True,
        *,
        use_cuda: bool = False,
        use_device: str | None = None,
        use_cpu: bool = True,
        **options: Any,
    ) -> None:
        kinds = _newer.ProfilerActivity
        activities = [kinds.CPU] * use_cpu + [kinds.CUDA] * (use_cuda or use_device == "cuda")
        super().__init__(activities=activities, **options)
        self.enabled = enabled

    def __enter__(self) -> Any:
        return super().__enter__() if self.enabled else None

    @property
    def function_events(self) -> EventList:
        return self.events()

    @property
    def self_cpu_time_total(self) -> float:
        return self.events().self_cpu_time_total

    def total_average(self) -> FunctionEvent:
        return self.events().total_average()

    def table(self, *args: Any, **options: Any) -> str:
        return self.events().table(*args, **options)

    def __str__(self) -> str:
        return repr(self) if self._events is None else self.table()


publish_module(globals(), "EventList", "FunctionEvent", "record_function")
