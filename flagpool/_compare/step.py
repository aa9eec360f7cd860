"""How long a step takes the GPU and the host once it is warm, from one run of it that may be its first."""

import itertools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

_LAUNCH = 10.0  # microseconds of the host for one, if the step has none but flagpool's to go by
_STALL = 4  # times the usual gap between two launches. A longer one is a wait, or happens only the first time


class Step(NamedTuple):
    gpu: float  # seconds
    host: float

    @property
    def seconds(self) -> float:
        """The host runs ahead of the GPU, so the slower of the two sets the pace."""
        return max(self)


def profiled(step: Callable[[], object]) -> Step | None:
    """None if the profiler cannot see the GPU."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        step()
        torch.cuda.synchronize()
    events = profiler.events()
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    is_ours = {event.id: event.name.startswith("flagpool_") for event in kernels}
    calls = [event for event in events if event.device_type == DeviceType.CPU and event.name.startswith(("cu", "hip"))]
    launches = sorted((event.time_range.start, is_ours[event.id]) for event in calls if event.id in is_ours)
    # While it is recorded, each call of ours takes the long way through Python.
    gaps = [start - before for (before, _), (start, ours) in itertools.pairwise(launches) if not ours] or [_LAUNCH]
    longest = _STALL * statistics.median(gaps)
    host = len(launches) * statistics.fmean(min(gap, longest) for gap in gaps)
    busy = end = 0.0
    for span in sorted((event.time_range for event in kernels), key=lambda span: span.start):
        busy, end = busy + max(span.end - max(span.start, end), 0), max(span.end, end)
    return Step(1e-6 * busy, 1e-6 * host) if kernels else None
