"""What is known of PyTorch's own CUDA kernels: where they are wrong, and about how long they take."""

import math
from typing import NamedTuple

from flagpool._ops.calls import Call
from flagpool._ops.layouts import innermost_channels
from flagpool._ops.operators import Form
from flagpool._problem.problem import Problem
from flagpool._schedule import estimate
from flagpool._schedule.device import H100, Device
from flagpool._schedule.plan import Plan


class _Prices(NamedTuple):
    """Fitted to the benchmark's rows. Nine calls in ten are within a factor of 4."""

    cell: float  # picoseconds for each that is read or written
    visit: float  # and for each cell of each window
    wait: float = 0  # nanoseconds for each cell of one window, where a thread takes a whole large one


_POOLS = {  # forward, then backward
    "avg_pool2d": (_Prices(2.6, 0.4, 20), _Prices(12, 1.3)),
    "avg_pool3d": (_Prices(5.6, 0.7, 150), _Prices(1.9, 2.7, 100)),
    "max_pool2d": (_Prices(2.2, 0.9, 20), _Prices(7.3, 0.5)),
    "max_pool3d": (_Prices(2.5, 1.0, 20), _Prices(3.2, 0.1)),
    "adaptive_avg_pool2d": (_Prices(3.7, 1.0, 70), _Prices(7.3, 3.5, 6)),
    "adaptive_avg_pool3d": (_Prices(10, 0.9, 80), _Prices(25, 0, 20)),
    "adaptive_max_pool2d": (_Prices(11, 0, 65), _Prices(0.9, 2.2)),
    "adaptive_max_pool3d": (_Prices(15, 0, 40), _Prices(0, 0.9)),
}
_MEAN = _Prices(1.2, 0)


def needs_no_help(call: Call) -> bool:
    """Whether the call can go to stock as it is. `_torch/stock.py` helps the others."""
    if call.operator.name == "avg_pool2d_backward" and any(call.options.padding):
        return innermost_channels(call.operator, call.input, False) is None
    return not (call.operator.backward and call.operator.form == Form.OFFSETS)


def seconds_saved(call: Call, problem: Problem, device: Device) -> float:
    """Roughly, by any plan. A forward that saves offsets commits its backward, so it gets the mean of the two."""
    operator, ours = call.operator, _about_ours(problem, device)
    if problem.reduction.filters:
        return 0
    both = (_MEAN,) if operator.form == Form.MEAN else _POOLS[operator.family.name]
    chosen = both if operator.form == Form.OFFSETS else [both[operator.backward]]
    windows = [w.transposed() for w in problem.windows] if operator.backward else problem.windows
    cells, outputs = math.prod([w.taps for w in windows]), math.prod([w.size for w in windows])
    share = device.multiprocessors / H100.multiprocessors
    waits = cells * (operator.family.is_adaptive or any(w.is_whole and w.source > 1 for w in windows))
    busy = [(it.cell * (problem.inputs + problem.outputs) + it.visit * cells * outputs) / share for it in chosen]
    return sum(max(1e-12 * ps, 1e-9 * it.wait * waits) for ps, it in zip(busy, chosen, strict=True)) / len(busy) - ours


def _about_ours(problem: Problem, device: Device) -> float:
    """Less the launch, which stock has too."""
    least = estimate.least_seconds(problem.bytes_read, problem.bytes_written, device)
    return 1.3 * (least - estimate.least_seconds(0, 0, device))


def may_be_slower(call: Call, problem: Problem, device: Device) -> bool:
    return True


def is_clearly_slower(call: Call, problem: Problem, made: Plan, device: Device) -> bool:
    return True
