"""The reductions `max` and `route`: max pooling, forward and backward.

ATen scans a window in order. The first maximum wins, unless there is a NaN: then the last NaN wins.
"""

import triton.language as tl

from flagpool._kernels.indexing import device_function, dot, fetch, spread_over, static, window
from flagpool._kernels.memory import load


@device_function
def maxima(src: tl.tensor, origins: tl.tuple, limits: tl.tuple, numbers: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """For each position of the block, its window's maximum and that cell's index."""
    values = load(src, fetch(numbers, static(SPEC.src), SPEC.wide), origins, limits, float("-inf"), SPEC)
    index_strides = fetch(numbers, static(SPEC.index_strides), SPEC.wide)
    indices = spread_over(dot(origins, index_strides), index_strides, static(SPEC.cells))
    for stage in tl.static_range(len(SPEC.reduce_stages)):
        bests, winners = [], []
        for i in tl.static_range(len(SPEC.reduce_stages[stage])):
            best, winner = values[SPEC.reduce_stages[stage][i][0]], indices[SPEC.reduce_stages[stage][i][0]]
            for j in tl.static_range(1, len(SPEC.reduce_stages[stage][i])):
                value, index = values[SPEC.reduce_stages[stage][i][j]], indices[SPEC.reduce_stages[stage][i][j]]
                wins = (value > best) | (value != value)
                best, winner = tl.where(wins, value, best), tl.where(wins, index, winner)
            bests, winners = bests + [best], winners + [winner]
        values, indices = bests, winners
    return values, [tl.broadcast_to(found, values[0].shape) for found in indices]


@device_function
def merged(bests: tl.tuple, winners: tl.tuple, values: tl.tuple, indices: tl.tuple) -> tl.tuple:
    """The maxima of two parts of the same windows, in either order."""
    new_bests, new_winners = [], []
    for i in tl.static_range(len(bests)):
        best, winner, value, index = bests[i], winners[i], values[i], indices[i]
        wins = (value > best) | ((value == best) & (index < winner))
        wins |= (value != value) & ((best == best) | (index > winner))
        new_bests += [tl.where(wins, value, best)]
        new_winners += [tl.where(wins, index, winner)]
    return new_bests, new_winners


@device_function
def merged_lanes(values: tl.tuple, indices: tl.tuple) -> tl.tuple:
    """The maxima over the middle axis of [blocks, lanes, planes] tiles."""
    LOWEST: tl.constexpr = -(2 ** (indices[0].dtype.primitive_bitwidth - 1))
    bests, winners = [], []
    for i in tl.static_range(len(values)):
        is_nan = values[i] != values[i]
        number = tl.where(is_nan, float("-inf"), values[i])
        is_top = (number == tl.max(number, 1, keep_dims=True)) & (number > float("-inf"))  # so never padding
        rank = tl.where(is_nan, indices[i], tl.where(is_top, -1 - indices[i], LOWEST))  # only NaNs reach zero
        top = tl.max(rank, 1)
        best = tl.max(tl.where(rank == top[:, None, :], number, float("-inf")), 1)  # keeps the sign of a zero
        bests += [tl.where(top >= 0, float("nan"), best)]
        winners += [tl.where(top >= 0, top, -1 - top)]
    return bests, winners


@device_function
def without_padding(
    bests: tl.tuple, winners: tl.tuple, positions: tl.tuple, numbers: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """Padding ties with a window that is all -inf. Such a window names its first real cell instead."""
    index_strides = fetch(numbers, static(SPEC.index_strides), SPEC.wide)
    firsts = [index_strides[0] * 0]
    for a in tl.static_range(len(positions)):
        starts, grown = [], []
        for i in tl.static_range(len(SPEC.block.offsets[a])):
            start, _ = window(positions[a] + i, numbers, static(SPEC.axes[a].windows), SPEC.axes[a].dilation, SPEC.wide)
            starts += [start * index_strides[a]]
        for i in tl.static_range(len(firsts)):
            grown += [firsts[i] + along for along in starts]
        firsts = grown
    indices = []
    for i in tl.static_range(len(bests)):
        indices += [tl.where(bests[i] == float("-inf"), firsts[i], winners[i])]
    return indices


@device_function
def routed(
    src: tl.tensor,
    indices: tl.tensor,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    numbers: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """For each position of the block, the summed gradients of the windows that it won.

    An index is only ever compared, never followed, so no value of one can reach a bad address.
    """
    gradients = load(src, fetch(numbers, static(SPEC.src), SPEC.wide), origins, limits, 0.0, SPEC)
    named = load(indices, fetch(numbers, static(SPEC.indices), SPEC.wide), origins, limits, 0, SPEC)
    index_strides = fetch(numbers, static(SPEC.index_strides), SPEC.wide)
    own = spread_over(dot(positions, index_strides), index_strides, static(SPEC.block))
    totals, zero = [], tl.zeros_like(gradients[0])
    for i in tl.static_range(len(own)):
        total = zero
        for j in tl.static_range(len(SPEC.reduce_stages[0][i])):
            won = named[SPEC.reduce_stages[0][i][j]] == own[i]
            total = tl.where(won, total + gradients[SPEC.reduce_stages[0][i][j]], total)
        totals += [total]
    return totals
