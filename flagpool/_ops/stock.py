"""What is known of PyTorch's own CUDA kernels: where they are wrong, and about how long they take."""

import math
from typing import NamedTuple

import torch

from flagpool._lowering.tiling import Tiling
from flagpool._ops.calls import Call
from flagpool._ops.layouts import innermost_channels
from flagpool._ops.operators import Form
from flagpool._problem.problem import Problem
from flagpool._schedule import estimate
from flagpool._schedule.device import H100, Device
from flagpool._schedule.plan import Plan
from flagpool._schedule.traversals import factor


class _Prices(NamedTuple):
    cell: float  # picoseconds for each that is read or written
    visit: float  # and for each cell of each window
    wait: float = 0  # nanoseconds for each cell of one window, where a thread takes a whole large one


class _Kernels(NamedTuple):
    forward: _Prices
    backward: _Prices

    def of(self, call: Call) -> _Prices:
        return self.backward if call.operator.backward else self.forward


class _Least(NamedTuple):
    """The bounds on a filter's time, of which the greatest holds."""

    work: _Kernels  # by the cells that it writes, and by its products
    trial: float = 0  # picoseconds for each weight at each cell that a backward writes, even if a stride skips it
    reading: float = 0  # times ours. A stride leaves few cells to write, but they must still be read


# Fitted to the benchmark's rows, most of which they give within a factor of 3.
_POOLS = {
    "avg_pool2d": _Kernels(_Prices(2.6, 0.4, 20), _Prices(12, 1.3)),
    "avg_pool3d": _Kernels(_Prices(5.6, 0.7, 150), _Prices(1.9, 2.7, 100)),
    "max_pool2d": _Kernels(_Prices(2.2, 0.9, 20), _Prices(7.3, 0.5)),
    "max_pool3d": _Kernels(_Prices(2.5, 1.0, 20), _Prices(3.2, 0.1)),
    "adaptive_avg_pool2d": _Kernels(_Prices(3.7, 1.0, 70), _Prices(7.3, 3.5, 6)),
    "adaptive_avg_pool3d": _Kernels(_Prices(10, 0.9, 80), _Prices(25, 0, 20)),
    "adaptive_max_pool2d": _Kernels(_Prices(11, 0, 65), _Prices(0.9, 2.2)),
    "adaptive_max_pool3d": _Kernels(_Prices(15, 0, 40), _Prices(0, 0.9)),
}
_MEAN = _Kernels(_Prices(1.2, 0), _Prices(1.2, 0))

# About the least that any of 1,700 filters took on an H100.
_TUNED = _Least(_Kernels(_Prices(0.7, 0.13), _Prices(1.5, 0.06)))  # the layers of networks, in channels-last
_CHANNELS_LAST = _Least(_Kernels(_Prices(9, 0.55), _Prices(4.5, 0.5)), trial=0.4, reading=1.9)  # any other window
_TUNED_FOR_HALVES = _Least(_Kernels(_Prices(1.4, 0.125), _Prices(2.5, 0.11)))
_MATRICES = _Least(_Kernels(_Prices(2.9, 0.06), _Prices(8, 0.18)))  # many filters of each channel
_VOLUME = _Least(_Kernels(_Prices(15, 1), _Prices(145, 5)))  # one filter of one channel
_DEPTHWISE = _Least(_Kernels(_Prices(7, 0.26), _Prices(6.6, 0.4)), trial=0.45)
_DEPTHWISE_3D = _Least(_Kernels(_Prices(7, 0.35), _Prices(14, 0.2)), trial=1.7)
_UNROLLED_3D = _DEPTHWISE_3D._replace(trial=0.5)  # 3x3x3
_TUNED_SIDES, _MANY_FILTERS = ([3, 3], [5, 5], [7, 7]), 8
_TENSOR_CORE_FILTERS = 32  # from which each further one comes nearly free
_MARGIN, _WORTH_COMPILING = 1.35, 3e-6


def needs_no_help(call: Call) -> bool:
    """Whether the call can go to stock as it is. `_torch/stock.py` helps the others."""
    if call.operator.name == "avg_pool2d_backward" and any(call.options.padding):
        return innermost_channels(call.operator, call.input, False) is None
    return not (call.operator.backward and call.operator.form == Form.OFFSETS)


def seconds_saved(call: Call, problem: Problem, device: Device) -> float:
    """Roughly, by any plan. A forward that saves offsets commits its backward, so it gets the mean of the two."""
    operator, ours = call.operator, _about_ours(problem, device)
    if problem.reduction.filters:
        return _least_for_a_filter(call, problem, device) - ours
    both = _MEAN if operator.form == Form.MEAN else _POOLS[operator.family.name]
    chosen = both if operator.form == Form.OFFSETS else [both.of(call)]
    windows = [w.transposed() for w in problem.windows] if operator.backward else problem.windows
    cells, outputs = math.prod([w.taps for w in windows]), math.prod([w.size for w in windows])
    share = device.multiprocessors / H100.multiprocessors
    waits = cells * (operator.family.is_adaptive or any(w.is_whole and w.source > 1 for w in windows))
    busy = [(it.cell * (problem.inputs + problem.outputs) + it.visit * cells * outputs) / share for it in chosen]
    return sum(max(1e-12 * ps, 1e-9 * it.wait * waits) for ps, it in zip(busy, chosen, strict=True)) / len(busy) - ours


def _about_ours(problem: Problem, device: Device) -> float:
    """Less the launch, which stock has too."""
    least = estimate.least_seconds(problem.bytes_read * problem.share_read, problem.bytes_written, device)
    return 1.2 * (least - estimate.least_seconds(0, 0, device))


def may_be_slower(call: Call, problem: Problem, device: Device) -> bool:
    """Than the best that a filter's plan could be. It spares a search."""
    return _is_clearly_over(_least_for_a_filter(call, problem, device), _about_ours(problem, device))


def is_clearly_slower(call: Call, problem: Problem, made: Plan, device: Device) -> bool:
    """Than that plan, whatever the weights are."""
    by_factors = made.passes[0].strategy == "factor"
    ours = factor.seconds_unfactored(made.passes, device) if by_factors else made.seconds
    direct = estimate.count(Tiling(*factor.direct_gather(made.passes)), device)
    ours = max(ours, estimate.seconds_in_the_banks(direct, device))
    return _is_clearly_over(_least_for_a_filter(call, problem, device), ours - estimate.least_seconds(0, 0, device))


def _is_clearly_over(theirs: float, ours: float) -> bool:
    return theirs > _MARGIN * ours + _WORTH_COMPILING


def _least_for_a_filter(call: Call, problem: Problem, device: Device) -> float:
    assert call.weight
    (filters, _, *sides), channels, backward = call.weight.shape, call.input.shape[1], call.operator.backward
    least, each = _filter_bounds(call, sides, filters // channels), filters / channels
    prices, weights = least.work.of(call), math.prod(sides) * min(_TENSOR_CORE_FILTERS / each, 1)
    work = prices.cell * problem.outputs + prices.visit * (problem.inputs if backward else problem.outputs) * weights
    picoseconds = max(work, least.trial * problem.outputs * each * weights * backward)
    reading = least.reading * _about_ours(problem, device)
    return max(1e-12 * picoseconds * H100.multiprocessors / device.multiprocessors, reading)


def _filter_bounds(call: Call, sides: list[int], filters_of_a_channel: int) -> _Least:
    is_alone, options = call.input.shape[1] == 1, call.options
    is_plain, stride = filters_of_a_channel == max(options.dilation) == 1, max(options.stride)
    if filters_of_a_channel >= _MANY_FILTERS and (is_alone or call.is_channels_last):
        return _MATRICES
    if is_alone:
        return _VOLUME if len(sides) == 3 and filters_of_a_channel == stride == 1 else _DEPTHWISE
    if call.is_channels_last:
        return _TUNED if is_plain and stride <= 2 and sides in _TUNED_SIDES else _CHANNELS_LAST
    if len(sides) == 3:
        return _UNROLLED_3D if sides == [3, 3, 3] else _DEPTHWISE_3D
    return _TUNED_FOR_HALVES if is_plain and stride == 1 and call.input.dtype == torch.float16 else _DEPTHWISE
