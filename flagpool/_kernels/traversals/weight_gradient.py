"""Sums the gradient of a filter's weights: for each tap, grad_output times the element that the tap has met.

It makes the loads of the forward, and reads grad_output from dst where the forward would write. A thread keeps one sum
for each tap while its program loops over a chunk of the outputs of one filter, or of one tile of channels. The program
then adds up its threads, and writes that as a partial sum, which a second launch adds to those of the other chunks.
If a thread cannot hold all the taps, the iterations that the forward would loop over go to different programs.

The package's docstring says what blocks, origins and limits are.
"""

import triton.language as tl

from flagpool._kernels.entry import Tensors
from flagpool._kernels.indexing import advanced, bounds, device_function, divide, fetch, locate, masks, static
from flagpool._kernels.memory import joined, load, load_outputs
from flagpool._kernels.ptx import fma_if, opaque
from flagpool._kernels.weights import filter_offset, iteration_along


@device_function
def program(tensors: Tensors, scalars: tl.tuple, SPEC: tl.constexpr) -> None:
    """Write one chunk's partial sums, for one group of filters and one iteration's taps."""
    OWN: tl.constexpr = SPEC.traversal
    group_blocks, chunk_blocks, chunk_stride = fetch(scalars, static(OWN.chunks), SPEC.int64_index)
    number = tl.program_id(0).to(group_blocks.dtype)
    number, iteration = divide(number, fetch(scalars, static(OWN.iterations), SPEC.int64_index))
    chunk, group = divide(number, fetch(scalars, static(OWN.groups), SPEC.int64_index))
    start = group * group_blocks + chunk * chunk_blocks
    stop = tl.minimum(start + chunk_blocks, (group + 1) * group_blocks)

    first, row = start, tl.arange(0, SPEC.tile.height)
    sums = [tl.full([SPEC.tile.height, SPEC.tile.width], 0, tensors.weights.dtype.element_ty)] * static(OWN.taps)
    while first < stop:
        output_indices = locate(first, row, stop, scalars, SPEC.tile.width == 1, SPEC)
        sums = _extended(sums, tensors, output_indices, (first + row < stop)[:, None], iteration, scalars, SPEC)
        first += SPEC.tile.height

    # Any of the chunk's outputs says which filters it belongs to.
    any_output = locate(start, tl.arange(0, 1), stop, scalars, SPEC.tile.width == 1, SPEC)
    for i in tl.static_range(0, static(OWN.taps), static(OWN.stack)):
        _store_sums(tensors.weights + chunk * chunk_stride, sums, i, any_output, iteration, scalars, SPEC)


@device_function
def _extended(
    sums: tl.tuple,
    tensors: Tensors,
    output_indices: tl.tuple,
    live: tl.tensor,
    iteration: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Return the sum of each tap with one more block added. An output beyond an edge is skipped: 0 times NaN is NaN."""
    WINDOWS: tl.constexpr = SPEC.block.stages[0].groups  # WINDOWS[output][tap] is an index into `elements`
    sizes = fetch(scalars, static(SPEC.memory.sizes), SPEC.int64_index)
    inside = masks(live, output_indices, sizes, static(SPEC.traversal.outputs))
    gradients = load_outputs(tensors.dst, output_indices, inside, scalars, SPEC)
    origins, limits = bounds(output_indices, iteration * 0, scalars, SPEC)
    elements, _ = load(tensors, advanced(origins, iteration, scalars, SPEC), limits, scalars, SPEC, live)
    extended = []
    for tap in tl.static_range(len(sums)):
        total = sums[tap]
        for i in tl.static_range(len(gradients)):
            if SPEC.traversal.overhangs:
                total = fma_if(gradients[i], elements[WINDOWS[i][tap]], total, inside[i // SPEC.memory.store], SPEC.ptx)
            else:
                total = tl.fma(gradients[i], elements[WINDOWS[i][tap]], total)
        extended += [opaque(total, SPEC.ptx)]
    return extended


@device_function
def _summed_rows(stack: tl.tensor) -> tl.tensor:
    """Return the sum over axis 0, by halving it. `tl.sum` would put every channel into one bank of shared memory."""
    if stack.shape[0] > 1:
        pairs = tl.reshape(stack, [2, stack.shape[0] // 2, stack.shape[1], stack.shape[2]])
        first, second = tl.split(tl.permute(pairs, (1, 2, 3, 0)))
        stack = _summed_rows(first + second)
    return stack


@device_function
def _store_sums(
    partials: tl.tensor,
    sums: tl.tuple,
    FIRST: tl.constexpr,
    output_indices: tl.tuple,
    iteration: tl.tensor,
    scalars: tl.tuple,
    SPEC: tl.constexpr,
) -> None:
    """Add up the threads' sums of a few taps from FIRST on, in one trip through shared memory, and store them."""
    STACK: tl.constexpr = SPEC.traversal.stack
    stack = joined((sums * 2)[FIRST : FIRST + STACK])  # the list is repeated to pad the last stack, which is masked
    totals = _summed_rows(stack) if SPEC.tile.width > 1 else tl.sum(stack, 0, keep_dims=True)
    strides = fetch(scalars, static(SPEC.memory.strides.weights), SPEC.int64_index)
    offset, exists = filter_offset(output_indices, static(SPEC.memory.strides.weights), scalars, SPEC)
    rest = FIRST + tl.arange(0, STACK)[None, None, :]
    offset = tl.broadcast_to(offset, [1, SPEC.tile.width])[:, :, None]
    exists = tl.broadcast_to(exists, [1, SPEC.tile.width])[:, :, None]
    exists &= rest < SPEC.traversal.taps
    for a in tl.static_range(len(output_indices) - 1, -1, -1):
        if SPEC.filter.axes[a].taps > 0:
            tap, rest = rest % SPEC.filter.axes[a].taps, rest // SPEC.filter.axes[a].taps
            if SPEC.axes[a].span > 0:
                tap += iteration_along(iteration, scalars, a, SPEC) * SPEC.filter.axes[a].taps
            side, _ = fetch(scalars, static(SPEC.filter.axes[a].numbers), SPEC.int64_index)
            offset, exists = offset + tap * strides[a], exists & (tap < side)
    tl.store(partials + offset, totals, mask=exists)
