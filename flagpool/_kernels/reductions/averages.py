"""The reductions `mean` and `weighted_sum`: average pooling, forward and backward. A partial result is a sum."""

import triton.language as tl

from flagpool._kernels.indexing import device_function, fetch, static, window
from flagpool._kernels.memory import from_later_rows, load
from flagpool._kernels.ptx import reciprocal


@device_function
def sums(tensors: tl.tuple, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """For each position of the block, the sum of its window."""
    items, _ = load(tensors, origins, limits, scalars, SPEC)
    if SPEC.reduction == "weighted_sum":
        weights = _counts(items[0], origins, scalars, static(SPEC.cells), True, SPEC)
        weighted = []
        for i in tl.static_range(len(items)):
            weighted += [items[i] * weights[i]]
        items = weighted
    for stage in tl.static_range(len(SPEC.reduce_stages)):
        items = _summed(items, static(SPEC.reduce_stages[stage]))
    return items


@device_function
def _summed(items: tl.tuple, STAGE: tl.constexpr) -> tl.tuple:
    OLD: tl.constexpr = len(items)
    for i in tl.static_range(len(STAGE.groups)):
        total = items[STAGE.groups[i][0]] if len(STAGE.groups[i]) > 0 else tl.zeros_like(items[0])
        for j in tl.static_range(1, len(STAGE.groups[i])):
            total += items[STAGE.groups[i][j]]
        items += [total]
    return items[OLD:]


@device_function
def added(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    totals = []
    for i in tl.static_range(len(left)):
        totals += [left[i] + right[i]]
    return totals


@device_function
def shared_sums(cells: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Sums each thread's cell with those of the next threads.

    A thread keeps the sum of the `length` cells after its own. An exchange doubles that run, and adds one more cell if
    the sender puts its own in. So the bits of `taps - 1`, from the top, give a run of that length.
    """
    taps, unit, bit = fetch(scalars, static(SPEC.sharing), SPEC.wide)
    # All zero. Plain zeros would let Triton lay them out unlike the cells, and convert through shared memory each time.
    runs, length = [tl.where(bit > 0, 0, cell) for cell in cells], taps * 0
    while bit > 0:
        is_set, sent = (taps - 1) & bit != 0, []
        for i in tl.static_range(len(cells)):
            sent += [tl.where(is_set, cells[i] + runs[i], runs[i])]
        shift = length + is_set.to(length.dtype)
        runs = added(runs, from_later_rows(sent, shift * unit, 1, SPEC))
        length += shift
        bit //= 2
    return added(cells, runs)


@device_function
def means(totals: tl.tuple, positions: tl.tuple, dst: tl.tensor, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Divides sums by their counts. A reciprocal alone would make the float32 mean of 41 ones 0.99999994."""
    REFINED: tl.constexpr = dst.dtype.element_ty.primitive_bitwidth > 16
    inverses = _counts(totals[0], positions, scalars, static(SPEC.block), True, SPEC)
    if REFINED:
        divisors = _counts(totals[0], positions, scalars, static(SPEC.block), False, SPEC)
    results = []
    for i in tl.static_range(len(totals)):
        mean = totals[i] * inverses[i]
        if REFINED:
            residual = tl.fma(-mean, tl.broadcast_to(divisors[i], mean.shape), totals[i])
            mean = tl.where(residual == residual, mean + residual * inverses[i], mean)  # an infinity leaves a NaN
        results += [mean]
    return results


@device_function
def _counts(
    like: tl.tensor,
    corner: tl.tuple,
    scalars: tl.tuple,
    OFFSETS: tl.constexpr,
    INVERSE: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """What each of some outputs of the forward is divided by, or the inverse of that."""
    divisor = fetch(scalars, static(SPEC.totals), SPEC.wide)[1].to(like.dtype)
    points = [reciprocal(divisor, SPEC.ptx) if INVERSE else divisor]
    for a in tl.static_range(len(corner)):
        grown = []
        if SPEC.axes[a].counted:
            factors = []
            for i in tl.static_range(len(OFFSETS.offsets[a])):
                at = corner[a] + OFFSETS.offsets[a][i]
                start, stop = window(at, scalars, static(SPEC.axes[a].counts), 1, SPEC.wide)
                count = tl.maximum(stop - start, 1).to(like.dtype)  # a masked-off window may be empty
                factors += [reciprocal(count, SPEC.ptx) if INVERSE else count]
            for i in tl.static_range(len(points)):
                grown += [points[i] * factor for factor in factors]
        else:
            for i in tl.static_range(len(points)):
                grown += [points[i]] * len(OFFSETS.offsets[a])
        points = grown
    return points
