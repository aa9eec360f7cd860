"""What a step asks of the host and of the GPU once it is warm, from one run of it that may be its first."""

import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

_STALL = 4  # times the usual gap between two launches. A longer one happens only the first time


class Work(NamedTuple):
    host: float = 0.0  # seconds, until it is launched
    gpu: float = 0.0
    is_awaited: bool = False


class Sighting(NamedTuple):
    """Of one of flagpool's calls: just after its kernels were launched, or just before it was handed back."""

    time: float  # by `perf_counter`
    call: Hashable


Step = list[Work | Sighting]


def filled(step: Step, calls: Mapping[Any, Work]) -> list[Work]:
    return [calls.get(each.call, Work()) if isinstance(each, Sighting) else each for each in step]


def seconds(works: Iterable[Work]) -> float:
    """From an idle GPU until it has finished. The host runs ahead, except where it waits."""
    host = gpu = 0.0
    for work in works:
        host += work.host
        gpu = max(gpu, host) + work.gpu
        host = gpu if work.is_awaited else host
    return gpu


def profiled(step: Callable[[], object], sightings: Sequence[Sighting] = ()) -> Step | None:
    """None if the profiler cannot see the GPU. `sightings` grows while the step runs."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        torch.cuda.synchronize()  # after its first event, the profiler takes milliseconds to get a buffer
        torch.cuda.synchronize()  # its end ties the two clocks together
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
    return from_events(profiler.events(), [Sighting(each.time - start, each.call) for each in sightings])


def from_events(events: Sequence[Any], sightings: Sequence[Sighting]) -> Step | None:
    """A sighting stands for its call. What the recording itself cost, on the long way through Python, is left out."""
    kernels = [it for it in events if it.device_type == DeviceType.CUDA and not it.is_user_annotation]
    busy, ours = _busy(kernels), {it.id for it in kernels if it.name.startswith("flagpool_")}
    calls = [it for it in events if it.device_type == DeviceType.CPU and it.name.startswith(("cu", "hip"))]
    calls = sorted((it for it in calls if it.id in busy or it.name.endswith("Synchronize")), key=_start)
    if not kernels or len(calls) < 2:
        return None
    _wait_for_a_buffer, wait_that_ties_the_clocks, *calls = calls
    step: Step = []
    origin = before = wait_that_ties_the_clocks.time_range.end
    unseen = list(reversed(sightings))
    for call in calls:
        while unseen and origin + 1e6 * unseen[-1].time < _start(call):
            step.append(unseen.pop())
            before = _start(call)
        if call.id not in busy:
            step.append(Work(is_awaited=True))
        elif call.id not in ours or "Graph" in call.name:  # the calls in a graph are not sighted again
            step.append(Work(1e-6 * (_start(call) - before), 1e-6 * busy[call.id]))
        before = _start(call) if call.id in busy and "Memcpy" not in call.name else call.time_range.end
    longest = _STALL * statistics.median([it.host for it in step if isinstance(it, Work) and it.host] or [0])
    return [it._replace(host=min(it.host, longest)) if isinstance(it, Work) else it for it in step]


def _busy(kernels: Sequence[Any]) -> dict[int, float]:
    """The GPU's microseconds by launch. That of a graph has many kernels, and those of two streams can overlap."""
    busy, end = dict[int, float](), 0.0
    for kernel in sorted(kernels, key=_start):
        busy[kernel.id] = busy.get(kernel.id, 0) + max(kernel.time_range.end - max(_start(kernel), end), 0)
        end = max(kernel.time_range.end, end)
    return busy


def _start(event: Any) -> float:
    return event.time_range.start
