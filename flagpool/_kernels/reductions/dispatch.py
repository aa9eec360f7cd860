"""What a kernel asks of a reduction. A `part` lists the fields of one partial result after those of another."""

import triton.language as tl

from flagpool._kernels.indexing import device_function, every, static
from flagpool._kernels.memory import store
from flagpool._kernels.reductions.averages import added, means, shared_sums, sums
from flagpool._kernels.reductions.max_grad import check, routed, shared_gradients
from flagpool._kernels.reductions.maxima import larger, largest_of_lanes, maxima, named, shared_maxima


@device_function
def void(src: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The partial results of no cells."""
    zero = tl.full([SPEC.height, SPEC.width], 0, tl.float64 if src.dtype.element_ty == tl.float64 else tl.float32)
    if src.dtype.element_ty.is_int():
        zero = zero.to(tl.int64 if src.dtype.element_ty == tl.int64 else tl.int32)
    HIGHEST: tl.constexpr = 2**63 - 1 if SPEC.wide else 2**31 - 1
    fields = [tl.full(zero.shape, SPEC.lowest, zero.dtype)]
    if SPEC.reduction == "max":
        fields += [tl.full(zero.shape, HIGHEST, tl.int64 if SPEC.wide else tl.int32)] * static(SPEC.fields - 1)
    elif SPEC.fields > 1:
        UNSIGNED: tl.constexpr = tl.uint64 if SPEC.wide else tl.uint32
        fields += [tl.full(zero.shape, HIGHEST, UNSIGNED)] + [zero.to(UNSIGNED)] * static(SPEC.fields - 2)
    return fields * static(SPEC.reads)


@device_function
def read(tensors: tl.tuple, origins: tl.tuple, limits: tl.tuple, scalars: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """The partial results of the cells around some origins."""
    if SPEC.reduction == "max":
        part = maxima(tensors, origins, limits, scalars, SPEC)
    else:
        part = sums(tensors, origins, limits, scalars, SPEC)
    return part


@device_function
def combined(left: tl.tuple, right: tl.tuple, end: tl.tensor, IN_ORDER: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Two parts of the same windows as one. The left one holds no real cell if its `end` is negative."""
    if SPEC.reduction == "max":
        part = larger(left, right, end, IN_ORDER, SPEC)
    else:
        part = added(left, right)
    return part


@device_function
def extended(
    part: tl.tuple,
    end: tl.tensor,
    tensors: tl.tuple,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Takes in the cells around some origins. Without a loop or a walk those are all, and `part` is void."""
    if SPEC.reduction == "max_grad":
        part = routed(part, tensors, positions, origins, limits, scalars, SPEC)
    elif SPEC.loops:
        part = combined(part, read(tensors, origins, limits, scalars, SPEC), end, SPEC.loops_in_order, SPEC)
    else:
        part = read(tensors, origins, limits, scalars, SPEC)
    return part


@device_function
def across_lanes(part: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    part = [tl.reshape(tile, [SPEC.height // SPEC.lanes, SPEC.lanes, SPEC.width]) for tile in part]
    if SPEC.reduction == "max":
        part = largest_of_lanes(part, SPEC)
    else:
        part = [tl.sum(tile, 1) for tile in part]
    return part


@device_function
def finish(
    part: tl.tuple,
    tensors: tl.tuple,
    first: tl.tensor,
    depth: tl.tensor,
    positions: tl.tuple,
    origins: tl.tuple,
    limits: tl.tuple,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """Completes the windows along the shared axis, if there is one, and stores the results."""
    SHARED: tl.constexpr = SPEC.shared_axis
    if SPEC.fields > 2:
        check(tensors[4], part)
    if SHARED >= 0:
        if SPEC.reduction == "max":
            part = shared_maxima(part, origins[SHARED], limits[SHARED], scalars, SPEC)
        elif SPEC.reduction == "max_grad":
            part = shared_gradients(part, tensors[4], positions[SHARED], scalars, SPEC)
        else:
            part = shared_sums(part, scalars, SPEC)
    results = every(part, 0, len(part) // SPEC.results)
    if SPEC.reduction == "mean":
        results = means(results, positions, tensors[1], scalars, SPEC)
    store(tensors, False, first, depth, results, scalars, SPEC)
    if SPEC.writes_winners:
        winners = every(part, 1, len(part) // SPEC.results)
        if SPEC.reduction == "max":
            winners = named(winners, positions, scalars, SPEC)
        store(tensors, True, first, depth, winners, scalars, SPEC)
