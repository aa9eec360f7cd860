"""The reductions `mean` and `spread`: average pooling, forward and backward."""

import triton.language as tl

from flagpool._kernels.indexing import counts, device_function, fetch, static
from flagpool._kernels.memory import load


@device_function
def zeros(src: tl.tensor, COUNT: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Tiles of the type in which the cells of `src` are summed."""
    zero = tl.full([SPEC.height, SPEC.width], 0, tl.float64 if src.dtype.element_ty == tl.float64 else tl.float32)
    return [zero] * COUNT


@device_function
def sums(
    src: tl.tensor, divisor: tl.tensor, origins: tl.tuple, limits: tl.tuple, numbers: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """For each position of the block, the sum of its window."""
    items = load(src, fetch(numbers, static(SPEC.src), SPEC.wide), origins, limits, 0.0, SPEC)
    if SPEC.reduction == "weighted_sum":
        weights = counts(divisor.to(items[0].dtype), origins, numbers, static(SPEC.cells), True, SPEC)
        weighted = []
        for i in tl.static_range(len(items)):
            weighted += [items[i] * weights[i]]
        items = weighted
    for stage in tl.static_range(len(SPEC.reduce_stages)):
        totals = []
        for i in tl.static_range(len(SPEC.reduce_stages[stage])):
            total = (
                items[SPEC.reduce_stages[stage][i][0]]
                if len(SPEC.reduce_stages[stage][i]) > 0
                else tl.zeros_like(items[0])
            )
            for j in tl.static_range(1, len(SPEC.reduce_stages[stage][i])):
                total += items[SPEC.reduce_stages[stage][i][j]]
            totals += [total]
        items = totals
    return items


@device_function
def means(
    totals: tl.tuple, divisor: tl.tensor, positions: tl.tuple, dst: tl.tensor, numbers: tl.tuple, SPEC: tl.constexpr
) -> tl.tuple:
    """Divides sums by their counts. A reciprocal alone would make the float32 mean of 41 ones 0.99999994."""
    REFINED: tl.constexpr = dst.dtype.element_ty.primitive_bitwidth > 16
    divisor = divisor.to(totals[0].dtype)
    inverses = counts(divisor, positions, numbers, static(SPEC.block), True, SPEC)
    if REFINED:
        divisors = counts(divisor, positions, numbers, static(SPEC.block), False, SPEC)
    results = []
    for i in tl.static_range(len(totals)):
        mean = totals[i] * inverses[i]
        if REFINED:
            residual = tl.fma(-mean, tl.broadcast_to(divisors[i], mean.shape), totals[i])
            mean = tl.where(residual == residual, mean + residual * inverses[i], mean)  # an infinity leaves a NaN
        results += [mean]
    return results
